/* The members of kv-archive(5), as both its writer and its reader see them. */
#ifndef KV_STORE_ARCHIVE_FORMAT_H
#define KV_STORE_ARCHIVE_FORMAT_H

#include "plan/part.h"
#include "store/safetensors.h"
#include "store/unpack.h"

#define KV_MANIFEST_MEMBER "manifest.json"
#define KV_ABOUT_MEMBER "about.json"
#define KV_IDS_MEMBER "ids.safetensors"
#define KV_PART_PREFIX "layer-"
#define KV_PART_SUFFIX ".safetensors"
#define KV_TRAILER_MEMBER "trailer.json"

/* The format's limits. */
#define KV_MOST_JSON_BYTES KV_MIB
#define KV_MOST_HEADER_BYTES (64 * KV_KIB) /* of a safetensors member, with its length */
#define KV_MOST_PART_BYTES (8 * KV_MIB)    /* of tensors, unless one token needs more */

/* A sequence as a file tells of it. */
struct kv_filed_seq {
    char id[KV_LABEL_BYTES]; /* may be "" */
    struct kv_shape shape;
    bool has_dp_rank;

    /* Only a pool's archive has these. */
    bool is_paused;
    char kin[KV_LABEL_BYTES]; /* an earlier sequence with which it shared its first pages, or "" */
};

/* chain.c. Each member holds its own checksum and that of the one before it. */

struct kv_chain {
    char latest[48]; /* "" before the first member */
};

/* Adds both fields, its own with zeros for digits, in the manner of kv_json_with. They must come first. */
json_t *kv_chain_fields(const struct kv_chain *chain);

/* Fills in those digits. */
void kv_chain_seal(struct kv_chain *chain, char *member, size_t bytes);

/* For a member whose header is in `bytes`, and whose JSON or metadata is `fields`. Reads the rest of it, and
 * hashes each step while that is still in the cache. Leaves the zeros in the header. */
kv_status kv_chain_read(struct kv_chain *chain, const json_t *fields, struct kv_member *member, char *bytes);

/* about.c. The first gives NULL when memory runs out. The second sets the counts of the ids, and no arrays.
 */
json_t *kv_about_to_json(const kv_layout *model, const struct kv_filed_seq *seq);
kv_status kv_about_from_json(const json_t *about, const kv_layout *model, struct kv_filed_seq *seq);

/* part_header.c */

/* Lists the tensors of a part that has been laid out. */
void kv_part_add_tensors(const struct kv_part *part, const kv_layout *model, struct kv_safetensors *file);

/* Comes with the longest part that could be next, and gives it the file's length and offsets. */
kv_status kv_part_find_tensors(struct kv_part *part, const kv_layout *model,
                               const struct kv_safetensors *file);

#endif
