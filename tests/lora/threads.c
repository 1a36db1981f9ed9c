/* Engines, an operator and the cache's own threads all at once, in tiers that are far too small. */
#include "lora/cache.h"
#include "product.h"

#define ENGINES 3
#define TASKS 8
#define VERSIONS 2
#define ENTRIES 2

static struct weights *versions[TASKS][VERSIONS];
static atomic_uint engines_running;

struct actor {
    pthread_t thread;
    uint64_t random;
    uint64_t requests; /* the next id */
    kv_lora_batch *batch;
    struct product product;

    size_t successes;
    size_t wrong;
    struct kv_failure surprise;
};

static uint32_t draw(struct actor *actor, uint32_t limit)
{
    return (uint32_t)(scramble(actor->random++) % limit);
}

static const char *name_of(uint32_t task)
{
    static const char *const names[TASKS] = {"a", "b", "c", "d", "e", "f", "g", "h"};
    return names[task];
}

/* Others may have what it wanted. Any other failure, and a timeout above all, is a fault. */
static bool succeeds(struct actor *actor, kv_status status)
{
    if (status != KV_FULL && status != KV_BUSY && status != KV_EXISTS && status != KV_NOT_CACHED)
        kv_failure_keep(&actor->surprise, status);
    return !status;
}

static uint64_t draw_flags(struct actor *actor)
{
    return (draw(actor, 2) ? KV_LORA_PREFETCH : 0) | (draw(actor, 2) ? KV_LORA_REPLACE : 0) |
           (draw(actor, 3) ? 0 : FROM_FILES);
}

static const struct weights *version_with(uint32_t task, const char *hash)
{
    for (size_t version = 0; version < VERSIONS; version++)
        if (strcmp(hash, kv_adapter_hash(versions[task][version]->adapter)) == 0)
            return versions[task][version];
    return NULL;
}

/* A request that came without weights has whichever the task's hash names. */
static void run_batch(struct actor *actor, const kv_lora_entry *entries, const uint32_t *tasks,
                      const struct weights **weights, size_t count)
{
    const kv_lora_table *tables[ENTRIES];
    if (!count || !succeeds(actor, kv_lora_ensure(actor->batch, entries, count, 0, tables, NULL)))
        return;
    for (size_t i = 0; i < count; i++) {
        weights[i] = weights[i] ? weights[i] : version_with(tasks[i], task_info(name_of(tasks[i])).hash);
        actor->wrong += count_wrong_in_table(weights[i], tables[i]);
    }
    product_restore(&actor->product);
    kv_failure_keep(&actor->surprise, product_apply(&actor->product, actor->batch, NULL));
    actor->wrong += count_wrong_outputs(&actor->product, entries, weights, count);
    actor->successes++;
}

static void step(struct actor *actor)
{
    kv_lora_entry entries[ENTRIES];
    const struct weights *weights[ENTRIES];
    uint32_t tasks[ENTRIES];
    size_t count = 0;
    for (size_t i = 0; i < ENTRIES; i++) {
        tasks[count] = draw(actor, TASKS);
        struct weights *given = draw(actor, 3) ? versions[tasks[count]][draw(actor, 8) == 0] : NULL;
        weights[count] = given;
        entries[count] = (kv_lora_entry){actor->requests++, 1};
        count +=
            succeeds(actor, add(entries[count].request, name_of(tasks[count]), given, draw_flags(actor)));
    }
    if (draw(actor, 8))
        run_batch(actor, entries, tasks, weights, count);
    for (size_t i = 0; i < count; i++)
        kv_failure_keep(&actor->surprise,
                        kv_lora_mark(rig.cache, entries[i].request, NULL, KV_REQUEST_DONE, NULL));

    /* Its tasks may now leave at any moment, though not in the middle of the call. */
    kv_status status = product_apply(&actor->product, actor->batch, NULL);
    kv_failure_keep(&actor->surprise, status == KV_EXPIRED ? KV_OK : status);
}

static void *run_engine(void *argument)
{
    struct actor *actor = argument;
    while (actor->successes < cases_for_device(200) && !actor->surprise.status)
        step(actor);
    engines_running--;
    return NULL;
}

static void stage_load(struct actor *actor, const char *task, const struct weights *weights)
{
    struct kv_lora_change *change;
    struct kv_lora_manifest manifest = {kv_adapter_hash(weights->adapter), weights->rows, weights->count};
    if (!succeeds(actor, kv_lora_stage_load(rig.cache, task, &manifest, KV_LORA_REPLACE, &change)))
        return;
    succeeds(actor,
             kv_adapter_fill(weights->adapter, rig.pool->device.workers, 0, kv_lora_change_targets(change)));
    (draw(actor, 2) ? kv_lora_commit : kv_lora_abort)(change);
}

static void read_back(struct actor *actor, uint32_t task)
{
    struct kv_lora_hold *hold;
    struct kv_lora_manifest manifest;
    if (!succeeds(actor, kv_lora_hold(rig.cache, name_of(task), &hold, &manifest)))
        return;
    char *values = zeroed(rig.geometry.page_bytes);
    for (size_t row = 0; row < manifest.row_count; row++)
        if (succeeds(actor, kv_lora_read_row(hold, row, values)))
            actor->wrong +=
                count_wrong_in_row(version_with(task, manifest.hash), &manifest.rows[row], values);
    free(values);
    kv_lora_let_go(hold);
}

static void *run_operator(void *argument)
{
    struct actor *actor = argument;
    while (engines_running) {
        uint32_t task = draw(actor, TASKS);
        succeeds(actor,
                 load(name_of(task), versions[task][draw(actor, VERSIONS)], draw_flags(actor) | KV_LORA_PIN));
        read_back(actor, draw(actor, TASKS));
        for (kv_status status = KV_BUSY; status == KV_BUSY;)
            succeeds(actor, status = kv_lora_pin(rig.cache, name_of(task), false));
        succeeds(actor, kv_lora_evict(rig.cache, name_of(draw(actor, TASKS))));
        task = draw(actor, TASKS);
        stage_load(actor, name_of(task), versions[task][draw(actor, VERSIONS)]);

        kv_descriptor *descriptor = NULL;
        succeeds(actor, kv_lora_describe(rig.cache, &descriptor));
        kv_descriptor_free(descriptor);
    }
    return NULL;
}

static void assert_all_idle(kv_tier_info tier)
{
    assert_int_equal(tier.free_pages + tier.idle_pages, tier.pages);
    assert_true(tier.evictions > 0);
}

static void run_all(uint64_t device_pages)
{
    static struct actor actors[ENGINES + 1];
    open_rig(.host_pages = 10, device_pages,
             .options = {.load_threads = 2, .upload_threads = 2, .timeout = 20});
    for (uint32_t i = 0; i < TASKS * VERSIONS; i++) {
        versions[i / VERSIONS][i % VERSIONS] = weights_of_pages(PICK(1, 2));
        weights_path(versions[i / VERSIONS][i % VERSIONS]);
    }
    engines_running = ENGINES;
    for (uint64_t i = 0; i <= ENGINES; i++) {
        actors[i] = (struct actor){
            .random = random_bits(), i << 32, .product = product_create(0, KV_ATTN_Q, .tokens = ENTRIES)};
        assert_ok(kv_lora_batch_create(rig.cache, &rig.setup.batch, &actors[i].batch));
    }
    for (size_t i = 0; i <= ENGINES; i++)
        assert_int_equal(
            pthread_create(&actors[i].thread, NULL, i < ENGINES ? run_engine : run_operator, &actors[i]), 0);
    for (size_t i = 0; i <= ENGINES; i++)
        pthread_join(actors[i].thread, NULL);

    for (struct actor *actor = actors; actor <= actors + ENGINES; actor++) {
        product_free(&actor->product);
        kv_lora_batch_destroy(actor->batch);
        assert_ok(kv_failure_raise(&actor->surprise));
        assert_int_equal(actor->wrong, 0);
    }
    settle();
    assert_all_idle(cache_info().host);
    assert_all_idle(cache_info().device);
}

static void in_two_tiers(void **state)
{
    (void)state;
    seed_case(0);
    run_all(6);
}

static void with_the_default_device_tier(void **state)
{
    (void)state;
    seed_case(1);
    run_all(0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {WITH_RIG(in_two_tiers), WITH_RIG(with_the_default_device_tier)};
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
