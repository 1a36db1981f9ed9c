/* kv-bench tier: a sequence that fills one rank's pool goes to the host tier and back, in turn with one copy
 * by the driver of as many bytes. */
#include "bench/gpu.h"
#include "bench/measure.h"
#include "common/layout_flags.h"

#include <stdlib.h>
#include <string.h>

#define PATIENCE 60

enum { PAUSE, RESUME, SAVE, HIT, CASES };
enum { UP, DOWN, DIRECTIONS };

struct rig {
    struct content content;
    kv_token_ids ids;
    uint64_t bytes;
};

struct round {
    double seconds[CASES + DIRECTIONS]; /* the baselines come last */
    uint64_t wrong[CASES];
};

static uint64_t bytes_in_pages(const struct content *content, uint64_t pages)
{
    uint64_t bytes = 0;
    for (uint32_t layer = 0; layer < kv_layout_layers(content->layout); layer++)
        for (kv_role role = KV_KEY; role <= KV_INDEXER_SCALE; role++) {
            kv_plane_info plane = {.size = sizeof plane};
            if (kv_pool_get_plane(content->pool, layer, role, &plane) == KV_OK)
                bytes += pages * plane.page_tokens * plane.heads * plane.dim * width_of(plane.dtype);
        }
    return bytes;
}

static void measure_pool(struct rig *rig)
{
    const struct content *content = &rig->content;
    uint64_t total;
    uint64_t used;
    kv_pages_info table = {.size = sizeof table};
    exit_on_failure(kv_seq_create(content->pool, content->id, rig->ids.count, NULL));
    kv_pool_get_usage(content->pool, &total, &used);
    if (used != total || kv_seq_get_pages(content->pool, content->id, 0, NULL, 0, &table) != KV_OK)
        usage_error("tier needs a model with full attention in every layer");
    exit_on_failure(kv_seq_remove(content->pool, content->id, NULL));
    rig->bytes = bytes_in_pages(content, table.count);
}

/* A whole number of rounds of blocks, since no less is cached. */
static uint64_t choose_tokens(const kv_layout *layout)
{
    kv_descriptor *sized = NULL;
    int64_t tokens = 0;
    exit_on_failure(kv_layout_describe(layout, &capacity, &sized));
    exit_on_failure(kv_descriptor_get_integer(sized, "sizes.tokens", &tokens));
    kv_descriptor_free(sized);
    int64_t block = layout_field(layout, "cache.tokens_per_block", 1);
    int64_t run = layout_field(layout, "cache.parallel.cp_interleave", block);
    int64_t round = layout_field(layout, "cache.parallel.cp", 1) * block * (block % run ? run : 1);
    return (uint64_t)((tokens + round - 1) / round * round);
}

static void open_rig(struct rig *rig, const kv_layout *layout, const char *device)
{
    struct content *content = &rig->content;
    uint64_t tokens = choose_tokens(layout);
    rig->ids = (kv_token_ids){sizeof rig->ids, allocate(tokens, sizeof(int32_t)), .count = tokens};

    kv_capacity room = {sizeof room, tokens, .host_tokens = tokens};
    kv_pool_options options = {sizeof options, &room, .device = device};
    *content = (struct content){.layout = layout, .memory.size = sizeof content->memory, .id = "sequence"};
    exit_on_failure(kv_pool_create(layout, &options, &content->pool));
    exit_on_failure(kv_pool_get_memory(content->pool, &content->memory));
    gpu_start(content);
    report_gpu(gpu_obey(&(struct order){.kind = ORDER_NAME_GPU}, content).text);
    measure_pool(rig);
    shuffle_pages(content->pool, layout, 1);
}

static void write_anew(struct rig *rig, const kv_seq_options *options)
{
    struct content *content = &rig->content;
    content->seed++;
    exit_on_failure(kv_seq_create(content->pool, content->id, rig->ids.count, options));
    write_content(content);
    gpu_upload(content->memory.base, content->mirror, content->memory.bytes);
    exit_on_failure(kv_seq_publish(content->pool, content->id, NULL));
}

static void wipe_pool(const struct content *content)
{
    memset(content->mirror, 0, content->memory.bytes);
    gpu_upload(content->memory.base, content->mirror, content->memory.bytes);
}

static uint64_t check_and_remove(const struct content *content)
{
    gpu_download(content->mirror, content->memory.base, content->memory.bytes);
    uint64_t wrong = check_content(content);
    exit_on_failure(kv_pool_clear(content->pool, NULL));
    return wrong;
}

static double await_move(const struct content *content, double began)
{
    exit_on_failure(kv_seq_wait(content->pool, content->id, PATIENCE));
    return now_seconds() - began;
}

/* Without token ids, so that no page stays cached in either tier. */
static void pause_and_resume(struct rig *rig, struct round *round)
{
    const struct content *content = &rig->content;
    write_anew(rig, NULL);
    double began = now_seconds();
    exit_on_failure(kv_seq_pause(content->pool, content->id, NULL));
    round->seconds[PAUSE] = await_move(content, began);
    wipe_pool(content);
    began = now_seconds();
    exit_on_failure(kv_seq_resume(content->pool, content->id));
    round->seconds[RESUME] = await_move(content, began);
    round->wrong[PAUSE] = round->wrong[RESUME] = check_and_remove(content);
}

/* The next sequence needs every page, and so has to wait until all are saved. */
static void save_and_hit(struct rig *rig, struct round *round)
{
    const struct content *content = &rig->content;
    kv_seq_options options = {sizeof options, .token_ids = &rig->ids};
    kv_prefix found = {.size = sizeof found};
    write_anew(rig, &options);
    double began = now_seconds();
    exit_on_failure(kv_seq_remove(content->pool, content->id, NULL));
    exit_on_failure(kv_seq_create(content->pool, "next", rig->ids.count, NULL));
    round->seconds[SAVE] = now_seconds() - began;
    exit_on_failure(kv_seq_remove(content->pool, "next", NULL));
    wipe_pool(content);
    began = now_seconds();
    exit_on_failure(kv_prefix_claim(content->pool, content->id, &options, KV_ALL_TOKENS, &found, NULL));
    round->seconds[HIT] = await_move(content, began);
    round->wrong[SAVE] = round->wrong[HIT] = check_and_remove(content) + (rig->ids.count - found.tokens);
}

static struct round run_round(struct rig *rig)
{
    const struct content *content = &rig->content;
    struct round round = {0};
    double began = now_seconds();
    gpu_upload(content->memory.base, content->mirror, rig->bytes);
    round.seconds[CASES + UP] = now_seconds() - began;
    began = now_seconds();
    gpu_download(content->mirror, content->memory.base, rig->bytes);
    round.seconds[CASES + DOWN] = now_seconds() - began;
    pause_and_resume(rig, &round);
    save_and_hit(rig, &round);
    return round;
}

static double median_seconds(const struct round *rounds, size_t count, int which)
{
    double *seconds = allocate(count, sizeof *seconds);
    for (size_t i = 0; i < count; i++)
        seconds[i] = rounds[i].seconds[which];
    double median = quantile(seconds, count, 0.5);
    free(seconds);
    return median;
}

/* The first round only warms up, but its data counts. */
static void report_case(const struct rig *rig, const struct round *rounds, size_t count, int which)
{
    static const char *const names[] = {"pause", "resume", "save", "hit"};
    bool goes_down = which == PAUSE || which == SAVE;
    double baseline = median_seconds(rounds + 1, count - 1, CASES + (goes_down ? DOWN : UP));
    struct sample sample = {median_seconds(rounds + 1, count - 1, which), .bytes = (double)rig->bytes};
    for (size_t i = 0; i < count; i++)
        sample.wrong += rounds[i].wrong[which];
    json_t *line = line_for(names[which], sample, baseline / sample.seconds,
                            goes_down ? "cuMemcpyDtoH to pinned memory" : "cuMemcpyHtoD from pinned memory");
    report_line(with_figure(line, "baseline_gb_per_s", sample.bytes / baseline / 1e9));
}

void bench_tier(const struct bench_settings *settings)
{
    layout_options.block_reuse = KV_ON;
    kv_layout *layout = layout_from_flags();
    struct rig rig;
    open_rig(&rig, layout, settings->device);

    size_t count = settings->rounds + (size_t)1;
    struct round *rounds = allocate(count, sizeof *rounds);
    for (size_t i = 0; i < count; i++)
        rounds[i] = run_round(&rig);
    for (int which = 0; which < CASES; which++)
        report_case(&rig, rounds, count, which);

    free(rounds);
    free((void *)rig.ids.ids);
    gpu_stop(&rig.content);
    kv_pool_destroy(rig.content.pool);
    kv_layout_free(layout);
}
