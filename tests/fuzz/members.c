/* Inputs that stand for several files. */
#include "base/numbers.h"
#include "base/text.h"
#include "fuzz/fuzz.h"
#include "store/safetensors.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MARK "@@ "
#define MOST_TENSOR_BYTES (256 * KV_KIB)

static void skip(struct input *rest, size_t count)
{
    *rest = (struct input){rest->at + count, rest->count - count};
}

/* No name leads out of its folder. */
static void take_name(struct input *rest, char *name, size_t room)
{
    skip(rest, strlen(MARK));
    for (size_t length = 0; rest->count && *rest->at != '\n'; skip(rest, 1))
        if (length + 1 < room && (isalnum((unsigned char)*rest->at) || (length && strchr("._-", *rest->at))))
            name[length++] = *rest->at;
    skip(rest, rest->count > 0);
}

bool take_member(struct input *rest, struct member *member)
{
    *member = (struct member){0};
    if (!rest->count)
        return false;
    if (rest->count >= strlen(MARK) && memcmp(rest->at, MARK, strlen(MARK)) == 0)
        take_name(rest, member->name, sizeof member->name);
    const char *next = memmem(rest->at, rest->count, "\n" MARK, strlen("\n" MARK));
    member->contents = (struct input){rest->at, next ? (size_t)(next - rest->at) : rest->count};
    skip(rest, member->contents.count + (next != NULL));
    return true;
}

static uint64_t bytes_of(const json_t *tensor)
{
    const json_t *shape = json_object_get(tensor, "shape");
    const char *dtype = json_string_value(json_object_get(tensor, "dtype"));
    uint64_t bytes = kv_safetensors_width(dtype ? dtype : "");
    for (size_t i = 0; i < json_array_size(shape); i++)
        bytes = kv_multiply(bytes, (uint64_t)json_integer_value(json_array_get(shape, i)));
    return kv_min(bytes, MOST_TENSOR_BYTES);
}

struct input complete_safetensors(json_t *header)
{
    const char *name;
    json_t *tensor;
    uint64_t end = 0;
    json_object_foreach (header, name, tensor) {
        if (strcmp(name, KV_METADATA) == 0 || json_object_get(tensor, "data_offsets"))
            continue;
        uint64_t first = end;
        end += bytes_of(tensor);
        json_object_set_new(tensor, "data_offsets", json_pack("[II]", (json_int_t)first, (json_int_t)end));
    }

    uint64_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    char *file = calloc(sizeof length + length + end, 1);
    REQUIRE(file);
    memcpy(file, &length, sizeof length);
    json_dumpb(header, file + sizeof length, length, JSON_COMPACT);
    return (struct input){file, sizeof length + length + end};
}

void write_members(const char *folder, struct input input)
{
    empty_folder(folder);
    for (struct member member; take_member(&input, &member);) {
        char path[128] = "";
        kv_append(path, sizeof path, "%s/%s", folder, *member.name ? member.name : "unnamed");
        json_t *header = kv_ends_with(path, ".safetensors")
                             ? json_loadb(member.contents.at, member.contents.count, 0, NULL)
                             : NULL;
        struct input completed = header ? complete_safetensors(header) : (struct input){0};
        write_file(path, header ? completed : member.contents);
        free((void *)completed.at);
        json_decref(header);
    }
}
