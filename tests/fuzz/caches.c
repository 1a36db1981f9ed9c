/* The targets that read caches from files: exchange files, which are safetensors, and archives. */
#include "base/json_fields.h"
#include "fuzz/fuzz.h"
#include "store/input.h"
#include "store/pack.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE kv_deadline_in(60 * KV_SECOND, -1)

static void read_sequences(struct kv_input *input)
{
    char *buffer = malloc(kv_input_room(input));
    REQUIRE(buffer);
    input->keeps_sum = true;
    struct kv_part part = {0};
    bool found = true;
    while (found && succeeds(kv_range_length(part.tokens) ? KV_OK : kv_input_next_sequence(input, &found)))
        found = found && succeeds(kv_input_next_part(input, buffer, &part));
    free(buffer);
}

/* As an import does, which has its pool's geometry to go by. */
static void read_for_a_pool(const char *path)
{
    static const uint32_t heads = 2;
    static const uint32_t dim = 4;
    static kv_layout *model;
    kv_layout_options options = {sizeof options, .layers = 2, .kv_heads = {&heads, 1}, .head_dim = {&dim, 1}};
    REQUIRE(model || kv_layout_create(&options, &model) == KV_OK);

    struct kv_input *input;
    if (succeeds(kv_input_open(path, PATIENCE, &input)) && succeeds(kv_input_settle(input, model)))
        read_sequences(input);
    kv_input_close(input);
}

static void read_cache(const char *path)
{
    kv_descriptor *result;
    show(kv_file_describe(path, NULL, &result), &result);
    read_for_a_pool(path);
}

static void read_from_a_pipe(struct input input)
{
    int ends[2];
    kv_descriptor *result;
    REQUIRE(pipe2(ends, O_NONBLOCK) == 0 && write(ends[1], input.at, input.count) >= 0);
    close(ends[1]);
    REQUIRE(dup2(ends[0], STDIN_FILENO) == STDIN_FILENO);
    close(ends[0]);
    show(kv_file_describe("-", NULL, &result), &result);
}

/* A file of any other kind goes to the readers of tar and of compressed data. */
void fuzz_exchange(struct input input)
{
    json_t *header = json_loadb(input.at, input.count, 0, NULL);
    struct input completed = header ? complete_safetensors(header) : (struct input){0};
    write_file("cache", header ? completed : input);
    read_from_a_pipe(header ? completed : input);
    free((void *)completed.at);
    json_decref(header);
    read_cache("cache");
}

static struct input with_chain_fields(const char *name, json_t *root, const struct kv_chain *chain)
{
    bool has_tensors = kv_ends_with(name, KV_PART_SUFFIX);
    json_t *fields = kv_chain_fields(chain);
    json_object_update(has_tensors ? json_object_get(root, KV_METADATA) : root, fields);
    json_decref(fields);
    if (has_tensors)
        return complete_safetensors(root);
    char *text = json_dumps(root, JSON_COMPACT);
    return (struct input){text, strlen(text)};
}

/* Members that are JSON get the right checksums, or no mutation would get past those. */
static void add_member(struct kv_packing *packing, const struct member *member, struct kv_chain *chain)
{
    json_t *root = json_loadb(member->contents.at, member->contents.count, 0, NULL);
    struct input sealed = root ? with_chain_fields(member->name, root, chain) : member->contents;
    if (root)
        kv_chain_seal(chain, (char *)sealed.at, sealed.count);
    REQUIRE(kv_pack_add(packing, *member->name ? member->name : "unnamed", sealed.at, sealed.count) == KV_OK);
    if (root)
        free((void *)sealed.at);
    json_decref(root);
}

void fuzz_archive(struct input input)
{
    struct kv_packing *packing;
    struct kv_chain chain = {""};
    REQUIRE(kv_pack_open("cache.tar", PATIENCE, &packing) == KV_OK);
    for (struct member member; take_member(&input, &member);)
        add_member(packing, &member, &chain);
    REQUIRE(kv_pack_finish(packing, false) == KV_OK);
    kv_pack_close(packing);
    read_cache("cache.tar");
}
