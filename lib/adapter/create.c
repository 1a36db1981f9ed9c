/* An adapter from matrices in the caller's memory. */
#include "adapter/contents.h"

#include "base/options.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

static kv_status read_module(const kv_adapter_module *modules, size_t index, kv_adapter_module *module)
{
    const kv_adapter_module *given = (const void *)((const char *)modules + index * modules->size);
    if (given->size != modules->size)
        return kv_fail(KV_INVALID, "its size is not that of the first");
    KV_TRY(kv_options_read(module, sizeof *module, given));
    if (module->dtype != KV_F32 && module->dtype != KV_F16 && module->dtype != KV_BF16)
        return kv_fail(KV_INVALID, "its dtype must be KV_F32, KV_F16 or KV_BF16");
    if (!module->a || !module->b)
        return kv_fail(KV_INVALID, "%s is NULL", module->a ? "b" : "a");
    if (!(fabs(module->scale) <= FLT_MAX))
        return kv_fail(KV_INVALID, "its scale is %g", module->scale);
    return KV_OK;
}

static kv_status add_module(kv_adapter *adapter, const kv_adapter_module *module)
{
    struct kv_lora_row row = {module->layer, module->module, module->rank,
                              module->magnitudes ? KV_ROW_HAS_MAGNITUDES : 0};
    struct kv_packed_row packed = {
        .dtype = module->dtype,
        .scale = module->scale != 0 ? (float)module->scale : 1,
        .memory = {module->a, module->b, module->magnitudes},
    };
    return kv_adapter_add_packed(adapter, row, &packed);
}

static kv_status add_modules(kv_adapter *adapter, const kv_adapter_module *modules, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        kv_adapter_module module;
        KV_TRY_IN(read_module(modules, i, &module), "modules[%zu]", i);
        KV_TRY_IN(add_module(adapter, &module), "modules[%zu]", i);
    }
    return kv_adapter_cut(adapter);
}

kv_status kv_adapter_create(const kv_lora_model *model, const kv_adapter_module *modules, size_t count,
                            const kv_adapter_options *options, kv_adapter **adapter)
{
    KV_REQUIRE(model);
    KV_REQUIRE(modules);
    KV_REQUIRE(adapter);
    kv_adapter_options chosen;
    KV_READ_OPTIONS(chosen, options);

    kv_adapter *made;
    KV_TRY(kv_adapter_start(model, &chosen, &made));
    made->format = "memory";
    kv_status status = add_modules(made, modules, count);
    if (!status)
        status = kv_adapter_read_alone(made, chosen.threads);
    if (status) {
        kv_adapter_free(made);
        return status;
    }
    *adapter = made;
    return KV_OK;
}
