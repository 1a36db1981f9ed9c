/* An exchange file or an archive, told apart by content, and read as sequences of parts. Failures name it. */
#ifndef KV_STORE_INPUT_H
#define KV_STORE_INPUT_H

#include "store/archive/reader.h"
#include "store/exchange.h"
#include "store/file_json.h"

struct kv_input {
    const char *title;
    const kv_layout *model; /* with the file's dtype; known once it is settled */
    bool holds_pool;
    struct kv_filed_seq seq;

    bool keeps_sum; /* the caller may set this, to have */
    uint64_t sum;   /* that of the sequence's parts so far */

    int fd;
    struct kv_inflow *inflow;
    struct kv_archive_reader archive;
    struct kv_exchange *exchange; /* NULL for an archive */
    struct kv_part_walk walk;     /* through that */
};

/* "-" is standard input. *input is to be closed even after a failure. */
kv_status kv_input_open(const char *path, struct kv_deadline deadline, struct kv_input **input);
void kv_input_close(struct kv_input *input);

/* Whether it records its geometry. That of any other file is better taken from elsewhere. */
bool kv_input_has_geometry(const struct kv_input *input);

/* Comes next. Checks the file against the model; without one, takes the geometry from the file. */
kv_status kv_input_settle(struct kv_input *input, const kv_layout *model);

/* Sets input->seq, whose parts must then all be read. Without one, the file has been checked to its end. */
kv_status kv_input_next_sequence(struct kv_input *input, bool *found);

/* The bytes of a buffer for any part, as a multiple of 4 KiB. */
uint64_t kv_input_room(const struct kv_input *input);
kv_status kv_input_next_part(struct kv_input *input, char *buffer, struct kv_part *part);

/* The `file` part of a descriptor, for a file that has been read to its end; NULL when memory runs out. */
json_t *kv_input_to_json(const struct kv_input *input);

#endif
