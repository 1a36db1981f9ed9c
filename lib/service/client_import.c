/* Reads an exchange file or an archive into a pool, which commits only once all of the file has passed. */
#include "base/chooser.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/stocking.h"
#include "store/input.h"

#include <stdio.h>
#include <string.h>

struct reading {
    kv_client *client;
    const char *path;
    kv_import_options options;
    struct kv_deadline deadline;
    struct kv_input *input;
    struct kv_stocking stocking;
    struct kv_chooser streaming;
    json_t *sequences;
};

static kv_status choose_id(const struct reading *reading, char id[KV_LABEL_BYTES])
{
    if (reading->options.as) {
        KV_TRY(kv_label_check("sequence id", reading->options.as));
        return kv_label_set(id, "sequence id", reading->options.as);
    }
    if (*id)
        return KV_OK;
    if (strcmp(reading->path, "-") == 0)
        return kv_fail(KV_INVALID, "it records no sequence id; give one with --as");

    const char *slash = strrchr(reading->path, '/');
    const char *name = slash ? slash + 1 : reading->path;
    const char *dot = strrchr(name, '.');
    snprintf(id, KV_LABEL_BYTES, "%.*s", (int)(dot && dot > name ? (size_t)(dot - name) : strlen(name)),
             name);
    return kv_label_check("sequence id", id);
}

static kv_status adopt(const struct reading *reading, struct kv_filed_seq *seq)
{
    const kv_layout *layout = kv_client_layout(reading->client);
    const char *salt = reading->options.salt;
    struct kv_identity *identity = &seq->shape.identity;
    if (salt && *identity->salt && strcmp(salt, identity->salt) != 0)
        return kv_fail(KV_MISMATCH, "salt is '%s' in the file and '%s' in --salt", identity->salt, salt);
    KV_TRY(kv_label_set(identity->salt, "salt", salt));

    uint32_t recorded = seq->shape.dp_rank % layout->dp_size;
    KV_TRY(kv_shape_settle(&seq->shape, layout, reading->options.dp_rank));
    if (seq->has_dp_rank && !reading->options.dp_rank.count)
        seq->shape.dp_rank = recorded;
    return choose_id(reading, seq->id);
}

/* Only a file's size tells how much of a pool is yet to come. */
static void show_progress(const struct reading *reading, uint64_t done, uint64_t of_sequence)
{
    const struct kv_inflow *inflow = reading->input->inflow;
    if (reading->input->holds_pool && kv_inflow_size(inflow))
        kv_client_show_progress(reading->client, kv_inflow_position(inflow), kv_inflow_size(inflow));
    else
        kv_client_show_progress(reading->client, done, of_sequence);
}

/* The ranks have just read this buffer. If they share a cache with this core, writing it anew is quickest
 * there. If not, each line must be wrested from them, and writing past the caches is quicker. */
static kv_status read_part(struct reading *reading, char *buffer, struct kv_part *part)
{
    struct kv_input *input = reading->input;
    bool streams = input->archive.streams_parts = kv_chooser_pick(&reading->streaming);
    int64_t began = kv_now();
    KV_TRY(kv_input_next_part(input, buffer, part));
    if (kv_range_length(part->tokens))
        kv_chooser_learn(&reading->streaming, streams,
                         (double)(kv_now() - began) / (double)kv_part_bytes(part, input->model));
    return KV_OK;
}

static kv_status pass_parts(struct reading *reading)
{
    struct kv_input *input = reading->input;
    struct kv_route whole = kv_whole_route(input->model, &input->seq.shape.extent, input->model->dtype);
    for (uint64_t done = 0, bytes = kv_route_bytes(&whole);;) {
        char *buffer;
        struct kv_part part;
        KV_TRY(kv_stocking_buffer(&reading->stocking, &buffer));
        KV_TRY(read_part(reading, buffer, &part));
        if (!kv_range_length(part.tokens))
            return KV_OK;
        KV_TRY(kv_stocking_put(&reading->stocking, &part));
        show_progress(reading, done += kv_part_bytes(&part, input->model), bytes);
    }
}

static kv_status read_sequence(struct reading *reading)
{
    struct kv_filed_seq *seq = &reading->input->seq;
    uint64_t sum;
    KV_TRY_IN(adopt(reading, seq), "%s", reading->input->title);
    KV_TRY(kv_stocking_begin(&reading->stocking, seq));
    KV_TRY(pass_parts(reading));
    KV_TRY(kv_stocking_seal(&reading->stocking, &sum));
    json_t *about = kv_summed_seq_to_json(&seq->shape, seq->id, reading->stocking.verifies ? &sum : NULL,
                                          kv_client_layout(reading->client)->dtype);
    return json_array_append_new(reading->sequences, about) == 0 ? KV_OK : kv_fail_memory();
}

static kv_status open_file(struct reading *reading)
{
    const kv_layout *layout = kv_client_layout(reading->client);
    KV_TRY(kv_input_open(reading->path, reading->deadline, &reading->input));
    struct kv_input *input = reading->input;
    KV_TRY(kv_input_settle(input, layout));
    KV_TRY_IN(kv_layout_check_dtype(layout, input->model->dtype, reading->options.flags), "%s", input->title);
    if (input->holds_pool && reading->options.as)
        return kv_fail(KV_INVALID, "%s: --as names one sequence, and the archive holds a pool", input->title);
    return KV_OK;
}

static kv_status read_all(struct reading *reading)
{
    KV_TRY(open_file(reading));
    KV_TRY(kv_stocking_open(&reading->stocking, reading->client, kv_input_room(reading->input),
                            reading->options.flags & KV_VERIFY, reading->deadline));
    for (;;) {
        bool found;
        KV_TRY(kv_input_next_sequence(reading->input, &found));
        if (!found)
            return KV_OK;
        KV_TRY(read_sequence(reading));
    }
}

static kv_status run(struct reading *reading, kv_descriptor **result)
{
    int64_t started = kv_now();
    KV_TRY(kv_stocking_close(&reading->stocking, read_all(reading)));
    json_t *root =
        kv_json_with_file(kv_client_describe_cache(reading->client), kv_input_to_json(reading->input),
                          reading->sequences, reading->input->holds_pool);
    json_t *transfer =
        kv_transfer_to_json("file", &reading->stocking.outcome, started, reading->stocking.verifies);
    return kv_descriptor_wrap(kv_json_with(root, "transfer", transfer), result);
}

kv_status kv_client_import(kv_client *client, const char *path, const kv_import_options *options,
                           kv_descriptor **result)
{
    KV_REQUIRE(path);
    struct reading reading = {.client = client, .path = path};
    KV_READ_OPTIONS(reading.options, options);
    KV_TRY(kv_flags_check(reading.options.flags, KV_ALLOW_LOSSY | KV_VERIFY));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_FILE_TIMEOUT, &reading.deadline));
    reading.sequences = json_array();
    kv_status status = run(&reading, result);
    json_decref(reading.sequences);
    kv_input_close(reading.input);
    return status;
}
