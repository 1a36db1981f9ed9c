/* Describes a cache file without a pool. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"
#include "store/input.h"

#include <kv/file.h>
#include <stdlib.h>

/* A file has a geometry and a dtype, and no split, blocks or order. */
static json_t *geometry_to_json(const kv_layout *model)
{
    static const char *const inapplicable[] = {"tokens_per_block", "order", "block_reuse", "parallel"};
    json_t *cache = kv_layout_to_json(model);
    for (size_t i = 0; i < KV_COUNT(inapplicable); i++)
        json_object_del(cache, inapplicable[i]);
    return cache;
}

static kv_status list_sequences(struct kv_input *input, char *buffer, json_t *sequences)
{
    for (;;) {
        bool found;
        KV_TRY(kv_input_next_sequence(input, &found));
        if (!found)
            return KV_OK;
        struct kv_part part;
        do
            KV_TRY(kv_input_next_part(input, buffer, &part));
        while (kv_range_length(part.tokens));
        json_t *seq =
            kv_summed_seq_to_json(&input->seq.shape, input->seq.id, &input->sum, input->model->dtype);
        if (input->seq.is_paused)
            seq = kv_json_with(seq, "paused", json_true());
        if (json_array_append_new(sequences, seq) != 0)
            return kv_fail_memory();
    }
}

static kv_status describe(struct kv_input *input, json_t *sequences, kv_descriptor **descriptor)
{
    KV_TRY(kv_input_settle(input, NULL));
    input->keeps_sum = true;
    char *buffer = aligned_alloc(4 * KV_KIB, kv_input_room(input));
    kv_status status = buffer ? list_sequences(input, buffer, sequences) : kv_fail_memory();
    free(buffer);
    KV_TRY(status);

    json_t *root = kv_json_with(kv_descriptor_root(), "cache", geometry_to_json(input->model));
    return kv_descriptor_wrap(kv_json_with_file(root, kv_input_to_json(input), sequences, input->holds_pool),
                              descriptor);
}

kv_status kv_file_describe(const char *path, const kv_file_options *options, kv_descriptor **descriptor)
{
    KV_REQUIRE(path);
    KV_REQUIRE(descriptor);
    kv_file_options given;
    int64_t timeout;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_duration("timeout", given.timeout, KV_DEFAULT_FILE_TIMEOUT, &timeout));

    struct kv_input *input;
    json_t *sequences = json_array();
    kv_status status = kv_input_open(path, kv_deadline_in(timeout, -1), &input);
    if (!status)
        status = describe(input, sequences, descriptor);
    json_decref(sequences);
    kv_input_close(input);
    return status;
}
