/* Which pages the model's sequences have. */
#include "model.h"

bool model_has_token(const struct model *model, uint32_t token)
{
    return token / model->interleave % model->cp == model->cp_rank;
}

uint32_t model_slot(const struct model *model, uint32_t token)
{
    uint32_t slot = 0;
    while (token > 0)
        slot += model_has_token(model, --token);
    return slot;
}

uint32_t model_node_slot(const struct model *model, const struct sequence *sequence, uint32_t node)
{
    uint32_t slot = model_slot(model, sequence->tokens);
    while (node > 0)
        slot += model_has_token(model, sequence->tokens + sequence->nodes[--node].depth);
    return slot;
}

static bool is_paged(const struct cache *cache)
{
    return cache->heads && cache->kind != STATE;
}

static void fit_group(struct model *model, struct sequence *sequence, uint32_t cache)
{
    bool is_needed[MOST_BLOCKS] = {0};
    uint32_t *pages = sequence->pages[model->caches[cache].group];
    uint32_t slot = 0;
    for (uint32_t token = 0; token < model_end(model, sequence, cache); token++)
        if (model_has_token(model, token))
            is_needed[slot++ / model->block] |= sequence->stamps[cache][token] != DROPPED;
    if (model->caches[cache].kind == SELF)
        for (uint32_t end = model_node_slot(model, sequence, sequence->node_count); slot < end; slot++)
            is_needed[slot / model->block] = true;
    for (uint32_t block = 0; block < MOST_BLOCKS; block++)
        pages[block] = !is_needed[block] ? NO_PAGE : pages[block] ? pages[block] : model_number(model);
}

void model_fit_pages(struct model *model, struct sequence *sequence)
{
    EACH_CACHE (cache, model)
        if (is_paged(&model->caches[cache]))
            fit_group(model, sequence, cache);
}

static bool is_real(const struct sequence *sequence)
{
    return sequence->standing != VACANT && sequence->standing != TRIAL;
}

void model_unshare(struct model *model, struct sequence *trial, uint32_t cache, uint32_t first, uint32_t end)
{
    uint32_t group = model->caches[cache].group;
    for (uint32_t slot = first; model->caches[cache].heads && slot < end; slot++) {
        uint32_t block = slot / model->block;
        uint32_t holders = 0;
        EACH_SEQUENCE (other, model)
            holders += is_real(other) && other->pages[group][block] == trial->pages[group][block];
        if (trial->pages[group][block] && holders > 1)
            trial->pages[group][block] = model_number(model);
    }
}

void model_unshare_state(struct model *model, struct sequence *trial)
{
    struct state *present = &trial->states[trial->state_count - 1];
    uint32_t holders = 0;
    EACH_SEQUENCE (other, model)
        for (uint32_t i = 0; is_real(other) && i < other->state_count; i++)
            holders += other->states[i].page == present->page;
    if (holders > 1 || present->page == NO_PAGE)
        present->page = model_number(model);
}

struct page_set {
    uint32_t count;
    uint32_t pages[MOST_SEQUENCES * MOST_BLOCKS];
};

static void add_page(struct page_set *set, uint32_t page)
{
    if (page == NO_PAGE)
        return;
    for (uint32_t i = 0; i < set->count; i++)
        if (set->pages[i] == page)
            return;
    set->pages[set->count++] = page;
}

static void add_pages(struct page_set *set, const struct sequence *sequence, const struct cache *cache)
{
    for (uint32_t i = 0; cache->kind == STATE && i < sequence->state_count; i++)
        add_page(set, sequence->states[i].page);
    for (uint32_t i = 0; cache->kind == STATE && i < sequence->node_count; i++)
        add_page(set, sequence->nodes[i].state.page);
    for (uint32_t block = 0; cache->kind != STATE && block < MOST_BLOCKS; block++)
        add_page(set, sequence->pages[cache->group][block]);
}

uint32_t model_pages_in_use(const struct model *model, uint32_t cache, bool with_trials)
{
    struct page_set set;
    set.count = 0;
    EACH_SEQUENCE (sequence, model)
        if (is_real(sequence) || (with_trials && sequence->standing == TRIAL))
            add_pages(&set, sequence, &model->caches[cache]);
    return set.count;
}

kv_status model_check_room(const struct model *model, const struct sequence *trial)
{
    kv_status status = KV_OK;
    EACH_CACHE (cache, model) {
        struct page_set own;
        own.count = 0;
        if (trial && model->caches[cache].heads)
            add_pages(&own, trial, &model->caches[cache]);
        if (own.count > model->total_pages[cache])
            return KV_TOO_LARGE;
        if (model->caches[cache].heads && model_pages_in_use(model, cache, true) > model->total_pages[cache])
            status = KV_FULL;
    }
    return status;
}
