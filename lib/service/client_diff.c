/* Reads two sequences side by side, each from a pool or a file, and compares them. */
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/drawing.h"
#include "store/difference.h"
#include "store/input.h"

#include <stdlib.h>
#include <string.h>

struct side {
    kv_seq_place place;
    kv_client *client; /* with the drawing; or else the input */
    struct kv_drawing drawing;
    struct kv_input *input;
    char *room; /* for its parts */

    const kv_layout *model;
    const struct kv_shape *shape;
    const char *id;
    struct kv_part_in_memory now;
    uint64_t token; /* the first of that part that is yet to be compared */
};

static kv_status open_pool(struct side *side, const kv_client_options *options)
{
    struct kv_deadline deadline;
    KV_TRY(kv_client_open(side->place.pool, options, &side->client));
    KV_TRY(kv_client_begin(side->client, KV_DEFAULT_FILE_TIMEOUT, &deadline));
    KV_TRY(kv_drawing_open(&side->drawing, side->client, deadline));
    KV_TRY(kv_drawing_begin(&side->drawing, side->place.id, KV_ANY_DP_RANK, 0));
    side->model = kv_client_layout(side->client);
    side->shape = &side->drawing.claim.shape;
    side->id = side->place.id;
    return KV_OK;
}

static kv_status open_side(struct side *side, const kv_client_options *options)
{
    if (!side->place.pool == !side->place.path)
        return kv_fail(KV_INVALID, "a sequence's place needs either a pool or a path");
    if (side->place.pool)
        return open_pool(side, options);

    int64_t timeout;
    KV_TRY(kv_duration("timeout", options->timeout, KV_DEFAULT_FILE_TIMEOUT, &timeout));
    KV_TRY(kv_input_open(side->place.path, kv_deadline_in(timeout, -1), &side->input));
    if (side->input->holds_pool && !side->place.id)
        return kv_fail(KV_INVALID, "%s holds a pool; name one of its sequences", side->input->title);
    return KV_OK;
}

static kv_status next_part(struct side *side)
{
    if (side->client)
        KV_TRY(kv_drawing_next(&side->drawing, &side->now.part, &side->now.buffer));
    else
        KV_TRY(kv_input_next_part(side->input, side->now.buffer = side->room, &side->now.part));
    side->token = side->now.part.tokens.first;
    return KV_OK;
}

static bool has_ended(const struct side *side)
{
    return !kv_range_length(side->now.part.tokens);
}

static kv_status find_in_file(struct side *side)
{
    for (;;) {
        bool found;
        KV_TRY(kv_input_next_sequence(side->input, &found));
        if (!found)
            return kv_fail(KV_NOT_FOUND, "%s has no sequence '%.300s'", side->input->title, side->place.id);
        if (!side->place.id || strcmp(side->place.id, side->input->seq.id) == 0)
            return KV_OK;
        do
            KV_TRY(next_part(side));
        while (!has_ended(side));
    }
}

static bool has_geometry(const struct side *side)
{
    return side->client || kv_input_has_geometry(side->input);
}

static kv_status settle(struct side *side, const kv_layout *model)
{
    if (side->client)
        return KV_OK;
    KV_TRY(kv_input_settle(side->input, has_geometry(side) ? NULL : model));
    side->model = side->input->model;
    side->shape = &side->input->seq.shape;
    side->id = side->input->seq.id;
    side->room = aligned_alloc(4 * KV_KIB, kv_input_room(side->input));
    return side->room ? find_in_file(side) : kv_fail_memory();
}

/* A fine-tune may be compared with its base, so only the layers count. */
static kv_status check_geometry(const kv_layout *a, const kv_layout *b)
{
    if (a->layer_count == b->layer_count &&
        memcmp(a->layers, b->layers, a->layer_count * sizeof *a->layers) == 0)
        return KV_OK;
    return kv_layout_check_transfer(a, b, KV_ALLOW_LOSSY);
}

/* Of what comes next, with an ended side after all. */
static uint64_t position_of(const struct side *side)
{
    return has_ended(side) ? UINT64_MAX : (uint64_t)side->now.part.layer << 32 | side->token;
}

static kv_status advance(struct side *side, uint64_t token)
{
    side->token = token;
    return token < side->now.part.tokens.end ? KV_OK : next_part(side);
}

static kv_status take_step(struct side sides[2], struct kv_difference *difference)
{
    unsigned behind = position_of(&sides[1]) < position_of(&sides[0]);
    struct side *side = &sides[behind];
    struct side *other = &sides[!behind];
    struct kv_range tokens = {side->token, side->now.part.tokens.end};
    if (position_of(side) == position_of(other)) {
        tokens.end = kv_min(tokens.end, other->now.part.tokens.end);
        kv_difference_compare(difference, &sides[0].now, &sides[1].now, tokens);
        KV_TRY(advance(other, tokens.end));
    } else {
        if (!has_ended(other) && other->now.part.layer == side->now.part.layer)
            tokens.end = kv_min(tokens.end, other->token);
        kv_difference_skip(difference, behind, side->now.part.layer, tokens);
    }
    return advance(side, tokens.end);
}

static json_t *side_to_json(const struct side *side)
{
    json_t *seq = kv_json_with_label(kv_shape_to_json(side->shape, side->id), "dtype",
                                     kv_dtype_name(side->model->dtype));
    return side->client ? kv_json_with_label(seq, "pool", side->client->link->roster->name) : seq;
}

static json_t *describe(const struct side sides[2], const struct kv_difference *difference)
{
    json_t *seqs[] = {side_to_json(&sides[0]), side_to_json(&sides[1])};
    json_t *diff = kv_json_with(kv_difference_to_json(difference), "fields",
                                kv_differing_fields(seqs, &sides[0].shape->ids, &sides[1].shape->ids));
    diff = kv_json_with(kv_json_with(diff, "a", seqs[0]), "b", seqs[1]);
    return kv_json_with(kv_descriptor_root(), "diff", diff);
}

/* The rest of a pool's archive has no bearing on the sequence. */
static kv_status finish(struct side *side)
{
    bool found;
    if (side->client)
        return kv_drawing_finish(&side->drawing);
    return side->input->holds_pool ? KV_OK : kv_input_next_sequence(side->input, &found);
}

static kv_status compare(struct side sides[2], const kv_client_options *options, json_t **root)
{
    KV_TRY(open_side(&sides[0], options));
    KV_TRY(open_side(&sides[1], options));
    unsigned leader = !has_geometry(&sides[0]) && has_geometry(&sides[1]);
    KV_TRY(settle(&sides[leader], NULL));
    KV_TRY(settle(&sides[!leader], sides[leader].model));
    KV_TRY(check_geometry(sides[0].model, sides[1].model));

    struct kv_difference difference = {.model = sides[0].model};
    KV_TRY(next_part(&sides[0]));
    KV_TRY(next_part(&sides[1]));
    while (!has_ended(&sides[0]) || !has_ended(&sides[1]))
        KV_TRY(take_step(sides, &difference));
    *root = describe(sides, &difference);
    KV_TRY(finish(&sides[0]));
    return finish(&sides[1]);
}

static kv_status close_side(struct side *side, kv_status status)
{
    status = kv_drawing_close(&side->drawing, status);
    kv_client_close(side->client);
    kv_input_close(side->input);
    free(side->room);
    return status;
}

static bool reads_standard_input(const struct side *side)
{
    return side->place.path && strcmp(side->place.path, "-") == 0;
}

kv_status kv_diff_sequences(const kv_seq_place *a, const kv_seq_place *b, const kv_client_options *options,
                            kv_descriptor **result)
{
    KV_REQUIRE(result);
    kv_client_options given;
    struct side sides[2] = {0};
    KV_READ_OPTIONS(given, options);
    KV_READ_OPTIONS(sides[0].place, a);
    KV_READ_OPTIONS(sides[1].place, b);
    if (reads_standard_input(&sides[0]) && reads_standard_input(&sides[1]))
        return kv_fail(KV_INVALID, "only one of the two can come from standard input");
    given.size = sizeof given;

    json_t *root = NULL;
    kv_status status = close_side(&sides[0], close_side(&sides[1], compare(sides, &given, &root)));
    if (!status)
        return kv_descriptor_wrap(root, result);
    json_decref(root);
    return status;
}
