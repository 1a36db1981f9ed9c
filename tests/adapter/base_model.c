#include "adapter/base_model.h"

#include "adapter/adapter.h"

kv_status try_model(kv_layout_options split, kv_lora_model_options options, kv_lora_model **model)
{
    static const uint32_t heads = 1;
    static const uint32_t dim = 16;
    if (!split.model && !options.model) {
        split.kv_heads = (kv_numbers){&heads, 1};
        split.head_dim = (kv_numbers){&dim, 1};
    }
    split.model = split.model ? split.model : options.model;
    kv_layout *layout;
    assert_ok(kv_layout_create(&split, &layout));
    kv_status status = kv_lora_model_create(layout, &options, model);
    kv_layout_free(layout);
    return status;
}

kv_lora_model *make_model(kv_layout_options split, kv_lora_model_options options)
{
    kv_lora_model *model = NULL;
    assert_ok(try_model(split, options, &model));
    return model;
}

static float *numbers_from(size_t first, size_t count)
{
    assert_true(count <= FIRST_OF_B);
    float *numbers = zeroed(count * sizeof *numbers);
    for (size_t i = 0; i < count; i++)
        numbers[i] = (float)(first + i);
    return numbers;
}

static kv_adapter *numbered_adapter(const kv_lora_model *model, struct kv_lora_row row)
{
    const struct kv_site *site = kv_site_find(model, row.layer, row.module);
    size_t experts = site->experts;
    float *a = numbers_from(0, experts * row.rank * site->in);
    float *b = numbers_from(FIRST_OF_B, experts * site->out * row.rank);
    float *magnitudes = row.flags ? numbers_from(FIRST_MAGNITUDE, experts * site->out) : NULL;
    kv_adapter_module module = {sizeof module, row.layer, row.module, row.rank, KV_F32, 1, a, b, magnitudes};
    kv_adapter *adapter;
    assert_ok(kv_adapter_create(model, &module, 1,
                                &(kv_adapter_options){sizeof(kv_adapter_options), .threads = 1}, &adapter));
    free(a);
    free(b);
    free(magnitudes);
    return adapter;
}

float *numbered_share(const kv_lora_model *model, uint32_t rank, struct kv_lora_row row)
{
    struct kv_spot spot;
    kv_lora_rows_place(model, rank, &row, 1, &spot);
    size_t count = spot.a_values + spot.b_values + spot.magnitudes;
    float *share = zeroed((count + 1) * sizeof *share);

    struct kv_workers *workers;
    kv_adapter *adapter = numbered_adapter(model, row);
    assert_ok(kv_workers_create(1, &workers));
    assert_ok(kv_adapter_fill(adapter, workers, rank, &(char *){(char *)share}));
    assert_true(share[count] == 0);
    kv_workers_destroy(workers);
    kv_adapter_free(adapter);
    return share;
}
