/* Random calls. After each, the cache must agree with the model in its status, its states and its pages. */
#include "lora/cache.h"
#include "model.h"
#include "product.h"

#define CALLS 250
#define MOST_ENTRIES 4
#define MOST_PAGES 3 /* of a task */

static struct weights *versions[TASKS][2];
static struct product product;

static const char *name_of(int task)
{
    static const char *const names[TASKS] = {"a", "b", "c", "d", "e", "f", "g", "h", "i"};
    return task == NO_TASK ? NULL : names[task];
}

#define agree(found, due) assert_fails(found, due, "")

static struct weights *draw_weights(int task)
{
    return random_below(5) ? versions[task][random_below(3) == 0] : NULL;
}

static uint64_t draw_flags(void)
{
    return PICK(0, KV_LORA_PREFETCH) | PICK(0, KV_LORA_REPLACE) | (random_below(12) ? 0 : KV_LORA_PIN);
}

/* As a server loads. */
static void stage_load(int task, struct weights *weights, uint64_t flags)
{
    struct model before = model;
    struct kv_lora_change *change = NULL;
    struct kv_lora_manifest manifest = {kv_adapter_hash(weights->adapter), weights->rows, weights->count};
    agree(kv_lora_stage_load(rig.cache, name_of(task), &manifest, flags, &change),
          model_load(task, weights, flags));
    if (change)
        assert_ok(
            kv_adapter_fill(weights->adapter, rig.pool->device.workers, 0, kv_lora_change_targets(change)));
    if (random_below(2)) {
        kv_lora_commit(change);
    } else {
        kv_lora_abort(change);
        model = before;
    }
}

static void load_some(int task)
{
    struct weights *weights = draw_weights(task);
    uint64_t flags = draw_flags();
    if (weights && random_below(3) == 0)
        stage_load(task, weights, flags);
    else
        agree(load(name_of(task), weights, flags | (random_below(3) ? 0 : FROM_FILES)),
              model_load(task, weights, flags));
}

static void add_some(int task)
{
    uint64_t request = random_below(REQUESTS);
    struct weights *weights = draw_weights(task);
    uint64_t flags = draw_flags();
    agree(add(request, name_of(task), weights, flags), model_add(request, task, weights, flags));
}

static void mark_some(int task)
{
    uint64_t request = random_below(REQUESTS);
    kv_request_state state = PICK(KV_REQUEST_ACTIVE, KV_REQUEST_PAUSED, KV_REQUEST_DONE, KV_REQUEST_DONE);
    task = random_below(8) ? NO_TASK : task;
    agree(kv_lora_mark(rig.cache, request, name_of(task), state, NULL), model_mark(request, task, state));
}

static void ensure_some(void)
{
    kv_lora_entry entries[MOST_ENTRIES];
    const kv_lora_table *tables[MOST_ENTRIES];
    const struct weights *weights[MOST_ENTRIES];
    size_t count = random_below(MOST_ENTRIES + 1);
    for (size_t i = 0; i < count; i++) {
        entries[i] =
            (kv_lora_entry){random_below(8) ? random_below(REQUESTS) : KV_NO_ADAPTER, random_below(3)};
        weights[i] = model_weights_of(entries[i].request);
    }
    uint64_t flags = PICK(0, 0, KV_LORA_RESET_DEVICE) | (random_below(8) ? KV_LORA_UNKNOWN_IS_BASE : 0);
    kv_status due = model_ensure(entries, count, flags);
    agree(kv_lora_ensure(rig.batch, entries, count, flags, tables, NULL), due);
    for (size_t i = 0; !due && i < count; i++)
        assert_int_equal(count_wrong_in_table(weights[i], tables[i]), 0);

    product_restore(&product);
    assert_ok(product_apply(&product, rig.batch, NULL));
    assert_int_equal(count_wrong_outputs(&product, entries, weights, due ? 0 : count), 0);
}

static void make_a_call(void)
{
    int task = (int)random_below(TASKS);
    uint32_t die = random_below(32);
    bool pinned = random_below(4) == 0;
    if (die < 5) {
        load_some(task);
    } else if (die < 12) {
        add_some(task);
    } else if (die < 23) {
        mark_some(task);
    } else if (die < 28) {
        ensure_some();
    } else if (die < 30) {
        agree(kv_lora_pin(rig.cache, name_of(task), pinned), model_pin(task, pinned));
    } else if (die < 31) {
        agree(kv_lora_evict(rig.cache, name_of(task)), model_evict(task));
    } else {
        assert_ok(kv_lora_reset_device(rig.cache, NULL));
        model_reset();
    }
}

/* It looks inside, since every call that leads to the pages counts as a use. */
static void check_pages(int task)
{
    const struct weights *weights = model.tasks[task].weights;
    const kv_lora_cache *cache = rig.cache;
    const struct kv_content *content = kv_task_find(cache, name_of(task))->content;
    for (size_t row = 0; row < weights->count; row++)
        assert_int_equal(count_wrong_in_row(weights, &weights->rows[row],
                                            kv_content_row_at(cache, content, row, KV_HOST_TIER)),
                         0);
    if (content->stays[cache->last_tier].has_arrived)
        assert_int_equal(count_wrong_in_table(weights, &cache->seats[kv_content_seat(cache, content)].table),
                         0);
}

static void check_tier(kv_tier_info found, enum kv_tier_name tier)
{
    kv_tier_info due = model_tier_info(tier);
    found.hits = 0;
    assert_memory_equal(&found, &due, sizeof due);
}

static void check_everything(void)
{
    size_t known = 0;
    for (int task = 0; task < TASKS; task++) {
        kv_task_info found = task_info(name_of(task));
        kv_task_info due = model_task_info(task);
        assert_memory_equal(&found, &due, sizeof due);
        known += due.state || due.active_requests || due.paused_requests;
        if (due.state)
            check_pages(task);
    }
    assert_int_equal(rig.cache->task_index.count, known);
    check_tier(cache_info().host, KV_HOST_TIER);
    check_tier(cache_info().device, KV_DEVICE_TIER);
}

static void start_case(unsigned number)
{
    seed_case(number);
    uint64_t device_pages = tests_run_on_gpu() || number % 4 ? MOST_PAGES + random_below(5) : 0;
    uint64_t host_pages = MOST_PAGES + random_below(12);
    open_rig(host_pages, device_pages, .options = {.load_threads = PICK(1, 2), .upload_threads = PICK(1, 2)},
             .dtype = PICK(KV_F32, KV_F16, KV_BF16));
    model = (struct model){device_pages > 0, .tiers = {{.pages = host_pages}, {.pages = device_pages}}};
    for (size_t i = 0; i < (size_t)2 * TASKS; i++)
        versions[i / 2][i % 2] = weights_of_pages(1 + random_below(MOST_PAGES));
    product = product_create(0, KV_ATTN_V, .tokens = 2 * MOST_ENTRIES);
}

static void the_cache_follows_its_model(void **state)
{
    for (unsigned number = 0; number < cases_for_device(20); number++) {
        start_case(number);
        for (unsigned call = 0; call < CALLS; call++) {
            make_a_call();
            settle();
            check_everything();
        }
        product_free(&product);
        close_rig(state);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {WITH_RIG(the_cache_follows_its_model)};
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
