/* The sizes of the tiers, and which tasks give way. */
#include "base/machine.h"
#include "pool/pool.h"
#include "rig.h"

static const kv_module_shape uneven[] = {
    {sizeof *uneven, KV_ATTN_Q, .in = 32, .out = 32},
    {sizeof *uneven, KV_ATTN_V, .in = 32, .out = 8},
    {sizeof *uneven, KV_MLP_4H_TO_H, .in = 88, .out = 32},
};

static void bytes_are_rounded_up_to_pages(void **state)
{
    (void)state;
    open_rig(.host_pages = 20, 3);
    assert_int_equal(cache_info().host.pages, 20);
    assert_int_equal(cache_info().device.pages, 3);
    assert_ok(
        reopen_cache((kv_lora_options){.host.bytes = 41 * rig.geometry.page_bytes / 2, .device.bytes = 1}));
    assert_int_equal(cache_info().host.pages, 21);
    assert_int_equal(cache_info().device.pages, 1);
}

/* Other programs change what is free, hence the wide limits. */
static void a_share_is_of_the_tiers_own_memory(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    double bytes = 1 << 20;
    double on_device = (double)rig.pool->device.ops->available(&rig.pool->device);
    assert_ok(reopen_cache((kv_lora_options){.host.share = bytes / (double)kv_available_memory(),
                                             .device.share = bytes / 8 / on_device}));
    assert_in_range(cache_info().host.pages * rig.geometry.page_bytes, 1 << 19, 1 << 21);
    assert_in_range(cache_info().device.pages * rig.geometry.page_bytes, 1 << 16, 1 << 18);
}

static void by_default_the_device_has_all_that_the_host_has(void **state)
{
    (void)state;
    open_rig(.host_pages = 5);
    assert_int_equal(cache_info().device.pages, 5);
    assert_ok(load("a", weights_of_pages(2), 0));
    assert_tasks(KV_TASK_ON_DEVICE, tests_run_on_gpu() ? "" : "a");
}

static void check_that_it_holds(kv_tier_size size, struct weights *weights, uint64_t most_pages)
{
    assert_ok(reopen_cache((kv_lora_options){.host = size, .device = size}));
    assert_ok(load("a", weights, 0));
    serve_once("a", weights);
    assert_in_range(cache_info().host.pages, 1, most_pages);
}

static void a_cache_sized_for_one_adapter_holds_one(void **state)
{
    for (int is_even = 0; is_even < 2; is_even++) {
        open_rig_as(is_even
                        ? (struct setup){.host_pages = 1}
                        : (struct setup){.host_pages = 1, SHAPES(uneven), .max_rank = 12, .optimal_rank = 2});
        uint64_t sites = rig.setup.layers * rig.setup.shape_count;
        uint64_t bytes_at_rank_1 = rig.setup.layers * sizeof(uint16_t) * (is_even ? 64 : 224);
        for (uint32_t rank = 1; rank <= rig.setup.max_rank; rank++) {
            struct weights *weights = weights_of_rank(rank);
            uint64_t pages;
            assert_ok(kv_adapter_count_pages(weights->adapter, 0, &pages));
            check_that_it_holds((kv_tier_size){.bytes = pages * rig.geometry.page_bytes}, weights, pages);
            check_that_it_holds((kv_tier_size){.bytes = rank * bytes_at_rank_1 + 8}, weights, pages);
            check_that_it_holds((kv_tier_size){.module_layers = rank * sites}, weights, 2 * pages);
        }
        close_rig(state);
    }
}

static void one_that_can_never_fit_is_told_the_size_that_would_do(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    assert_ok(load("a", weights_of_pages(2), 0));
    assert_fails(load("b", weights_of_pages(5), 0), KV_TOO_LARGE, "host tier has only 4; 2880 bytes");
    assert_fails(add(1, "b", weights_of_pages(3), 0), KV_TOO_LARGE, "device tier has only 2; 1728 bytes");
    assert_tasks(KV_TASK_CACHED, "a");
    assert_int_equal(task_info("b").active_requests, 0);
}

static struct weights *of[128];

/* One page for each letter. */
static void load_each(const char *letters)
{
    for (char id[2] = ""; (*id = *letters); letters++) {
        of[(uint8_t)*id] = weights_of_pages(1);
        assert_ok(load(id, of[(uint8_t)*id], 0));
    }
}

static void serve_each(const char *letters)
{
    for (char id[2] = ""; (*id = *letters); letters++)
        serve_once(id, of[(uint8_t)*id]);
}

static void the_host_evicts_the_least_recently_used(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    load_each("abcd");
    serve_each("a");
    assert_ok(load("b", NULL, 0));
    task_info("c"); /* is no use */
    load_each("e");
    assert_tasks(KV_TASK_CACHED, "abde");
    assert_ok(load("f", weights_of_pages(2), 0));
    assert_tasks(KV_TASK_CACHED, "bef");
    assert_tasks(KV_TASK_ON_DEVICE, "");
    assert_int_equal(cache_info().host.evictions, 3);
    assert_fails(add(1, "a", NULL, 0), KV_NOT_CACHED, "task 'a'");
}

static void the_device_evicts_the_least_recently_used_and_the_host_keeps_it(void **state)
{
    (void)state;
    open_rig(.host_pages = 8, 3);
    load_each("abcde");
    serve_each("abcad");
    assert_tasks(KV_TASK_ON_DEVICE, "acd");
    serve_each("eb");
    assert_tasks(KV_TASK_ON_DEVICE, "bde");
    assert_tasks(KV_TASK_CACHED, "abcde");
    kv_tier_info device = cache_info().device;
    assert_int_equal(device.hits, 1);
    assert_int_equal(device.loads, 6);
    assert_int_equal(device.evictions, 3);
}

static void a_task_is_in_use_until_its_last_request_is_done(void **state)
{
    (void)state;
    open_rig(.host_pages = 2);
    load_each("a");
    assert_ok(add(1, "a", NULL, 0));
    load_each("b");
    mark(1, KV_REQUEST_DONE);
    load_each("c");
    assert_tasks(KV_TASK_CACHED, "ac");
}

static void only_idle_tasks_leave_the_host_and_none_in_vain(void **state)
{
    (void)state;
    open_rig(.host_pages = 5, 4);
    load_each("abcde");
    assert_ok(add(1, "a", NULL, 0));
    assert_ok(add(2, "b", NULL, 0));
    mark(2, KV_REQUEST_PAUSED);
    assert_ok(kv_lora_pin(rig.cache, "c", true));
    serve_each("de");
    assert_int_equal(cache_info().host.idle_pages, 2);

    struct weights *large = weights_of_pages(3);
    assert_fails(load("f", large, 0), KV_FULL, "needs 3 more pages of the host tier on rank 0, and 2 of 5");
    assert_fails(add(3, "f", large, 0), KV_FULL, "task 'f'");
    assert_tasks(KV_TASK_CACHED, "abcde");
    assert_tasks(KV_TASK_ON_DEVICE, "de");

    assert_ok(kv_lora_pin(rig.cache, "c", false));
    assert_ok(load("f", large, 0));
    assert_tasks(KV_TASK_CACHED, "abf");
}

static void a_batch_that_does_not_fit_changes_nothing(void **state)
{
    (void)state;
    open_rig(.host_pages = 8, 3);
    load_each("abcde");
    serve_each("ab");
    assert_ok(add(1, "c", NULL, 0));
    assert_ok(ensure(1, of['c'], 0));
    assert_ok(add(2, "d", NULL, 0));
    assert_ok(add(3, "e", NULL, 0));
    assert_ok(add(4, "a", NULL, 0));
    mark(4, KV_REQUEST_PAUSED);

    const kv_lora_entry entries[] = {{2, 1}, {3, 1}, {4, 1}, {1, 1}};
    assert_fails(kv_lora_ensure(rig.batch, entries, 3, 0, NULL, NULL), KV_FULL,
                 "the batch needs 2 more pages");
    assert_fails(kv_lora_ensure(rig.batch, entries, 4, KV_LORA_RESET_DEVICE, NULL, NULL), KV_FULL,
                 "device tier");
    assert_tasks(KV_TASK_ON_DEVICE, "abc");
    assert_tasks(KV_TASK_DEVICE_DONE, "ab");
    assert_int_equal(task_info("a").paused_requests, 1);

    assert_ok(kv_lora_ensure(rig.batch, entries, 3, KV_LORA_RESET_DEVICE, NULL, NULL));
    assert_tasks(KV_TASK_ON_DEVICE, "ade");
    assert_int_equal(task_info("a").active_requests, 1);
}

static void pausing_and_resetting_free_the_device_alone(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 1);
    load_each("ab");
    assert_ok(add(1, "a", NULL, 0));
    assert_ok(add(2, "b", NULL, 0));
    assert_ok(ensure(1, of['a'], 0));
    assert_fails(ensure(2, of['b'], 0), KV_FULL, "device tier");
    mark(1, KV_REQUEST_PAUSED);
    assert_ok(ensure(2, of['b'], 0));
    assert_fails(ensure(1, of['a'], 0), KV_FULL, "device tier");

    assert_ok(kv_lora_reset_device(rig.cache, NULL));
    assert_tasks(KV_TASK_DEVICE_DONE, "b");
    assert_ok(ensure(2, of['b'], 0));
    assert_tasks(KV_TASK_DEVICE_DONE, "");
    assert_ok(kv_lora_reset_device(rig.cache, NULL));
    assert_ok(ensure(1, of['a'], 0));
    assert_tasks(KV_TASK_DONE, "");
    assert_fails(load("c", of['a'], 0), KV_FULL, "host tier");
}

static void a_prefetch_takes_only_free_and_idle_pages(void **state)
{
    (void)state;
    open_rig(.host_pages = 8, 2);
    load_each("a");
    serve_each("a");
    for (char id[] = "b"; *id <= 'd'; id[0]++) {
        of[(uint8_t)*id] = weights_of_pages(1);
        assert_ok(add((uint64_t)*id, id, of[(uint8_t)*id], KV_LORA_PREFETCH));
        settle();
    }
    assert_tasks(KV_TASK_ON_DEVICE, "bc");
    assert_ok(ensure('c', of['c'], 0));
    assert_int_equal(cache_info().device.loads, 3);
}

/* Full pages that are adjacent go as one copy, in parts; and a page that is half empty ends it. */
static void large_tasks_reach_the_device_whole(void **state)
{
    (void)state;
    static const kv_module_shape wide[] = {{sizeof *wide, KV_ATTN_Q, .in = 1024, .out = 1024}};
    static const struct kv_lora_row rows[] = {
        {0, KV_ATTN_Q, 64, 0}, {1, KV_ATTN_Q, 63, 0}, {2, KV_ATTN_Q, 33, 0}, {3, KV_ATTN_Q, 40, 0}};
    open_rig(.host_pages = 5, 5, SHAPES(wide), .dtype = KV_F32, .optimal_rank = 1);
    struct weights *weights[] = {weights_of_rows(rows, COUNT(rows), 1), weights_of_rank(1)};
    const kv_lora_table *tables[2];
    assert_ok(add(0, "a", weights[0], 0));
    assert_ok(add(1, "b", weights[1], 0));
    assert_ok(kv_lora_ensure(rig.batch, (kv_lora_entry[]){{1, 1}, {0, 1}}, 2, 0, tables, NULL));
    assert_int_equal(count_wrong_in_table(weights[1], tables[0]), 0);
    assert_int_equal(count_wrong_in_table(weights[0], tables[1]), 0);
}

static void evicting_by_name_spares_only_a_task_with_requests(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 1);
    assert_ok(add(1, "a", weights_of_pages(1), KV_LORA_PIN | KV_LORA_PREFETCH));
    mark(1, KV_REQUEST_PAUSED);
    assert_fails(kv_lora_evict(rig.cache, "a"), KV_BUSY, "0 active and 1 paused");
    mark(1, KV_REQUEST_DONE);
    assert_tasks(KV_TASK_PINNED, "a");
    assert_ok(kv_lora_evict(rig.cache, "a"));
    assert_fails(kv_lora_evict(rig.cache, "a"), KV_NOT_CACHED, "task 'a'");
    assert_fails(kv_lora_pin(rig.cache, "a", true), KV_NOT_CACHED, "task 'a'");
    assert_int_equal(cache_info().host.free_pages, 2);
    assert_int_equal(cache_info().device.free_pages, 1);
    load_each("a");
    assert_tasks(KV_TASK_PINNED, "");
}

static void the_descriptor_shows_both_tiers_and_the_tasks(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 3);
    struct weights *weights = weights_of_pages(2);
    assert_ok(add(1, "a", weights, 0));
    assert_ok(ensure(1, weights, 0));
    kv_descriptor *descriptor;
    assert_ok(kv_lora_describe(rig.cache, &descriptor));
    assert_int_equal(integer_at(descriptor, "lora.host.free_pages"), 2);
    assert_int_equal(integer_at(descriptor, "lora.device.free_pages"), 1);
    assert_int_equal(integer_at(descriptor, "lora.tasks.0.active_requests"), 1);
    assert_int_equal(integer_at(descriptor, "lora.tasks.0.rank"), PAGE_RANK);
    assert_string_equal(string_at(descriptor, "lora.tasks.0.hash"), kv_adapter_hash(weights->adapter));
    kv_descriptor_free(descriptor);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RIG(bytes_are_rounded_up_to_pages),
        WITH_RIG(a_share_is_of_the_tiers_own_memory),
        WITH_RIG(by_default_the_device_has_all_that_the_host_has),
        WITH_RIG(a_cache_sized_for_one_adapter_holds_one),
        WITH_RIG(one_that_can_never_fit_is_told_the_size_that_would_do),
        WITH_RIG(the_host_evicts_the_least_recently_used),
        WITH_RIG(the_device_evicts_the_least_recently_used_and_the_host_keeps_it),
        WITH_RIG(a_task_is_in_use_until_its_last_request_is_done),
        WITH_RIG(only_idle_tasks_leave_the_host_and_none_in_vain),
        WITH_RIG(a_batch_that_does_not_fit_changes_nothing),
        WITH_RIG(pausing_and_resetting_free_the_device_alone),
        WITH_RIG(a_prefetch_takes_only_free_and_idle_pages),
        WITH_RIG(large_tasks_reach_the_device_whole),
        WITH_RIG(evicting_by_name_spares_only_a_task_with_requests),
        WITH_RIG(the_descriptor_shows_both_tiers_and_the_tasks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
