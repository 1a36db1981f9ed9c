/* What the fuzz targets share. Each runs in a scratch folder, and whatever it prints must be plain text. */
#ifndef KV_TESTS_FUZZ_H
#define KV_TESTS_FUZZ_H

#include <jansson.h>
#include <kv/kv.h>

#define COUNT(array) (sizeof(array) / sizeof(array)[0])

struct input {
    const char *at;
    size_t count;
};

typedef void target(struct input input);
target fuzz_archive, fuzz_config, fuzz_descriptor, fuzz_exchange, fuzz_npy, fuzz_peft, fuzz_settings,
    fuzz_trace, fuzz_trtllm, fuzz_wire;

/* A broken promise is a finding, as a crash is. */
#define REQUIRE(condition) ((condition) ? (void)0 : report_broken(#condition, __FILE__, __LINE__))
_Noreturn void report_broken(const char *promise, const char *file, int line);

/* Any status will do, but a failure must come with a printable sentence. */
bool succeeds(kv_status status);

/* Prints what a call gave, as the tools would, and frees it. It must read back as a descriptor. */
void show(kv_status status, kv_descriptor **result);

/* Sizes a layout and plans a transfer to itself. */
void use_layout(const kv_layout *layout);

void write_file(const char *path, struct input contents);

/* Removes the files of a folder, which it makes if need be. */
void empty_folder(const char *path);

/* members.c. An input of several files has a line "@@ NAME" before each. */
struct member {
    char name[64];
    struct input contents;
};

/* Takes the next one off *rest. Bytes before the first such line are a member without a name. */
bool take_member(struct input *rest, struct member *member);

/* Mutations would seldom keep a safetensors file's sizes in step. So an input may give its header alone,
 * whose tensors then get the offsets that they lack, and bytes. The caller frees the result. */
struct input complete_safetensors(json_t *header);

/* Writes each member into the folder, completing those that are such headers. */
void write_members(const char *folder, struct input input);

/* Each gives the new size, or 0 to leave the input to libFuzzer. */
typedef size_t mutator(uint8_t *data, size_t size, size_t most, unsigned seed);
mutator mutate_json, mutate_wire;

#endif
