/* The targets that read adapters: PEFT's folders, archives of them, and TensorRT-LLM's pair of .npy files. */
#include "adapter/adapter.h"
#include "base/workers.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIZES \
    "\"num_hidden_layers\": 2, \"hidden_size\": 16, \"intermediate_size\": 24, \"num_attention_heads\": 4, " \
    "\"num_key_value_heads\": 2}"

static const char *const configs[] = {
    "{\"model_type\": \"llama\", " SIZES,
    "{\"model_type\": \"phi3\", " SIZES,
    "{\"model_type\": \"mixtral\", \"num_local_experts\": 2, " SIZES,
    "{\"model_type\": \"gpt2\", \"n_layer\": 2, \"n_embd\": 16, \"n_head\": 4}",
};

static kv_lora_model *create_model(const char *config)
{
    kv_layout *layout;
    kv_lora_model *model;
    write_file("config.json", (struct input){config, strlen(config)});
    REQUIRE(!kv_layout_create(
        &(kv_layout_options){sizeof(kv_layout_options), .model = "./config.json", .tp = 2}, &layout));
    kv_lora_model_options options = {sizeof options, .model = "./config.json", .max_rank = 8};
    REQUIRE(kv_lora_model_create(layout, &options, &model) == KV_OK);
    kv_layout_free(layout);
    return model;
}

/* Each page is an allocation of its own, so that the sanitizer sees a write past its end. */
static void fill_pages(const kv_lora_model *model, kv_adapter *adapter, uint32_t rank)
{
    static struct kv_workers *workers;
    kv_lora_geometry geometry = {.size = sizeof geometry};
    uint64_t count;
    REQUIRE(workers || kv_workers_create(1, &workers) == KV_OK);
    REQUIRE(!kv_lora_model_get_geometry(model, rank, &geometry) &&
            !kv_adapter_count_pages(adapter, rank, &count));

    char **pages = calloc(count + 1, sizeof *pages);
    REQUIRE(pages);
    for (size_t i = 0; i < count; i++)
        pages[i] = malloc(geometry.page_bytes);
    succeeds(kv_adapter_fill(adapter, workers, rank, pages));
    for (size_t i = 0; i < count; i++)
        free(pages[i]);
    free(pages);
}

static void read_adapter(const char *path)
{
    static kv_lora_model *models[COUNT(configs)];
    kv_adapter_options options = {sizeof options, .threads = 1};
    for (size_t i = 0; i < COUNT(configs); i++) {
        kv_adapter *adapter;
        kv_descriptor *result;
        models[i] = models[i] ? models[i] : create_model(configs[i]);
        if (!succeeds(kv_adapter_open(models[i], path, &options, &adapter)))
            continue;
        show(kv_adapter_describe(adapter, &result), &result);
        fill_pages(models[i], adapter, 1);
        kv_adapter_free(adapter);
    }
}

void fuzz_peft(struct input input)
{
    static const char *const lone_files[] = {"adapter/unnamed", "adapter/task.safetensors"};
    const char *path = "adapter";
    write_members(path, input);
    for (size_t i = 0; i < COUNT(lone_files); i++)
        path = access(lone_files[i], F_OK) == 0 ? lone_files[i] : path;
    read_adapter(path);
}

void fuzz_npy(struct input input)
{
    struct member member;
    empty_folder("adapter");
    take_member(&input, &member);
    write_file("adapter/model.lora_config.npy", member.contents);
    take_member(&input, &member);
    write_file("adapter/model.lora_weights.npy", member.contents);
    read_adapter("adapter");
}
