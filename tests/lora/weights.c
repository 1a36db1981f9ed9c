#include "layout/dtype.h"
#include "rig.h"
#include "sequences/values.h"

#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_WEIGHTS 128
#define CONFIG_FILE "model.lora_config.npy"
#define WEIGHTS_FILE "model.lora_weights.npy"

static struct weights all[MOST_WEIGHTS];
static uint32_t made;

static float whole_value(const struct weights *weights, const struct kv_lora_row *row, enum kv_matrix matrix,
                         uint64_t index)
{
    uint64_t site = ((uint64_t)weights->seed * 64 + row->layer) * 64 + row->module;
    return (float)((int)(scramble((site * KV_MATRICES + matrix) << 32 | index) % 31) - 15) / 8;
}

/* For one expert. */
static uint64_t count_values(const struct kv_lora_row *row, enum kv_matrix matrix, uint64_t in, uint64_t out)
{
    if (matrix == KV_MATRIX_MAGNITUDES)
        return row->flags & KV_ROW_HAS_MAGNITUDES ? out : 0;
    return row->rank * (matrix == KV_MATRIX_A ? in : out);
}

/* A, B and any magnitudes, one after another. To be freed. */
static float *whole_row(const struct weights *weights, const struct kv_lora_row *row,
                        size_t starts[KV_MATRICES + 1])
{
    const kv_module_shape *shape = shape_of(row->module);
    starts[0] = 0;
    for (enum kv_matrix matrix = 0; matrix < KV_MATRICES; matrix++)
        starts[matrix + 1] =
            starts[matrix] + experts_of(shape) * count_values(row, matrix, shape->in, shape->out);
    float *values = zeroed(starts[KV_MATRICES] * sizeof *values);
    for (enum kv_matrix matrix = 0; matrix < KV_MATRICES; matrix++)
        for (size_t i = starts[matrix]; i < starts[matrix + 1]; i++)
            values[i] = whole_value(weights, row, matrix, i - starts[matrix]);
    return values;
}

struct weights *weights_of_rows(const struct kv_lora_row *rows, size_t count, float scale)
{
    assert_true(made < MOST_WEIGHTS && count <= MOST_ROWS);
    struct weights *weights = &all[made];
    *weights = (struct weights){made++, scale, .count = count};
    kv_adapter_module modules[MOST_ROWS];
    for (size_t i = 0; i < count; i++) {
        size_t starts[KV_MATRICES + 1];
        const float *values = whole_row(weights, &rows[i], starts);
        weights->rows[i] = rows[i];
        modules[i] = (kv_adapter_module){
            sizeof *modules,
            rows[i].layer,
            rows[i].module,
            rows[i].rank,
            KV_F32,
            scale,
            values,
            values + starts[KV_MATRIX_B],
            rows[i].flags & KV_ROW_HAS_MAGNITUDES ? values + starts[KV_MATRIX_MAGNITUDES] : NULL};
    }
    assert_ok(kv_adapter_create(rig.model, modules, count, NULL, &weights->adapter));
    for (size_t i = 0; i < count; i++)
        free((void *)(uintptr_t)modules[i].a);
    return weights;
}

static size_t list_all_sites(uint32_t rank, struct kv_lora_row rows[MOST_ROWS])
{
    size_t count = 0;
    assert_true(rig.setup.layers * rig.setup.shape_count <= MOST_ROWS);
    for (uint32_t layer = 0; layer < rig.setup.layers; layer++)
        for (size_t i = 0; i < rig.setup.shape_count; i++)
            rows[count++] = (struct kv_lora_row){layer, rig.setup.shapes[i].module, rank, 0};
    return count;
}

struct weights *weights_of_rank(uint32_t rank)
{
    struct kv_lora_row rows[MOST_ROWS];
    return weights_of_rows(rows, list_all_sites(rank, rows), 1);
}

struct weights *weights_of_pages(uint32_t pages)
{
    struct kv_lora_row rows[MOST_ROWS] = {0};
    assert_true(pages <= list_all_sites(PAGE_RANK, rows));
    return weights_of_rows(rows, pages, 1);
}

static struct path {
    char text[64];
} path_in(const struct weights *weights, const char *name)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", weights->folder, name);
    return path;
}

void free_all_weights(void)
{
    for (; made; made--) {
        const struct weights *weights = &all[made - 1];
        kv_adapter_free(weights->adapter);
        if (!*weights->folder)
            continue;
        unlink(path_in(weights, CONFIG_FILE).text);
        unlink(path_in(weights, WEIGHTS_FILE).text);
        rmdir(weights->folder);
    }
}

static void write_npy(const char *path, const char *type, size_t rows, size_t columns, const void *values)
{
    char header[118];
    snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': (1, %zu, %zu), }", type,
             rows, columns);
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fprintf(file, "\x93NUMPY%c%c%c%c%-117s\n", 1, 0, (int)sizeof header, 0, header);
    assert_int_equal(fwrite(values, 4 * columns, rows, file), rows);
    assert_int_equal(fclose(file), 0);
}

static size_t longest_row(const struct weights *weights)
{
    size_t longest = 0;
    for (const struct kv_lora_row *row = weights->rows; row < weights->rows + weights->count; row++) {
        size_t starts[KV_MATRICES + 1];
        free(whole_row(weights, row, starts));
        longest = starts[KV_MATRICES] > longest ? starts[KV_MATRICES] : longest;
    }
    return longest;
}

const char *weights_path(struct weights *weights)
{
    if (*weights->folder)
        return weights->folder;
    snprintf(weights->folder, sizeof weights->folder, "weights-%u", weights->seed);
    assert_int_equal(mkdir(weights->folder, 0700), 0);

    uint32_t config[MOST_ROWS][3];
    size_t longest = longest_row(weights);
    float *table = zeroed(weights->count * longest * sizeof *table);
    for (size_t i = 0; i < weights->count; i++) {
        const struct kv_lora_row *row = &weights->rows[i];
        size_t starts[KV_MATRICES + 1];
        float *values = whole_row(weights, row, starts);
        memcpy(table + i * longest, values, starts[KV_MATRICES] * sizeof *values);
        memcpy(config[i], (uint32_t[]){row->module, row->layer, row->rank}, sizeof config[i]);
        free(values);
    }
    write_npy(path_in(weights, CONFIG_FILE).text, "<i4", weights->count, 3, config);
    write_npy(path_in(weights, WEIGHTS_FILE).text, "<f4", weights->count, longest, table);
    free(table);
    return weights->folder;
}

void weights_spoil(struct weights *weights)
{
    weights_path(weights);
    FILE *file = fopen(path_in(weights, WEIGHTS_FILE).text, "r+e");
    assert_non_null(file);
    assert_int_equal(fseek(file, -(long)sizeof(float), SEEK_END), 0);
    assert_int_equal(fwrite(&(float){NAN}, sizeof(float), 1, file), 1);
    assert_int_equal(fclose(file), 0);
}

const struct kv_lora_row *weights_row(const struct weights *weights, uint32_t layer, uint32_t module)
{
    for (size_t i = 0; weights && i < weights->count; i++)
        if (weights->rows[i].layer == layer && weights->rows[i].module == module)
            return &weights->rows[i];
    return NULL;
}

float share_value(const struct weights *weights, const struct kv_lora_row *row, enum kv_matrix matrix,
                  uint32_t expert, uint32_t line, uint32_t column)
{
    const kv_module_shape *shape = shape_of(row->module);
    uint64_t first = expert * count_values(row, matrix, shape->in, shape->out);
    if (matrix == KV_MATRIX_A)
        return whole_value(weights, row, matrix,
                           first + (uint64_t)line * shape->in + whole_index(shape, KV_SPLIT_IN, column));
    uint64_t output = whole_index(shape, KV_SPLIT_OUT, line);
    if (matrix == KV_MATRIX_B)
        return weights->scale * whole_value(weights, row, matrix, first + output * row->rank + column);
    return whole_value(weights, row, matrix, first + output);
}

static uint64_t bytes_of(const struct kv_lora_row *row, enum kv_matrix matrix)
{
    const kv_module_shape *shape = shape_of(row->module);
    return experts_of(shape) * kv_dtype_bytes(rig.setup.dtype) *
           count_values(row, matrix, share_length(shape, KV_SPLIT_IN), share_length(shape, KV_SPLIT_OUT));
}

static size_t count_wrong_in_matrix(const struct weights *weights, const struct kv_lora_row *row,
                                    enum kv_matrix matrix, const char *at)
{
    const kv_module_shape *shape = shape_of(row->module);
    uint32_t width = kv_dtype_bytes(rig.setup.dtype);
    uint32_t lines = matrix == KV_MATRIX_A ? row->rank : share_length(shape, KV_SPLIT_OUT);
    uint32_t columns = matrix == KV_MATRIX_A   ? share_length(shape, KV_SPLIT_IN)
                       : matrix == KV_MATRIX_B ? row->rank
                                               : 1;
    uint32_t count = (uint32_t)(bytes_of(row, matrix) / width);
    size_t wrong = 0;
    for (uint32_t i = 0; i < count; i++, at += width)
        wrong += decode_value(rig.setup.dtype, at) !=
                 share_value(weights, row, matrix, i / columns / lines, i / columns % lines, i % columns);
    return wrong;
}

size_t count_wrong_in_row(const struct weights *weights, const struct kv_lora_row *row, const char *on_host)
{
    size_t wrong = 0;
    for (enum kv_matrix matrix = 0; matrix < KV_MATRICES; on_host += bytes_of(row, matrix++))
        wrong += count_wrong_in_matrix(weights, row, matrix, on_host);
    return wrong;
}

static size_t count_wrong_in_entry(const struct weights *weights, const struct kv_lora_row *row,
                                   const kv_lora_weights *entry)
{
    if (!row || !entry)
        return row || entry;
    uint64_t a_bytes = bytes_of(row, KV_MATRIX_A);
    uint64_t b_end = a_bytes + bytes_of(row, KV_MATRIX_B);
    uint64_t bytes = b_end + bytes_of(row, KV_MATRIX_MAGNITUDES);
    const char *a = entry->a;
    if (entry->rank != row->rank || entry->b != a + a_bytes ||
        entry->magnitudes != (bytes > b_end ? a + b_end : NULL))
        return 1;
    char *copy = zeroed(bytes);
    read_memory(rig.pool, copy, a, bytes);
    size_t wrong = count_wrong_in_row(weights, row, copy);
    free(copy);
    return wrong;
}

size_t count_wrong_in_table(const struct weights *weights, const kv_lora_table *table)
{
    size_t wrong = 0;
    for (uint32_t layer = 0; layer < rig.setup.layers; layer++)
        for (size_t i = 0; i < rig.setup.shape_count; i++) {
            uint32_t module = rig.setup.shapes[i].module;
            wrong +=
                count_wrong_in_entry(weights, holds_layer(layer) ? weights_row(weights, layer, module) : NULL,
                                     kv_lora_lookup(table, layer, (kv_module)module));
        }
    return wrong;
}
