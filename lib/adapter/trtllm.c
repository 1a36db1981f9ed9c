/* TensorRT-LLM's pair of arrays: a row of settings, and a row of values, for each module of each layer. */
#include "adapter/files.h"

#include "base/files.h"
#include "store/npy.h"

#include <inttypes.h>
#include <kv/lora.h>
#include <stdio.h>
#include <string.h>

#define CHUNK_BYTES (16 * KV_KIB)

enum { MODULE, LAYER, RANK, IS_DORA, MOST_SETTINGS };

/* An array of two axes, after any leading one of length 1. */
struct table {
    int fd;
    struct kv_tensor tensor;
    uint64_t rows;
    uint64_t columns;
    unsigned width;
};

struct pair {
    const struct kv_search *search;
    struct table config;
    struct table weights;
    bool has_warned;
};

static kv_status open_table(const struct kv_adapter_files *files, enum kv_file_role role, struct table *table)
{
    const struct kv_adapter_file *file = &files->of[role];
    struct kv_tensor *tensor = &table->tensor;
    KV_TRY(kv_files_require(files, role));
    KV_TRY_IN(kv_npy_read(file->fd, file->size, tensor), "%s", file->name);
    if (tensor->rank != 2 && (tensor->rank != 3 || tensor->shape[0] != 1))
        return kv_fail(KV_INVALID, "%s: its shape is %s, and must be [1, rows, columns]", file->name,
                       kv_tensor_shape_text(tensor).text);
    if ((kv_safetensors_dtype(tensor->dtype) == KV_DTYPE_DEFAULT) != (role == KV_NPY_CONFIG))
        return kv_fail(KV_INVALID, "%s: it holds %s, and must hold %s", file->name, tensor->dtype,
                       role == KV_NPY_CONFIG ? "integers" : "floating-point numbers");
    table->fd = file->fd;
    table->rows = tensor->shape[tensor->rank - 2];
    table->columns = tensor->shape[tensor->rank - 1];
    table->width = kv_safetensors_width(tensor->dtype);
    return KV_OK;
}

static uint64_t offset_of(const struct table *table, uint64_t row, uint64_t column)
{
    return table->tensor.offset + (row * table->columns + column) * table->width;
}

static kv_status read_settings(const struct table *config, uint64_t index, struct kv_lora_row *row)
{
    char bytes[MOST_SETTINGS * sizeof(uint64_t)];
    KV_TRY(kv_read_at(config->fd, bytes, config->columns * config->width, offset_of(config, index, 0)));
    uint64_t settings[MOST_SETTINGS] = {0};
    for (uint64_t i = 0; i < config->columns; i++) {
        memcpy(&settings[i], bytes + i * config->width, config->width);
        if (settings[i] > (i == IS_DORA ? 1 : INT32_MAX))
            return kv_fail(KV_INVALID, "the number in its column %" PRIu64 " is negative or too large", i);
    }
    *row =
        (struct kv_lora_row){(uint32_t)settings[LAYER], (uint32_t)settings[MODULE], (uint32_t)settings[RANK],
                             settings[IS_DORA] ? KV_ROW_HAS_MAGNITUDES | KV_LORA_NORMALISED : 0};
    return KV_OK;
}

/* A row has no shape. All that tells of it is where its padding of zeros begins. */
static kv_status count_used(const struct table *weights, uint64_t index, uint64_t *used)
{
    static const char zeros[CHUNK_BYTES];
    char chunk[CHUNK_BYTES];
    uint64_t end = weights->columns * weights->width;
    while (end) {
        size_t count = kv_min(end, sizeof chunk);
        KV_TRY(kv_read_at(weights->fd, chunk, count, offset_of(weights, index, 0) + end - count));
        if (memcmp(chunk, zeros, count) != 0) {
            for (; !chunk[count - 1]; count--)
                end--;
            break;
        }
        end -= count;
    }
    *used = kv_divide_up(end, weights->width);
    return KV_OK;
}

/* Where each matrix begins in a row, and then where the last ends. */
struct extents {
    uint64_t starts[KV_MATRICES + 1];
};

static struct extents extents_of(const struct kv_site *site, struct kv_lora_row row)
{
    uint64_t a = kv_multiply((uint64_t)site->experts * site->in, row.rank);
    uint64_t b = kv_multiply((uint64_t)site->experts * site->out, row.rank);
    uint64_t magnitudes = row.flags & KV_ROW_HAS_MAGNITUDES ? (uint64_t)site->experts * site->out : 0;
    return (struct extents){{0, a, kv_add(a, b), kv_add(kv_add(a, b), magnitudes)}};
}

/* TensorRT-LLM's converter stores gate_up_proj as a longer mlp_h_to_4h. */
static bool is_fused(const kv_lora_model *model, struct kv_lora_row row, uint64_t used)
{
    const struct kv_site *single = kv_site_find(model, row.layer, KV_MLP_H_TO_4H);
    const struct kv_site *fused = kv_site_find(model, row.layer, KV_MLP_GATE_UP);
    return row.module == KV_MLP_H_TO_4H && fused && fused->experts == 1 && fused->out % 2 == 0 &&
           (!single || used > extents_of(single, row).starts[KV_MATRICES]);
}

/* That converter also puts the lines of `up` first. */
static kv_status swap_halves(kv_adapter *adapter, uint64_t bytes, enum kv_matrix matrix,
                             struct kv_packed_row *packed)
{
    char *memory;
    KV_TRY(kv_adapter_borrow(adapter, 0, packed->offsets[matrix], bytes, &memory));
    packed->memory[matrix] = memory;
    for (uint64_t i = 0; i < bytes / 2; i++) {
        char first = memory[i];
        memory[i] = memory[bytes / 2 + i];
        memory[bytes / 2 + i] = first;
    }
    return KV_OK;
}

static kv_status check_length(struct pair *pair, struct kv_lora_row row, const uint64_t *starts,
                              uint64_t used)
{
    uint64_t needed = starts[KV_MATRICES];
    if (needed > pair->weights.columns || used > needed)
        return kv_fail(KV_MISMATCH,
                       "it has %" PRIu64 " values, and %s of layer %u takes %" PRIu64
                       " at rank %u; the adapter is for another base model",
                       used > needed ? used : pair->weights.columns, kv_module_name(row.module), row.layer,
                       needed, row.rank);

    uint64_t b_values = starts[KV_MATRIX_MAGNITUDES] - starts[KV_MATRIX_B];
    bool b_is_zero = used == 0 || used == starts[KV_MATRIX_B];
    if (pair->has_warned || b_is_zero || needed - used <= b_values / 8)
        return KV_OK;
    pair->has_warned = true;
    return kv_adapter_warn(pair->search->adapter,
                           "the last %" PRIu64
                           " values of %s in layer %u are zeros; the adapter may be for a "
                           "smaller base model",
                           needed - used, kv_module_name(row.module), row.layer);
}

static kv_status add_row(struct pair *pair, uint64_t index)
{
    kv_adapter *adapter = pair->search->adapter;
    const struct table *weights = &pair->weights;
    struct kv_lora_row row;
    KV_TRY(read_settings(&pair->config, index, &row));

    char name[64];
    bool is_skipped;
    const char *module = kv_module_name(row.module);
    snprintf(name, sizeof name, "layers.%u.%s", row.layer, module ? module : "unknown");
    KV_TRY(kv_adapter_skip(adapter, pair->search->skip, name, &is_skipped));
    if (is_skipped)
        return KV_OK;

    uint64_t used;
    KV_TRY(count_used(weights, index, &used));
    bool is_swapped = is_fused(adapter->model, row, used);
    row.module = is_swapped ? KV_MLP_GATE_UP : row.module;
    KV_TRY(kv_lora_rows_check(adapter->model, &row, 1));
    struct extents extents = extents_of(kv_site_find(adapter->model, row.layer, row.module), row);
    KV_TRY(check_length(pair, row, extents.starts, used));

    struct kv_packed_row packed = {.dtype = kv_safetensors_dtype(weights->tensor.dtype), .scale = 1};
    for (enum kv_matrix matrix = KV_MATRIX_A; matrix < KV_MATRICES; matrix++) {
        packed.offsets[matrix] = offset_of(weights, index, extents.starts[matrix]);
        uint64_t bytes = (extents.starts[matrix + 1] - extents.starts[matrix]) * weights->width;
        if (is_swapped && matrix != KV_MATRIX_A)
            KV_TRY(swap_halves(adapter, bytes, matrix, &packed));
    }
    return kv_adapter_add_packed(adapter, row, &packed);
}

kv_status kv_trtllm_survey(struct kv_search *search)
{
    struct pair pair = {.search = search};
    KV_TRY(open_table(&search->files, KV_NPY_CONFIG, &pair.config));
    KV_TRY(open_table(&search->files, KV_NPY_WEIGHTS, &pair.weights));
    if (pair.config.columns != IS_DORA && pair.config.columns != MOST_SETTINGS)
        return kv_fail(KV_INVALID, "%s has %" PRIu64 " columns, and must have 3 or 4",
                       search->files.of[KV_NPY_CONFIG].name, pair.config.columns);
    if (pair.config.rows != pair.weights.rows)
        return kv_fail(KV_INVALID, "the config has %" PRIu64 " rows, and the weights have %" PRIu64,
                       pair.config.rows, pair.weights.rows);

    search->adapter->format = "tensorrt-llm";
    kv_adapter_take_file(search->adapter, &search->files.of[KV_NPY_WEIGHTS].fd);
    for (uint64_t row = 0; row < pair.config.rows; row++)
        KV_TRY_IN(add_row(&pair, row), "row %" PRIu64, row);
    return KV_OK;
}
