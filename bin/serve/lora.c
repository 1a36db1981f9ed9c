/* The rank's adapter cache. */
#include "common/layout_flags.h"
#include "serve/serve.h"

#include <string.h>

static kv_tier_size host;
static kv_tier_size device;

const struct flag lora_size_flags[] = {
    {"lora-size", "BYTES", "hold LoRA adapters in this much host memory; or N%, or Nmodule-layers",
     parse_tier, &host, 0},
    {"lora-device-size", "BYTES", "and in this much of the GPUs' (2% of each)", parse_tier, &device, 0},
    {0},
};

static bool is_given(kv_tier_size size)
{
    return size.bytes || size.module_layers || size.share > 0;
}

/* Rounds up, since no bytes at all would stand for the default. A rank has all of its GPU's share, and a part
 * of every module-layer. */
static kv_tier_size on_each_rank(kv_tier_size size, bool on_gpu)
{
    uint32_t ranks = kv_layout_ranks(self.layout);
    return (kv_tier_size){(size.bytes + ranks - 1) / ranks, size.module_layers,
                          on_gpu ? size.share : size.share / ranks};
}

static kv_lora_options rank_options(bool on_gpu)
{
    return (kv_lora_options){.size = sizeof(kv_lora_options),
                             .host = on_each_rank(host, false),
                             .device = on_each_rank(device, on_gpu)};
}

void plan_lora_cache(void)
{
    if (!is_given(host) && (is_given(device) || lora_model_flags_given()))
        usage_error("the other --lora- flags need --lora-size");
    if (!is_given(host))
        return;
    if (!layout_options.model)
        usage_error("--lora-size needs --model, from which the shapes of the modules come");
    self.lora_model = lora_model_from_flags(self.layout);
}

/* Whether "auto" finds a GPU is known only after the fork, and then each rank checks its own part. */
void check_lora_memory(void)
{
    const char *named = self.pool_options.device;
    bool on_gpus = !named || strcmp(named, "cpu") != 0;
    kv_lora_options options = rank_options(on_gpus);
    if (self.lora_model)
        exit_on_failure(kv_lora_cache_check(self.lora_model, &options, on_gpus));
}

kv_status create_lora_cache(void)
{
    kv_memory_info memory = {.size = sizeof memory};
    kv_status status = kv_pool_get_memory(self.pool, &memory);
    kv_lora_options options = rank_options(memory.gpu >= 0);
    return status ? status
                  : kv_lora_cache_create(self.pool, self.lora_model, &options, &self.server_options.lora);
}
