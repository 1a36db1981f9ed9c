#include "bench/lora_rig.h"

#include "bench/gpu.h"
#include "common/layout_flags.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A matrix is a stretch of one random sequence of eighths, which bf16 holds exactly. */
#define STARTS 65521

#define LEAST_RANK 4
#define HIGHEST_RANK (LEAST_RANK << (ADAPTER_RANKS - 1))

static const struct {
    kv_module module;
    const char *peft_name;
} kinds[LINEAR_MODULES] = {
    {KV_ATTN_Q, "self_attn.q_proj"},     {KV_ATTN_K, "self_attn.k_proj"},   {KV_ATTN_V, "self_attn.v_proj"},
    {KV_ATTN_DENSE, "self_attn.o_proj"}, {KV_MLP_H_TO_4H, "mlp.gate_proj"}, {KV_MLP_GATE, "mlp.up_proj"},
    {KV_MLP_4H_TO_H, "mlp.down_proj"},
};

static uint16_t bf16_of(float exact)
{
    uint32_t bits;
    memcpy(&bits, &exact, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static void list_linears(struct rig *rig, uint32_t layers)
{
    rig->linears = allocate((size_t)layers * LINEAR_MODULES, sizeof *rig->linears);
    for (uint32_t layer = 0; layer < layers; layer++)
        for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++) {
            kv_module_info info = {.size = sizeof info};
            if (kv_lora_model_get_module(rig->model, 0, layer, kinds[kind].module, &info) == KV_OK)
                rig->linears[rig->linear_count++] = (struct linear){
                    layer, kind, kinds[kind].module, kinds[kind].peft_name, info.in, info.out};
        }
    if (!rig->linear_count)
        usage_error("lora needs a model whose first layer has attention or an MLP");
}

static void draw_values(struct rig *rig)
{
    size_t longest = 0;
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++) {
        longest = linear->in > longest ? linear->in : longest;
        longest = linear->out > longest ? linear->out : longest;
    }
    size_t count = STARTS + longest * (rig->rank ? rig->rank : HIGHEST_RANK);
    rig->values = allocate(count, sizeof *rig->values);
    for (size_t i = 0; i < count; i++)
        rig->values[i] = bf16_of((float)((int)(scramble(i) % 31) - 15) / 8);
}

/* Frees the layout. */
static struct rig *start(const struct bench_settings *settings, kv_layout *layout,
                         const kv_lora_model_options *options, uint32_t rank)
{
    struct rig *rig = allocate(1, sizeof *rig);
    rig->rank = rank;
    exit_on_failure(kv_lora_model_create(layout, options, &rig->model));
    list_linears(rig, kv_layout_layers(layout));
    draw_values(rig);

    kv_capacity room = {sizeof room, .tokens = 1};
    kv_pool_options pool = {sizeof pool, &room, settings->device, .threads = usable_cores()};
    kv_memory_info memory = {.size = sizeof memory};
    exit_on_failure(kv_pool_create(layout, &pool, &rig->pool));
    exit_on_failure(kv_pool_get_memory(rig->pool, &memory));
    kv_layout_free(layout);
    rig->gpu = memory.gpu;
    if (rig->gpu < 0)
        return rig;

    gpu_enter(rig->gpu);
    rig->stream = gpu_stream_create();
    if (!is_gpu_reported())
        report_gpu(gpu_obey(&(struct order){.kind = ORDER_NAME_GPU}, NULL).text);
    return rig;
}

struct rig *rig_create(const struct bench_settings *settings, uint32_t layers, uint32_t rank)
{
    kv_layout *layout = layout_from_flags();
    if (!layout_options.layers && kv_layout_layers(layout) > layers) {
        kv_layout_free(layout);
        layout_options.layers = layers;
        layout = layout_from_flags();
        layout_options.layers = 0;
    }
    kv_lora_model_options options = {sizeof options, layout_options.model, .dtype = KV_BF16,
                                     .optimal_rank = rank == 1};
    return start(settings, layout, &options, rank);
}

struct rig *rig_create_small(const struct bench_settings *settings)
{
    static const uint32_t heads = 1;
    static const uint32_t dim = 32;
    static const kv_module_shape shapes[] = {
        {sizeof *shapes, KV_ATTN_Q, .in = 64, .out = 64},
        {sizeof *shapes, KV_ATTN_V, .in = 64, .out = 32},
        {sizeof *shapes, KV_MLP_4H_TO_H, .in = 128, .out = 64},
    };
    kv_layout_options geometry = {sizeof geometry, .layers = 2, .kv_heads = {&heads, 1},
                                  .head_dim = {&dim, 1}};
    kv_lora_model_options options = {sizeof options, .shapes = shapes, sizeof shapes / sizeof *shapes,
                                     .dtype = KV_BF16, HIGHEST_RANK};
    kv_layout *layout = NULL;
    exit_on_failure(kv_layout_create(&geometry, &layout));
    return start(settings, layout, &options, 0);
}

void rig_open_cache(struct rig *rig, uint64_t host_pages, uint64_t device_pages, uint64_t rows)
{
    kv_lora_geometry geometry = {.size = sizeof geometry};
    exit_on_failure(kv_lora_model_get_geometry(rig->model, 0, &geometry));
    if (!device_pages && rig->gpu >= 0)
        device_pages = host_pages;
    kv_lora_options options = {sizeof options, .host.bytes = host_pages * geometry.page_bytes,
                               .device.bytes = device_pages * geometry.page_bytes};
    kv_lora_batch_options batch = {sizeof batch, .rows = rows};
    exit_on_failure(kv_lora_cache_create(rig->pool, rig->model, &options, &rig->cache));
    exit_on_failure(kv_lora_batch_create(rig->cache, &batch, &rig->batch));
}

void rig_finish(const struct rig *rig)
{
    if (rig->stream)
        gpu_stream_finish(rig->stream);
}

void rig_destroy(struct rig *rig)
{
    kv_lora_batch_destroy(rig->batch);
    kv_lora_cache_destroy(rig->cache);
    if (rig->stream) {
        gpu_stream_destroy(rig->stream);
        gpu_leave();
    }
    kv_pool_destroy(rig->pool);
    kv_lora_model_free(rig->model);
    free(rig->linears);
    free(rig->values);
    free(rig);
}

const uint16_t *rig_values(const struct rig *rig, uint64_t seed)
{
    return rig->values + scramble(seed) % STARTS;
}

uint32_t adapter_rank(const struct rig *rig, uint32_t adapter)
{
    return rig->rank ? rig->rank : (uint32_t)LEAST_RANK << adapter % ADAPTER_RANKS;
}

const uint16_t *adapter_matrix(const struct rig *rig, uint32_t adapter, const struct linear *linear,
                               enum matrix matrix)
{
    return rig_values(rig, (adapter + 1ULL) << 32 | (uint64_t)(linear - rig->linears) << 1 | matrix);
}

kv_adapter *adapter_create(const struct rig *rig, uint32_t adapter)
{
    kv_adapter_module *modules = allocate(rig->linear_count, sizeof *modules);
    for (size_t i = 0; i < rig->linear_count; i++) {
        const struct linear *linear = &rig->linears[i];
        modules[i] = (kv_adapter_module){
            .size = sizeof *modules,
            .layer = linear->layer,
            .module = linear->module,
            .rank = adapter_rank(rig, adapter),
            .dtype = KV_BF16,
            .scale = LORA_SCALE,
            .a = adapter_matrix(rig, adapter, linear, MATRIX_A),
            .b = adapter_matrix(rig, adapter, linear, MATRIX_B),
        };
    }
    kv_adapter *made = NULL;
    exit_on_failure(kv_adapter_create(rig->model, modules, rig->linear_count, NULL, &made));
    free(modules);
    return made;
}

uint64_t adapter_pages(const struct rig *rig, uint32_t adapter)
{
    uint64_t pages = 0;
    kv_adapter *made = adapter_create(rig, adapter);
    exit_on_failure(kv_adapter_count_pages(made, 0, &pages));
    kv_adapter_free(made);
    return pages;
}

size_t adapter_bytes(const struct rig *rig, uint32_t adapter)
{
    size_t values = 0;
    for (size_t i = 0; i < rig->linear_count; i++)
        values += rig->linears[i].in + rig->linears[i].out;
    return values * adapter_rank(rig, adapter) * sizeof(uint16_t);
}

static uint64_t count_wrong(const struct rig *rig, const uint16_t *paged, const uint16_t *wanted,
                            size_t count, float scale)
{
    uint16_t *copy = NULL;
    if (rig->gpu >= 0) {
        copy = allocate(count, sizeof *copy);
        gpu_download(copy, paged, count * sizeof *copy);
        paged = copy;
    }
    uint64_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += float_of(paged[i]) != float_of(wanted[i]) * scale;
    free(copy);
    return wrong;
}

uint64_t adapter_check(const struct rig *rig, uint32_t adapter, const kv_lora_table *table)
{
    uint32_t rank = adapter_rank(rig, adapter);
    uint64_t wrong = 0;
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++) {
        const kv_lora_weights *weights = kv_lora_lookup(table, linear->layer, linear->module);
        if (!weights || weights->rank != rank) {
            wrong += (linear->in + linear->out) * rank;
            continue;
        }
        wrong += count_wrong(rig, weights->a, adapter_matrix(rig, adapter, linear, MATRIX_A),
                             linear->in * rank, 1);
        wrong += count_wrong(rig, weights->b, adapter_matrix(rig, adapter, linear, MATRIX_B),
                             linear->out * rank, LORA_SCALE);
    }
    return wrong;
}

struct task_id task_of(uint32_t adapter)
{
    struct task_id id;
    snprintf(id.text, sizeof id.text, "adapter-%u", adapter);
    return id;
}

void rig_load(const struct rig *rig, uint32_t adapter)
{
    kv_lora_source source = {sizeof source, .adapter = adapter_create(rig, adapter)};
    exit_on_failure(kv_lora_load(rig->cache, task_of(adapter).text, &source));
    kv_adapter_free(source.adapter);
}

void rig_populate(struct rig *rig, uint32_t adapters, uint32_t requests, uint64_t rows)
{
    rig_open_cache(rig, adapters * adapter_pages(rig, 0), 0, rows);
    for (uint32_t adapter = 0; adapter < adapters; adapter++)
        rig_load(rig, adapter);
    for (uint32_t request = 0; adapters && request < requests; request++)
        exit_on_failure(kv_lora_add_request(rig->cache, request, task_of(request % adapters).text, NULL));
}
