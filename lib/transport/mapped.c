#include "transport/mapped.h"

#include "base/files.h"
#include "plan/planner.h"
#include "transport/floor_plan.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct mapping {
    struct kv_list in_peers;
    unsigned references;
    struct kv_link *link; /* stays open only to tell when the owner has gone */
    const struct kv_device_ops *importer;
    struct kv_memory memory;
    bool pinned;
    char refusal[KV_LABEL_BYTES]; /* why the device cannot reach it; trying again would only waste time */
    struct kv_floor_plan plan;
    size_t opened; /* of an adopted pool's allocations */
};

static kv_status reach_segment(struct kv_device *device, struct mapping *mapping)
{
    struct kv_allocation *segment = mapping->plan.pieces;
    mapping->importer = *mapping->plan.owner ? device->ops : &kv_host_ops;
    KV_TRY(mapping->importer->import(device, mapping->link->channel.passed_fd, segment->bytes,
                                     mapping->plan.owner, false, &mapping->memory));
    segment->base = mapping->memory.base;
    if (mapping->importer == device->ops)
        return KV_OK;
    kv_status status = device->ops->pin(device, (void *)segment->base, segment->bytes, false, &segment->base);
    mapping->pinned = !status;
    return status && status != KV_DEVICE_LOST ? KV_UNSUPPORTED : status;
}

static kv_status reach_allocations(struct kv_device *device, struct mapping *mapping)
{
    struct kv_floor_plan *plan = &mapping->plan;
    if (plan->process == (uint64_t)getpid())
        return kv_fail(KV_UNSUPPORTED, "legacy IPC does not work within one process");
    for (; mapping->opened < plan->piece_count; mapping->opened++)
        KV_TRY(device->ops->open_allocation(device, plan->owner, &plan->pieces[mapping->opened]));
    return KV_OK;
}

static kv_status reach(struct kv_device *device, struct mapping *mapping)
{
    struct kv_floor_plan *plan = &mapping->plan;
    if (plan->piece_count == 0 || (plan->is_adopted && !*plan->owner))
        return kv_fail(KV_UNSUPPORTED,
                       "its memory is its engine's, which has not shared it; see kv-adopt(3)");
    if (*plan->owner && !device->gpu)
        return kv_fail(KV_UNSUPPORTED, "its memory is a GPU's");
    KV_TRY(plan->is_adopted ? reach_allocations(device, mapping) : reach_segment(device, mapping));
    kv_floor_plan_place(plan);
    return KV_OK;
}

static kv_status map_source(const struct kv_pull *pull, struct mapping *mapping)
{
    KV_TRY(kv_link_borrow(pull->peers, pull->source->peer, false, pull->deadline, &mapping->link));
    kv_link_request(mapping->link);
    KV_TRY(kv_link_call(mapping->link, KV_OP_MAP, pull->deadline));

    KV_TRY(kv_get_floor_plan(&mapping->link->message, pull->route.model, &mapping->plan));
    kv_status status = reach(pull->peers->device, mapping);
    kv_close(&mapping->link->channel.passed_fd);
    if (status != KV_UNSUPPORTED)
        return status;
    kv_copy_text(mapping->refusal, sizeof mapping->refusal, kv_last_error());
    return KV_OK;
}

static void destroy(struct kv_peers *peers, struct mapping *mapping)
{
    if (mapping->pinned)
        peers->device->ops->unpin(peers->device, (void *)mapping->memory.base);
    if (mapping->importer)
        mapping->importer->release(peers->device, &mapping->memory);
    for (size_t i = 0; i < mapping->opened; i++)
        peers->device->ops->close_allocation(peers->device, &mapping->plan.pieces[i]);
    kv_link_close(mapping->link);
    kv_floor_plan_free(&mapping->plan);
    free(mapping);
}

static void release(struct kv_peers *peers, struct mapping *mapping)
{
    pthread_mutex_lock(&peers->lock);
    bool last = --mapping->references == 0;
    pthread_mutex_unlock(&peers->lock);
    if (last)
        destroy(peers, mapping);
}

/* Finds the peer's mapping; if it has none, lists `fresh` as that, where given. */
static struct mapping *find_or_list(struct kv_peers *peers, struct kv_peer peer, struct mapping *fresh)
{
    struct mapping *found = NULL;
    pthread_mutex_lock(&peers->lock);
    KV_EACH (node, &peers->mappings) {
        struct mapping *mapping = KV_CONTAINER(node, struct mapping, in_peers);
        if (mapping->link->rank == peer.rank && kv_nonce_equal(mapping->link->instance, peer.instance))
            found = mapping;
    }
    if (!found && fresh) {
        found = fresh;
        found->references++;
        kv_list_append(&peers->mappings, &found->in_peers);
    }
    if (found)
        found->references++;
    pthread_mutex_unlock(&peers->lock);
    return found;
}

static kv_status acquire(const struct kv_pull *pull, struct mapping **mapping)
{
    *mapping = find_or_list(pull->peers, pull->source->peer, NULL);
    if (*mapping)
        return KV_OK;

    struct mapping *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return kv_fail_memory();
    *fresh = (struct mapping){.memory.fd = -1};
    kv_status status = map_source(pull, fresh);
    if (!status)
        *mapping = find_or_list(pull->peers, pull->source->peer, fresh);
    if (*mapping != fresh)
        destroy(pull->peers, fresh);

    /* The owner may have gone, and been swept for, before its mapping was listed. */
    kv_mapped_forget(pull->peers, false);
    return status;
}

void kv_mapped_forget(struct kv_peers *peers, bool all)
{
    struct kv_list forgotten;
    kv_list_init(&forgotten);
    pthread_mutex_lock(&peers->lock);
    KV_EACH (node, &peers->mappings)
        if (all || kv_has_hung_up(KV_CONTAINER(node, struct mapping, in_peers)->link->channel.fd)) {
            kv_list_remove(node);
            kv_list_append(&forgotten, node);
        }
    pthread_mutex_unlock(&peers->lock);

    KV_EACH (node, &forgotten)
        release(peers, KV_CONTAINER(node, struct mapping, in_peers));
}

static kv_status check_source(const struct kv_pull *pull, const struct mapping *mapping)
{
    uint32_t start[KV_MAX_GROUPS + 1];
    const struct kv_source *source = pull->source;
    bool valid = kv_share_equal(&source->share, &mapping->plan.share) &&
                 source->page_count == kv_tables_lay_out(pull->route.model, &source->share,
                                                         &mapping->plan.variants, pull->route.extent, start);
    for (uint32_t group = 0; valid && group < pull->route.model->group_count; group++)
        for (size_t i = start[group]; valid && i < start[group + 1]; i++)
            valid = source->pages[i] < mapping->plan.pages[group];
    return valid ? KV_OK : kv_fail(KV_DAMAGED, "its block table does not fit its memory");
}

static kv_status copy_from(const struct kv_pull *pull, const struct mapping *mapping)
{
    if (*mapping->refusal)
        return kv_fail(KV_UNSUPPORTED, "%s", mapping->refusal);
    KV_TRY(check_source(pull, mapping));
    struct kv_view source = {.share = mapping->plan.share, .planes = mapping->plan.planes};
    kv_tables_attach(pull->route.model, &mapping->plan.variants, pull->route.extent, pull->source->pages,
                     &source);
    return kv_copy_route(pull->peers->device, &pull->route, &source, pull->target, pull->manner | KV_PARALLEL,
                         pull->deadline);
}

static const char *lane_name(const struct kv_device *device, const struct mapping *mapping)
{
    if (!*mapping->plan.owner)
        return mapping->pinned ? "pinned" : "memory";
    return strcmp(mapping->plan.owner, device->uuid) == 0 ? "same-gpu" : "peer-gpu";
}

kv_status kv_mapped_pull(struct kv_pull *pull)
{
    struct mapping *mapping;
    KV_TRY(acquire(pull, &mapping));
    kv_status status = copy_from(pull, mapping);
    kv_copy_text(pull->lane, sizeof pull->lane, lane_name(pull->peers->device, mapping));
    release(pull->peers, mapping);
    return status;
}
