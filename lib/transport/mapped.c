#include "transport/mapped.h"

#include "base/files.h"
#include "plan/planner.h"
#include "pool/arena.h"

#include <stdlib.h>
#include <string.h>

struct mapping {
    struct kv_list in_peers;
    unsigned references;
    struct kv_link *link; /* stays open only to tell when the owner has gone */
    const struct kv_device_ops *importer;
    struct kv_memory memory;
    bool pinned;
    char refusal[KV_LABEL_BYTES]; /* why the device cannot reach it; trying again would only waste time */
    char owner[KV_GPU_ID_BYTES];
    uint32_t pages[KV_MAX_GROUPS];
    struct kv_share share;
    struct kv_planes *planes;
};

void kv_mapped_describe(const kv_pool *pool, struct kv_message *reply)
{
    kv_put_text(reply, pool->device.uuid);
    kv_put(reply, pool->memory.bytes);
    for (uint32_t group = 0; group < pool->layout.group_count; group++)
        kv_put(reply, pool->room.pages[group]);
    kv_put_share(reply, &pool->share);
    for (uint64_t i = 0; i < kv_range_length(pool->share.layers); i++)
        for (const struct kv_plane *plane = pool->planes[i].of; plane < pool->planes[i].of + KV_ROLES;
             plane++) {
            kv_put(reply, plane->base - pool->memory.base);
            kv_put(reply, (uint64_t)plane->page_stride);
            kv_put(reply, (uint64_t)plane->head_stride);
            kv_put(reply, (uint64_t)plane->token_stride);
        }
}

static kv_status read_description(struct mapping *mapping, const kv_layout *model, uint64_t *bytes)
{
    struct kv_message *reply = &mapping->link->message;
    kv_copy_text(mapping->owner, sizeof mapping->owner, kv_get_text(reply));
    *bytes = kv_get(reply);
    for (uint32_t group = 0; group < model->group_count; group++)
        mapping->pages[group] = kv_get_at_most(reply, INT32_MAX);
    mapping->share = kv_get_share(reply, model);
    KV_TRY(kv_message_check(reply));

    uint64_t layers = kv_range_length(mapping->share.layers);
    mapping->planes = calloc(kv_max(layers, 1), sizeof *mapping->planes);
    if (!mapping->planes)
        return kv_fail_memory();
    for (uint64_t i = 0; i < layers; i++)
        for (struct kv_plane *plane = mapping->planes[i].of; plane < mapping->planes[i].of + KV_ROLES;
             plane++) {
            plane->base = kv_get(reply);
            plane->page_stride = (int64_t)kv_get(reply);
            plane->head_stride = (int64_t)kv_get(reply);
            plane->token_stride = (int64_t)kv_get(reply);
        }
    if (!kv_arena_is_within(model, &mapping->share, mapping->pages, mapping->planes, *bytes))
        reply->spoiled = true;
    return kv_message_check(reply);
}

static kv_status reach(struct kv_device *device, struct mapping *mapping, uint64_t bytes)
{
    if (*mapping->owner && !device->gpu)
        return kv_fail(KV_UNSUPPORTED, "its memory is a GPU's");
    mapping->importer = *mapping->owner ? device->ops : &kv_host_ops;
    KV_TRY(mapping->importer->import(device, mapping->link->channel.passed_fd, bytes, mapping->owner,
                                     &mapping->memory));

    uintptr_t base = mapping->memory.base;
    if (mapping->importer != device->ops) {
        kv_status status = device->ops->pin(device, (void *)base, bytes, false, &base);
        if (status)
            return status == KV_DEVICE_LOST ? status : KV_UNSUPPORTED;
        mapping->pinned = true;
    }
    kv_arena_place(&mapping->share, base, mapping->planes);
    return KV_OK;
}

static kv_status map_source(const struct kv_pull *pull, struct mapping *mapping)
{
    KV_TRY(kv_link_borrow(pull->peers, pull->source->peer, false, pull->deadline, &mapping->link));
    kv_link_request(mapping->link);
    KV_TRY(kv_link_call(mapping->link, KV_OP_MAP, pull->deadline));

    uint64_t bytes;
    KV_TRY(read_description(mapping, pull->route.model, &bytes));
    kv_status status = reach(pull->peers->device, mapping, bytes);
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
    kv_link_close(mapping->link);
    free(mapping->planes);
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
    bool valid =
        kv_share_equal(&source->share, &mapping->share) &&
        source->page_count == kv_tables_lay_out(pull->route.model, &source->share, pull->route.extent, start);
    for (uint32_t group = 0; valid && group < pull->route.model->group_count; group++)
        for (size_t i = start[group]; valid && i < start[group + 1]; i++)
            valid = source->pages[i] < mapping->pages[group];
    return valid ? KV_OK : kv_fail(KV_DAMAGED, "its block table does not fit its memory");
}

static kv_status copy_from(const struct kv_pull *pull, const struct mapping *mapping)
{
    if (*mapping->refusal)
        return kv_fail(KV_UNSUPPORTED, "%s", mapping->refusal);
    KV_TRY(check_source(pull, mapping));
    struct kv_view source = {.share = mapping->share, .planes = mapping->planes};
    kv_tables_attach(pull->route.model, pull->route.extent, pull->source->pages, &source);
    return kv_copy_route(pull->peers->device, &pull->route, &source, pull->target, pull->manner | KV_PARALLEL,
                         pull->deadline);
}

static const char *lane_name(const struct kv_device *device, const struct mapping *mapping)
{
    if (!*mapping->owner)
        return mapping->pinned ? "pinned" : "memory";
    return strcmp(mapping->owner, device->uuid) == 0 ? "same-gpu" : "peer-gpu";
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
