/* A PEFT adapter: a config, and named tensors in one file or in shards. */
#include "adapter/peft_module.h"
#include "adapter/peft_names.h"

#include "base/files.h"
#include "base/json_fields.h"

#include <stdlib.h>
#include <string.h>

struct survey {
    struct kv_search *search;
    struct kv_peft_config config;
    json_t *index;
    struct kv_peft_tensor *tensors;
    size_t count;
};

static kv_status check_tensor(struct kv_peft_tensor *tensor)
{
    KV_TRY(kv_peft_split_name(tensor->name, &tensor->path_length, &tensor->matrix));
    kv_dtype dtype = kv_safetensors_dtype(tensor->stored.dtype);
    if (dtype != KV_F32 && dtype != KV_F16 && dtype != KV_BF16)
        return kv_fail(KV_UNSUPPORTED, "its dtype is %.20s, and must be F32, F16 or BF16",
                       tensor->stored.dtype);
    if (!tensor->stored.elements)
        return kv_fail(KV_INVALID,
                       "it is empty, as when DeepSpeed ZeRO-3 or FSDP saves without gathering the weights");
    return KV_OK;
}

static kv_status add_tensors(struct survey *survey, const struct kv_safetensors *file)
{
    kv_adapter *adapter = survey->search->adapter;
    struct kv_peft_tensor *grown =
        reallocarray(survey->tensors, survey->count + json_object_size(file->header) + 1, sizeof *grown);
    if (!grown)
        return kv_fail_memory();
    survey->tensors = grown;

    for (void *at = json_object_iter(file->header); at; at = json_object_iter_next(file->header, at)) {
        struct kv_peft_tensor tensor = {.name = json_object_iter_key(at), .file = adapter->file_count - 1};
        bool is_skipped = strcmp(tensor.name, KV_METADATA) == 0;
        if (!is_skipped)
            KV_TRY(kv_adapter_skip(adapter, survey->search->skip, tensor.name, &is_skipped));
        if (is_skipped)
            continue;
        KV_TRY(kv_safetensors_find(file, tensor.name, &tensor.stored));
        KV_TRY_IN(check_tensor(&tensor), "tensor %.300s", tensor.name);
        survey->tensors[survey->count++] = tensor;
    }
    return KV_OK;
}

/* The adapter takes over the file, and keeps its header for the names. */
static kv_status add_file(struct survey *survey, struct kv_adapter_file *file, const char *key)
{
    kv_adapter *adapter = survey->search->adapter;
    int fd = file->fd;
    kv_adapter_take_file(adapter, &file->fd);
    struct kv_safetensors contents = {0};
    kv_status status = kv_safetensors_read(fd, file->size, &contents);
    if (contents.header && json_object_set_new(adapter->names, key, contents.header) != 0)
        return kv_fail_memory();
    KV_TRY_IN(status, "%s", file->name);
    return add_tensors(survey, &contents);
}

static kv_status add_shard(struct survey *survey, const char *name)
{
    if (survey->search->adapter->file_count == KV_MOST_SHARDS)
        return kv_fail(KV_TOO_LARGE, "it has over %d shards", KV_MOST_SHARDS);
    struct kv_adapter_file shard;
    kv_status status = kv_files_take_shard(&survey->search->files, name, &shard);
    if (!status)
        status = add_file(survey, &shard, name);
    kv_close(&shard.fd);
    return status;
}

static kv_status read_index(const struct kv_adapter_file *file, json_t **index, json_t **map)
{
    KV_TRY(kv_file_read_json(file, index));
    KV_TRY(kv_json_require(*index, "weight_map"));
    return kv_json_object(*index, "weight_map", map);
}

static kv_status add_shards(struct survey *survey)
{
    const struct kv_adapter_file *index = &survey->search->files.of[KV_PEFT_INDEX];
    const json_t *headers = survey->search->adapter->names;
    json_t *map = NULL;
    KV_TRY(kv_file_check_kind(index));
    KV_TRY_IN(read_index(index, &survey->index, &map), "%s", index->name);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *tensor = json_object_iter_key(at);
        const char *shard = json_string_value(json_object_iter_value(at));
        if (!shard)
            return kv_fail(KV_INVALID, "%s: it gives no file for %.300s", index->name, tensor);
        if (!json_object_get(headers, shard))
            KV_TRY(add_shard(survey, shard));
        if (!json_object_get(json_object_get(headers, shard), tensor))
            return kv_fail(KV_INVALID, "%s lacks %.300s, which the index puts there", shard, tensor);
    }
    return KV_OK;
}

static int compare_paths(const struct kv_peft_tensor *a, const struct kv_peft_tensor *b)
{
    int order = memcmp(a->name, b->name, kv_min(a->path_length, b->path_length));
    return order ? order : (a->path_length > b->path_length) - (a->path_length < b->path_length);
}

static int compare_tensors(const void *a, const void *b)
{
    int order = compare_paths(a, b);
    return order ? order
                 : strcmp(((const struct kv_peft_tensor *)a)->name, ((const struct kv_peft_tensor *)b)->name);
}

/* Takes the tensors from *next on that have one path. */
static kv_status place_next(struct survey *survey, size_t *next)
{
    const struct kv_peft_tensor *first = &survey->tensors[*next];
    struct kv_peft_tensor *tensors[KV_MATRICES] = {0};
    for (; *next < survey->count && compare_paths(first, &survey->tensors[*next]) == 0; ++*next) {
        struct kv_peft_tensor *tensor = &survey->tensors[*next];
        if (tensors[tensor->matrix])
            return kv_fail(KV_INVALID, "%.300s has the same place; the files may hold several adapters",
                           tensor->name);
        tensors[tensor->matrix] = tensor;
    }
    if (!tensors[KV_MATRIX_A] || !tensors[KV_MATRIX_B])
        return kv_fail(KV_INVALID, "its lora_%c is missing or skipped", tensors[KV_MATRIX_A] ? 'B' : 'A');
    return kv_peft_place_module(survey->search->adapter, &survey->config, tensors);
}

/* Experts may differ in rank, or be left alone, and the row has the highest. */
static kv_status add_row(kv_adapter *adapter, uint32_t layer, uint32_t module, bool is_dora)
{
    const struct kv_site_contents *contents = kv_adapter_site(adapter, layer, module);
    if (!contents || !contents->origins)
        return KV_OK;
    struct kv_lora_row row = {layer, module, 0, is_dora ? KV_ROW_HAS_MAGNITUDES : 0};
    for (uint32_t expert = 0; expert < kv_site_find(adapter->model, layer, module)->experts; expert++) {
        uint32_t rank = contents->origins[expert][KV_MATRIX_A].rank;
        if (!rank && is_dora)
            return kv_fail(KV_UNSUPPORTED,
                           "%s of layer %u leaves out expert %u, and DoRA needs the magnitudes of all",
                           kv_module_name(module), layer, expert);
        row.rank = (uint32_t)kv_max(row.rank, rank);
    }
    kv_adapter_add_row(adapter, row);
    return KV_OK;
}

static kv_status place_tensors(struct survey *survey)
{
    if (survey->count)
        qsort(survey->tensors, survey->count, sizeof *survey->tensors, compare_tensors);
    for (size_t next = 0; next < survey->count;) {
        const char *name = survey->tensors[next].name;
        KV_TRY(kv_deadline_check(survey->search->deadline)); /* a config's patterns can be slow */
        KV_TRY_IN(place_next(survey, &next), "tensor %.300s", name);
    }

    kv_adapter *adapter = survey->search->adapter;
    const kv_lora_model *model = adapter->model;
    for (uint32_t layer = 0; layer < model->layout.depth; layer++)
        for (uint32_t column = 0; column < model->columns; column++)
            KV_TRY(add_row(adapter, layer, model->module_of[column], survey->config.is_dora));
    return KV_OK;
}

static kv_status run(struct survey *survey)
{
    kv_adapter *adapter = survey->search->adapter;
    struct kv_adapter_files *files = &survey->search->files;
    struct kv_adapter_file *config = &files->of[KV_PEFT_CONFIG];
    struct kv_adapter_file *weights = &files->of[KV_PEFT_WEIGHTS];
    KV_TRY(kv_files_require(files, KV_PEFT_CONFIG));
    KV_TRY_IN(kv_peft_config_read(config, adapter, &survey->config), "%s", config->name);

    adapter->format = "peft";
    if (!(adapter->names = json_object()))
        return kv_fail_memory();
    if (weights->fd < 0 && files->of[KV_PEFT_INDEX].fd >= 0) {
        KV_TRY(add_shards(survey));
    } else {
        KV_TRY(kv_files_require(files, KV_PEFT_WEIGHTS));
        KV_TRY(add_file(survey, weights, kv_file_names[KV_PEFT_WEIGHTS]));
    }
    return place_tensors(survey);
}

kv_status kv_peft_survey(struct kv_search *search)
{
    struct survey survey = {.search = search};
    kv_status status = run(&survey);
    free(survey.tensors);
    json_decref(survey.index);
    kv_peft_config_free(&survey.config);
    return status;
}
