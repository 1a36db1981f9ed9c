/* Finds an adapter's files: in a folder, beside one that is named, or in an archive. */
#ifndef KV_ADAPTER_FILES_H
#define KV_ADAPTER_FILES_H

#include "adapter/contents.h"
#include "store/inflow.h"

enum kv_file_role {
    KV_PEFT_CONFIG,
    KV_PEFT_WEIGHTS,
    KV_PEFT_INDEX,
    KV_NPY_CONFIG,
    KV_NPY_WEIGHTS,
    KV_FILE_ROLES
};

#define KV_MAX_CONFIG_BYTES (16 * KV_MIB)

extern const char *const kv_file_names[KV_FILE_ROLES];

struct kv_adapter_file {
    int fd; /* -1 if there is none */
    uint64_t size;
    char name[256]; /* for messages */
};

struct kv_adapter_files {
    struct kv_adapter_file of[KV_FILE_ROLES];
    int folder; /* where any shards are; or -1, and those of an archive follow */
    struct kv_adapter_file shards[KV_MOST_SHARDS];
    size_t shard_count;
    const char *foreign; /* says what else is there that holds weights; or NULL */
    bool is_exported;    /* the weights are a task that was written back, and need no other file */
};

struct kv_search {
    kv_adapter *adapter;
    const char *skip;
    struct kv_deadline deadline;
    struct kv_adapter_files files;
};

/* The files are to be closed even after a failure. */
kv_status kv_files_find(struct kv_search *search, const char *path);
void kv_files_close(struct kv_adapter_files *files);

/* Fails, saying what is there instead, unless the file has been found. */
kv_status kv_files_require(const struct kv_adapter_files *files, enum kv_file_role role);

/* A file that the index lists. The caller closes it. */
kv_status kv_files_take_shard(struct kv_adapter_files *files, const char *name,
                              struct kv_adapter_file *shard);

/* Such as adapter_model-00001-of-00002.safetensors. */
bool kv_is_shard_name(const char *name);

/* Fails for a pickle, a Git LFS pointer and the like, saying what to do. */
kv_status kv_file_check_kind(const struct kv_adapter_file *file);
kv_status kv_file_read_json(const struct kv_adapter_file *file, json_t **object);

/* What a file of this name holds, if it is weights that cannot be read; or NULL. */
const char *kv_foreign_by_name(const char *name);

/* The bytes that a file in an archive may have. */
uint64_t kv_file_limit(const struct kv_search *search, enum kv_file_role role);
kv_status kv_files_unpack(struct kv_search *search, struct kv_inflow *inflow);

/* The formats. Each gives the adapter its rows and takes the file of weights. */
kv_status kv_exported_survey(struct kv_search *search);
kv_status kv_peft_survey(struct kv_search *search);
kv_status kv_trtllm_survey(struct kv_search *search);

#endif
