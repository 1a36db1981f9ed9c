/* The buffers between a model and its decoder: slots, beams and logits. */
#include "step/step.h"

static uint32_t list_requests(kv_step *step, const kv_step_plan *plan)
{
    int32_t *slots = kv_step_ints(step, KV_SLOTS);
    uint32_t count = 0;
    for (uint32_t i = 0; i < plan->entries; i++) {
        if (plan->beams && plan->beams[i]) {
            step->requests[count - 1].beams++;
            continue;
        }
        bool is_new = i < plan->contexts || (plan->joins && plan->joins[i]);
        step->requests[count] = (struct kv_request){plan->slots ? plan->slots[i] : count, i, 1, is_new, true};
        slots[count] = (int32_t)step->requests[count].slot;
        count++;
    }
    return count;
}

static void sort_slots(kv_step *step, uint32_t requests)
{
    int32_t *sorted = kv_step_ints(step, KV_SORTED_SLOTS);
    int32_t *remapping = kv_step_ints(step, KV_SLOT_REMAPPING);
    for (uint32_t i = 0; i < requests; i++)
        step->request_in_slot[step->requests[i].slot] = i + 1;
    for (uint32_t slot = 0, found = 0; found < requests; slot++) {
        if (!step->request_in_slot[slot])
            continue;
        sorted[found] = (int32_t)slot;
        remapping[found++] = (int32_t)step->request_in_slot[slot] - 1;
        step->request_in_slot[slot] = 0;
    }
}

/* A slot has room for the most beams, however many its request has. */
static void fill_indirection_copies(kv_step *step, size_t contexts)
{
    const struct kv_buffers *buffers = &step->buffers;
    int64_t window = (int64_t)buffers->most[KV_N_WINDOW];
    for (uint64_t i = 0; i < buffers->now[KV_N_GENERATIONS]; i++) {
        const struct kv_request *request = &step->requests[contexts + i];
        kv_step_longs(step, KV_INDIRECTION_SOURCES)[i] =
            request->slot * (int64_t)buffers->most[KV_N_BEAMS] * window;
        kv_step_longs(step, KV_INDIRECTION_TARGETS)[i] = (int64_t)(request->first_entry - contexts) * window;
        kv_step_longs(step, KV_INDIRECTION_SIZES)[i] = request->beams * window;
    }
}

static void set_gathered_count(kv_step *step, uint32_t slot, int32_t count)
{
    int32_t *at = kv_step_ints(step, KV_GATHERED_COUNTS) + slot;
    *at = count;
    kv_buffers_touch(&step->buffers, at, sizeof *at);
}

/* A context's next token follows from the last that is no draft, and only once its prompt is complete. */
static void fill_logits(kv_step *step, const kv_step_plan *plan)
{
    const int32_t *bounds = kv_step_ints(step, KV_QUERY_INDPTR);
    int32_t *tokens = kv_step_ints(step, KV_LOGITS_TOKENS);
    uint32_t rows = 0;
    for (size_t i = 0; i < plan->entries; i++) {
        const struct kv_entry *entry = &step->entries[i];
        uint32_t drafts = i >= plan->contexts ? entry->length - 1 : plan->drafts ? plan->drafts[i] : 0;
        bool has_all = i < plan->contexts && plan->wants_logits && plan->wants_logits[i];
        for (int32_t token = has_all ? bounds[i] : bounds[i + 1] - (int32_t)drafts - 1; token < bounds[i + 1];
             token++)
            tokens[rows++] = token;
        step->logits_rows[i] = rows - drafts - 1;
        if (i >= plan->contexts)
            continue;
        kv_step_ints(step, KV_LOGITS_COUNTS)[i] = has_all ? (int32_t)entry->length : 1;
        step->requests[i].has_next_token =
            entry->sequence->shape.extent.tokens + entry->length - drafts >= entry->prompt_tokens;
    }
    step->buffers.now[KV_N_LOGITS] = rows;
}

void kv_step_fill_requests(kv_step *step, const kv_step_plan *plan)
{
    uint64_t *now = step->buffers.now;
    uint32_t requests = list_requests(step, plan);
    now[KV_N_REQUESTS] = requests;
    now[KV_N_CONTEXTS] = plan->contexts;
    now[KV_N_GENERATIONS] = requests - plan->contexts;
    now[KV_N_GENERATION_ENTRIES] = plan->entries - plan->contexts;
    kv_step_ints(step, KV_COUNTS)[KV_REQUEST_COUNT] = (int32_t)requests;
    sort_slots(step, requests);
    if (step->buffers.flags & KV_WITH_BEAMS)
        fill_indirection_copies(step, plan->contexts);
    if (step->buffers.flags & KV_WITH_LOGITS)
        fill_logits(step, plan);
    for (uint32_t i = 0; step->buffers.flags & KV_WITH_KEPT_LOGITS && i < requests; i++)
        if (step->requests[i].is_new)
            set_gathered_count(step, step->requests[i].slot, 0);
}

static kv_status reset_indirection(kv_step *step, void *stream)
{
    struct kv_buffers *buffers = &step->buffers;
    struct kv_moves moves;
    KV_TRY(kv_moves_begin(buffers, buffers->now[KV_N_REQUESTS], stream, &moves));
    for (uint64_t i = 0; i < buffers->now[KV_N_REQUESTS]; i++)
        if (step->requests[i].is_new)
            kv_moves_add(&moves, 0, step->requests[i].slot);
    for (enum kv_buffer_id id = KV_DECODER_INPUT; id <= KV_DECODER_OUTPUT; id++)
        KV_TRY(kv_moves_of_rows(buffers, &moves, buffers->device[KV_ZEROS], buffers->device[id],
                                buffers->most[KV_N_BEAMS] * buffers->most[KV_N_WINDOW], KV_F32, stream));
    return KV_OK;
}

/* From the decoder's output, beam by beam: to the same places in its input, or one after another. */
static kv_status copy_indirection(kv_step *step, enum kv_buffer_id target, void *stream)
{
    struct kv_buffers *buffers = &step->buffers;
    struct kv_moves moves;
    KV_TRY(kv_moves_begin(buffers, buffers->now[KV_N_GENERATION_ENTRIES], stream, &moves));
    for (uint64_t i = buffers->now[KV_N_CONTEXTS]; i < buffers->now[KV_N_REQUESTS]; i++)
        for (uint32_t beam = 0; beam < step->requests[i].beams; beam++) {
            uint64_t row = step->requests[i].slot * buffers->most[KV_N_BEAMS] + beam;
            kv_moves_add(&moves, row, target == KV_DECODER_INPUT ? row : moves.count);
        }
    return kv_moves_of_rows(buffers, &moves, buffers->device[KV_DECODER_OUTPUT], buffers->device[target],
                            buffers->most[KV_N_WINDOW], KV_F32, stream);
}

kv_status kv_step_copy_for_decoder(kv_step *step, const kv_step_plan *plan, void *stream)
{
    struct kv_buffers *buffers = &step->buffers;
    uint64_t first = (uint64_t)kv_step_ints(step, KV_QUERY_INDPTR)[plan->contexts];
    if (plan->decoder_positions)
        KV_TRY(kv_stream_copy(&buffers->pool->device, (uintptr_t)plan->decoder_positions,
                              buffers->device[KV_POSITION_IDS] + first * sizeof(int32_t),
                              (buffers->now[KV_N_TOKENS] - first) * sizeof(int32_t), stream));
    if (!(buffers->flags & KV_WITH_BEAMS))
        return KV_OK;
    KV_TRY(reset_indirection(step, stream));
    return copy_indirection(step, KV_CACHE_INDIRECTION, stream);
}

static kv_status check_has(const kv_step *step, unsigned flag, const char *option, void *stream)
{
    KV_REQUIRE(step);
    if (!(step->buffers.flags & flag))
        return kv_fail(KV_INVALID, "the step was made without %s", option);
    return step->pass ? kv_step_check_not_capturing(step, stream)
                      : kv_fail(KV_INVALID, "no pass has been begun");
}

/* The outbox is used again only after a moment that follows the last use of it on every stream. */
kv_status kv_step_pass_indirection(kv_step *step, void *stream)
{
    KV_TRY(check_has(step, KV_WITH_BEAMS, "beams", stream));
    KV_TRY(copy_indirection(step, KV_DECODER_INPUT, stream));
    return kv_timeline_note(step->pool, stream, &(uint64_t){0});
}

/* All beams of a request start from the logits of its context. */
static kv_status copy_logits(kv_step *step, void *stream)
{
    struct kv_buffers *buffers = &step->buffers;
    const int32_t *counts = kv_step_ints(step, KV_GATHERED_COUNTS);
    uint64_t beams = buffers->most[KV_N_BEAMS];
    uint64_t kept = buffers->most[KV_N_KEPT_STEPS];
    struct kv_moves moves;
    KV_TRY(kv_moves_begin(buffers, buffers->now[KV_N_REQUESTS] * beams, stream, &moves));
    for (uint64_t i = 0; i < buffers->now[KV_N_REQUESTS]; i++) {
        const struct kv_request *request = &step->requests[i];
        bool is_context = i < buffers->now[KV_N_CONTEXTS];
        for (uint64_t beam = 0; request->has_next_token && beam < (is_context ? beams : request->beams);
             beam++)
            kv_moves_add(&moves, step->logits_rows[request->first_entry + (is_context ? 0 : beam)],
                         (request->slot * beams + beam) * kept + (uint64_t)counts[request->slot] % kept);
    }
    return kv_moves_of_rows(buffers, &moves, buffers->device[KV_LOGITS],
                            buffers->device[KV_GENERATION_LOGITS], buffers->most[KV_N_VOCABULARY],
                            buffers->logits_dtype, stream);
}

static void count_gathered(kv_step *step, int32_t change)
{
    const int32_t *counts = kv_step_ints(step, KV_GATHERED_COUNTS);
    for (const struct kv_request *request = step->requests;
         request < step->requests + step->buffers.now[KV_N_REQUESTS]; request++)
        if (request->has_next_token)
            set_gathered_count(step, request->slot, counts[request->slot] + change);
}

/* After a failure the counts are as they were, so that the call can be made again. */
kv_status kv_step_gather_logits(kv_step *step, void *stream)
{
    KV_TRY(check_has(step, KV_WITH_KEPT_LOGITS, "kept_steps", stream));
    KV_TRY(copy_logits(step, stream));
    count_gathered(step, 1);
    kv_status status = kv_buffers_upload(&step->buffers, stream);
    if (!status)
        status = kv_timeline_note(step->pool, stream, &(uint64_t){0});
    if (status)
        count_gathered(step, -1);
    return status;
}
