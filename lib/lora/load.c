/* Loads, which bring weights into the host tier on a caller's thread or in the background. */
#include "adapter/adapter.h"
#include "base/options.h"
#include "lora/cache.h"

#include <stdlib.h>

static size_t bytes_of(const char *text)
{
    return text ? strlen(text) + 1 : 0;
}

static const char *keep_text(char **room, const char *text)
{
    const char *kept = text ? memcpy(*room, text, bytes_of(text)) : NULL;
    *room += bytes_of(text);
    return kept;
}

kv_status kv_load_create(const kv_lora_cache *cache, const kv_lora_source *source, uint64_t *flags,
                         struct kv_load **load)
{
    kv_lora_source given;
    kv_adapter_options options;
    KV_READ_OPTIONS(given, source);
    KV_READ_OPTIONS(options, given.options);
    KV_TRY(kv_flags_check(given.flags, KV_SOURCE_FLAGS));
    if (given.adapter && given.path)
        return kv_fail(KV_INVALID, "a source has an adapter or a path, not both");
    if (given.adapter && !kv_lora_model_equal(kv_adapter_model(given.adapter), cache->model))
        return kv_fail(KV_MISMATCH, "the adapter was read for another model or layout than the cache's");
    *flags = given.flags;
    *load = NULL;
    if (!given.adapter && !given.path)
        return KV_OK;

    struct kv_load *created =
        calloc(1, sizeof *created + bytes_of(given.path) + bytes_of(options.skip) + bytes_of(options.hash));
    if (!created)
        return kv_fail_memory();
    char *room = created->texts;
    created->path = keep_text(&room, given.path);
    created->options = options;
    created->options.size = sizeof options;
    created->options.timeout = options.timeout != 0 ? options.timeout : kv_seconds(cache->timeout);
    created->options.skip = keep_text(&room, options.skip);
    created->options.hash = keep_text(&room, options.hash);
    created->adapter = given.adapter ? kv_adapter_keep(given.adapter) : NULL;
    created->flags = given.flags;
    created->users = 1;
    kv_list_init(&created->in_task);
    kv_list_init(&created->in_queue);
    *load = created;
    return KV_OK;
}

void kv_load_release(struct kv_load *load)
{
    if (!load || --load->users)
        return;
    kv_adapter_free(load->adapter);
    free(load);
}

static bool is_first(const struct kv_load *load)
{
    return load->task->loads.next == &load->in_task;
}

static void join(struct kv_lora_task *task, struct kv_load *load)
{
    load->task = task;
    kv_list_append(&task->loads, &load->in_task);
}

/* Leaves the task to be tidied. */
static void part(kv_lora_cache *cache, struct kv_load *load)
{
    if (!load->is_placed)
        kv_content_free(cache, load->content);
    load->content = NULL;
    load->task = NULL;
    kv_list_remove(&load->in_task);
    kv_list_remove(&load->in_queue);
    kv_lora_announce_progress(cache);
    if (!kv_list_is_empty(&cache->loads))
        pthread_cond_broadcast(&cache->load_queued);
}

static kv_status create_content(const kv_lora_cache *cache, struct kv_load *load)
{
    size_t count;
    const struct kv_lora_row *rows = kv_adapter_rows(load->adapter, &count);
    return load->content ? KV_OK : kv_content_create(cache, load->task, rows, count, &load->content);
}

/* Once the hash is known, nothing but this can fail; so here at last is where tasks are evicted. */
static kv_status place(kv_lora_cache *cache, struct kv_load *load)
{
    struct kv_lora_task *task = load->task;
    const char *hash = kv_adapter_hash(load->adapter);
    bool is_there;
    KV_TRY(kv_task_admit(task, hash, load->flags, &is_there));
    if (is_there) {
        cache->tiers[KV_HOST_TIER].hits++;
    } else {
        KV_TRY(create_content(cache, load));
        if (!is_first(load))
            return KV_NOT_YET;
        struct kv_need need = kv_task_need(cache, load->content);
        KV_TRY(kv_room_check(cache, need, task->id));
        kv_room_make(cache, need);
        kv_task_install(cache, load->content, hash);
        load->is_placed = true;
    }
    kv_task_use(cache, task, load->flags);
    return KV_OK;
}

/* Needs no lock. */
static kv_status fill(const kv_lora_cache *cache, struct kv_load *load)
{
    kv_content_aim_at_pages(cache, load->content);
    load->is_filled = true;
    return kv_adapter_fill(load->adapter, cache->pool->device.workers, cache->pool->rank,
                           load->content->targets);
}

static kv_status ignore_piece(void *context, const struct kv_lora_piece *piece)
{
    (void)context, (void)piece;
    return KV_OK;
}

/* Needs no lock. Finds the hash of the files, and keeps their values where they will be wanted, if anywhere.
 */
static kv_status read_files(kv_lora_cache *cache, struct kv_load *load)
{
    KV_TRY(kv_adapter_survey(cache->model, load->path, &load->options, &load->adapter));
    KV_TRY(create_content(cache, load));
    if (kv_adapter_is_read(load->adapter))
        return KV_OK;

    kv_lora_lock(cache);
    uint32_t pages = load->content->page_count;
    bool only_compares = load->task->content && !(load->flags & KV_LORA_REPLACE);
    bool goes_straight = !only_compares && cache->tiers[KV_HOST_TIER].free_count >= pages;
    if (goes_straight)
        kv_content_take_pages(cache, load->content, KV_HOST_TIER, pages);
    kv_lora_unlock(cache, KV_OK);

    if (only_compares)
        return kv_adapter_visit(load->adapter, cache->pool->device.workers, ignore_piece, NULL);
    return goes_straight ? fill(cache, load) : kv_adapter_read(load->adapter, cache->pool->device.workers);
}

static void release_requests(struct kv_lora_task *task, struct kv_load *load)
{
    KV_EACH (node, &task->requests) {
        struct kv_lora_request *request = KV_CONTAINER(node, struct kv_lora_request, in_task);
        if (request->load == load) {
            request->load = NULL;
            load->users--;
        }
    }
}

/* Fills the pages, if the load has got that far, and ends it. Gives up the lock meanwhile. */
static kv_status finish(kv_lora_cache *cache, struct kv_load *load, kv_status status)
{
    struct kv_lora_task *task = load->task;
    kv_list_remove(&load->in_queue);
    kv_lora_unlock(cache, KV_OK);
    if (load->is_placed && !load->is_filled)
        fill(cache, load); /* from memory, which cannot fail */
    kv_adapter_free(load->adapter);
    kv_lora_lock(cache);

    load->adapter = NULL;
    kv_failure_keep(&load->failure, status);
    if (load->is_placed)
        kv_content_arrive(cache, load->content, KV_HOST_TIER);
    if (!status)
        release_requests(task, load);
    part(cache, load);
    kv_task_tidy(cache, task);
    kv_load_release(load);
    return status;
}

static bool finish_a_fill(kv_lora_cache *cache)
{
    if (kv_list_is_empty(&cache->fills))
        return false;
    finish(cache, KV_CONTAINER(cache->fills.next, struct kv_load, in_queue), KV_OK);
    return true;
}

/* What a thread waits for may be a fill that is queued behind its own work, so it does those itself. */
bool kv_lora_await_progress(kv_lora_cache *cache, struct kv_deadline deadline)
{
    if (kv_now() >= deadline.at || cache->is_stopping)
        return false;
    if (!kv_list_is_empty(&cache->uploads)) /* a batch that has failed may have left them */
        pthread_cond_signal(&cache->upload_queued);
    if (!finish_a_fill(cache))
        kv_cond_wait_until(&cache->progress, &cache->lock, deadline.at);
    return true;
}

/* Of a load that is its task's first. Gives up the lock meanwhile. */
static kv_status run(kv_lora_cache *cache, struct kv_load *load)
{
    kv_status status = KV_OK;
    kv_list_remove(&load->in_queue);
    if (load->path) {
        kv_lora_unlock(cache, KV_OK);
        status = read_files(cache, load);
        kv_lora_lock(cache);
    }
    struct kv_deadline deadline = kv_lora_deadline(cache);
    for (bool again = !status; again; again = status == KV_NOT_YET && kv_lora_await_progress(cache, deadline))
        status = place(cache, load);
    return finish(cache, load, status);
}

static struct kv_load *next_to_run(const kv_lora_cache *cache)
{
    KV_EACH (node, &cache->loads)
        if (is_first(KV_CONTAINER(node, struct kv_load, in_queue)))
            return KV_CONTAINER(node, struct kv_load, in_queue);
    return NULL;
}

void *kv_lora_load_thread(void *argument)
{
    kv_lora_cache *cache = argument;
    kv_lora_lock(cache);
    for (;;) {
        if (finish_a_fill(cache))
            continue;
        if (cache->is_stopping)
            break;
        struct kv_load *load = next_to_run(cache);
        if (load)
            run(cache, load);
        else
            pthread_cond_wait(&cache->load_queued, &cache->lock);
    }
    kv_lora_unlock(cache, KV_OK);
    return NULL;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

/* Requests that name the same files before those have been opened share one reading of them. */
static struct kv_load *find_twin(const struct kv_lora_task *task, const struct kv_load *load)
{
    if (!load->path || kv_list_is_empty(&task->loads))
        return NULL;
    struct kv_load *last = KV_CONTAINER(task->loads.previous, struct kv_load, in_task);
    bool is_twin = !kv_list_is_empty(&last->in_queue) && same_text(last->path, load->path) &&
                   last->flags == load->flags && same_text(last->options.skip, load->options.skip) &&
                   same_text(last->options.hash, load->options.hash);
    return is_twin ? last : NULL;
}

kv_status kv_load_begin(kv_lora_cache *cache, struct kv_lora_task *task, struct kv_load *load,
                        struct kv_load **awaited)
{
    *awaited = find_twin(task, load);
    if (!*awaited) {
        bool can_be_judged = load->adapter && !kv_task_find_replacement(task);
        join(task, load);
        kv_status status = can_be_judged ? place(cache, load) : KV_NOT_YET;
        if (status != KV_NOT_YET && !load->is_placed) {
            part(cache, load);
            return status;
        }
        kv_list_append(load->is_placed ? &cache->fills : &cache->loads, &load->in_queue);
        pthread_cond_signal(&cache->load_queued);
        kv_lora_announce_progress(cache);
        *awaited = load;
    }
    (*awaited)->users++;
    return KV_OK;
}

void kv_load_abandon(kv_lora_cache *cache, struct kv_load *load)
{
    if (load && load->users == 2 && !kv_list_is_empty(&load->in_queue) && !load->is_placed) {
        part(cache, load);
        load->users--;
    }
    kv_load_release(load);
}

static kv_status use_when_loaded(kv_lora_cache *cache, const char *id, uint64_t flags)
{
    struct kv_lora_task *task = kv_task_find(cache, id);
    KV_TRY(kv_task_check_cached(task, id));
    if (!kv_task_is_loaded(task) || kv_task_find_replacement(task))
        return kv_fail(KV_NOT_YET, "timed out waiting for task '%s' to load", id);
    cache->tiers[KV_HOST_TIER].hits++;
    kv_task_use(cache, task, flags);
    return KV_OK;
}

/* Consumes the load. */
static kv_status load_in_turn(kv_lora_cache *cache, const char *id, struct kv_load *load)
{
    struct kv_deadline deadline = kv_lora_deadline(cache);
    struct kv_lora_task *task = kv_task_find(cache, id);
    kv_status status = kv_task_check_unclaimed(task);
    if (!status)
        status = kv_task_obtain(cache, id, &task);
    if (status) {
        kv_load_release(load);
        return status;
    }
    join(task, load);
    while (!is_first(load))
        if (!kv_lora_await_progress(cache, deadline))
            return finish(cache, load, kv_fail(KV_TIMEOUT, "timed out behind another load of task '%s'", id));
    return run(cache, load);
}

kv_status kv_lora_load(kv_lora_cache *cache, const char *task, const kv_lora_source *source)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    KV_REQUIRE(task);
    uint64_t flags;
    struct kv_load *load;
    KV_TRY(kv_label_check("the task id", task));
    KV_TRY(kv_load_create(cache, source, &flags, &load));

    kv_lora_lock(cache);
    if (load)
        return kv_lora_unlock(cache, load_in_turn(cache, task, load));
    struct kv_deadline deadline = kv_lora_deadline(cache);
    kv_status status;
    do
        status = use_when_loaded(cache, task, flags);
    while (status == KV_NOT_YET && kv_lora_await_progress(cache, deadline));
    return kv_lora_unlock(cache, status);
}
