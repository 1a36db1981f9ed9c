/* What an adapter is made of. The reader of a format says which rows there are and where their values lie;
 * everything after that is the same for all formats. */
#ifndef KV_ADAPTER_CONTENTS_H
#define KV_ADAPTER_CONTENTS_H

#include "adapter/adapter.h"
#include "base/error.h"

#include <stdatomic.h>
#include <time.h>

#define KV_DIGEST_BYTES 32
#define KV_MOST_SHARDS 64

/* One expert's matrix. Whatever it lacks of the row's rank is zeros, and one of rank 0 is absent. */
struct kv_origin {
    const char *name; /* for messages; may be NULL */
    kv_dtype dtype;
    uint32_t rank;
    float scale;

    const char *memory; /* NULL if its lines follow one another in a file, from `offset` on */
    uint32_t file;      /* among the adapter's */
    uint64_t offset;
    uint64_t line_step; /* in memory, from one line to the next, in values */
    uint64_t value_step;
};

/* A piece as the hash sees it. There is no padding, since its bytes are hashed. */
struct kv_leaf {
    struct kv_lora_row row;
    uint32_t matrix;
    uint32_t expert;
    uint32_t first_line;
    uint32_t lines;
    uint32_t line_values;
    uint32_t dtype;
    float scale;
    unsigned char digest[KV_DIGEST_BYTES];
};

struct kv_hasher {
    const char *name;
    unsigned bytes;
    kv_status (*digest)(const void *bytes, size_t count, unsigned char digest[KV_DIGEST_BYTES]);
};

struct kv_site_contents {
    uint32_t row;
    struct kv_origin (*origins)[KV_MATRICES]; /* one set for each expert */
    struct kv_range leaves;
};

struct kv_held_file {
    int fd;
    struct timespec modified;
};

struct kv_adapter {
    atomic_uint references;
    kv_lora_model *model;
    const char *format;
    char path[300];  /* for messages; empty for an adapter from memory */
    json_t *skipped; /* arrays of strings */
    json_t *warnings;

    struct kv_lora_row *rows;
    size_t row_count;
    struct kv_site_contents *sites; /* as the model's */

    /* What the origins point to, until the values have been read. */
    struct kv_held_file files[KV_MOST_SHARDS];
    uint32_t file_count;
    json_t *names;
    struct kv_loan *loans;

    struct kv_leaf *leaves; /* in the order of the sites */
    uint64_t *starts;       /* of each leaf in `values`, and then their end */
    size_t leaf_count;
    size_t longest_leaf; /* bytes */
    char *values;

    const struct kv_hasher *hasher;
    char hash[16 + 2 * KV_DIGEST_BYTES];
    atomic_bool has_effect; /* some B is not zero in the pages */
};

/* An adapter without rows. `options` have been through KV_READ_OPTIONS. */
kv_status kv_adapter_start(const kv_lora_model *model, const kv_adapter_options *options,
                           kv_adapter **adapter);

/* NULL where the model has no such site. */
struct kv_site_contents *kv_adapter_site(const kv_adapter *adapter, uint32_t layer, uint32_t module);

/* The three origins of one expert of a site that the model has, at first absent; NULL without memory. */
struct kv_origin *kv_adapter_origins(kv_adapter *adapter, uint32_t layer, uint32_t module, uint32_t expert);

/* For a site that has origins and no row yet. */
void kv_adapter_add_row(kv_adapter *adapter, struct kv_lora_row row);

/* A row whose experts follow one another in each matrix: in memory, or else in the adapter's first file. */
struct kv_packed_row {
    kv_dtype dtype;
    float scale;
    const char *memory[KV_MATRICES];
    uint64_t offsets[KV_MATRICES];
};

/* Checks a row from outside, and adds it with its origins. */
kv_status kv_adapter_add_packed(kv_adapter *adapter, struct kv_lora_row row,
                                const struct kv_packed_row *packed);

/* Takes over *fd as the adapter's next file. */
void kv_adapter_take_file(kv_adapter *adapter, int *fd);

/* Reads part of such a file into memory that lasts as long as the origins. */
kv_status kv_adapter_borrow(kv_adapter *adapter, uint32_t file, uint64_t offset, uint64_t bytes,
                            char **memory);

/* The same for a matrix of `rows` by `columns` values of 2 or 4 bytes, whose transpose comes back. */
kv_status kv_adapter_borrow_transposed(kv_adapter *adapter, uint32_t file, uint64_t offset, uint64_t rows,
                                       uint64_t columns, unsigned width, char **memory);
void kv_adapter_end_loans(kv_adapter *adapter);
void kv_adapter_drop_origins(kv_adapter *adapter);

/* Copies every `step`th value of 2 or 4 bytes. */
void kv_gather_values(const char *from, size_t step, char *to, size_t count, size_t width);

/* Notes the name among the skipped ones if one of the shell patterns "A,B" matches it. They may be NULL. */
kv_status kv_adapter_skip(kv_adapter *adapter, const char *patterns, const char *name, bool *is_skipped);
kv_status kv_adapter_warn(kv_adapter *adapter, const char *format, ...) KV_PRINTF(2);

/* Once all rows are there, checks them and cuts them into leaves. */
kv_status kv_adapter_cut(kv_adapter *adapter);

/* kv_adapter_visit, but if the adapter has been read, only of these leaves. */
kv_status kv_adapter_visit_some(kv_adapter *adapter, struct kv_workers *workers, struct kv_range leaves,
                                kv_lora_piece_visitor *visit, void *context);

/* kv_adapter_read, on threads of its own. */
kv_status kv_adapter_read_alone(kv_adapter *adapter, uint64_t threads);

kv_status kv_hasher_find(const char *name, const struct kv_hasher **hasher);

/* From the leaves' digests. KV_DAMAGED if the adapter has had another hash. */
kv_status kv_adapter_settle_hash(kv_adapter *adapter);

#endif
