#include "bench/lora_folder.h"

#include "common/process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char *text_of(json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT);
    if (!text)
        fail_system("cannot describe an adapter");
    json_decref(value);
    return text;
}

/* It reaches the disk now, and not in the middle of a measurement. */
static void write_file(const char *path, const void *bytes, size_t count)
{
    FILE *file = fopen(path, "we");
    if (!file || fwrite(bytes, 1, count, file) != count || fflush(file) != 0 || fdatasync(fileno(file)) != 0)
        fail_system(path);
    fclose(file);
}

static size_t values_in(const struct rig *rig, uint32_t adapter, const struct linear *linear,
                        enum matrix matrix)
{
    return adapter_rank(rig, adapter) * (matrix == MATRIX_A ? linear->in : linear->out);
}

static char *make_header(const struct rig *rig, uint32_t adapter, size_t value_bytes)
{
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_int_t rank = adapter_rank(rig, adapter);
    json_int_t start = 0;
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++)
        for (enum matrix matrix = MATRIX_A; matrix <= MATRIX_B; matrix++) {
            char name[128];
            snprintf(name, sizeof name, "base_model.model.model.layers.%u.%s.lora_%c.weight", linear->layer,
                     linear->peft_name, matrix == MATRIX_A ? 'A' : 'B');
            json_int_t end = start + (json_int_t)(values_in(rig, adapter, linear, matrix) * value_bytes);
            json_t *shape = matrix == MATRIX_A ? json_pack("[II]", rank, (json_int_t)linear->in)
                                               : json_pack("[II]", (json_int_t)linear->out, rank);
            json_object_set_new(header, name,
                                json_pack("{sssos[II]}", "dtype",
                                          value_bytes == sizeof(float) ? "F32" : "BF16", "shape", shape,
                                          "data_offsets", start, end));
            start = end;
        }
    return text_of(header);
}

/* A bf16 is the upper half of its float, and the file is little-endian. `to` is all zeros. */
static void write_values(const struct rig *rig, uint32_t adapter, size_t value_bytes, char *to)
{
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++)
        for (enum matrix matrix = MATRIX_A; matrix <= MATRIX_B; matrix++) {
            const uint16_t *values = adapter_matrix(rig, adapter, linear, matrix);
            for (size_t i = 0, count = values_in(rig, adapter, linear, matrix); i < count; i++) {
                to += value_bytes;
                memcpy(to - sizeof *values, &values[i], sizeof *values);
            }
        }
}

static void make_weights(const struct rig *rig, uint32_t adapter, kv_dtype dtype, struct peft_folder *folder)
{
    size_t value_bytes = dtype == KV_F32 ? sizeof(float) : sizeof(uint16_t);
    char *header = make_header(rig, adapter, value_bytes);
    size_t length = strlen(header);
    uint64_t padded = (length + 7) / 8 * 8;
    folder->bytes = sizeof padded + padded + adapter_bytes(rig, adapter) / sizeof(uint16_t) * value_bytes;
    folder->weights = allocate(folder->bytes, 1);
    memcpy(folder->weights, &padded, sizeof padded);
    memset(folder->weights + sizeof padded, ' ', padded);
    memcpy(folder->weights + sizeof padded, header, length);
    write_values(rig, adapter, value_bytes, folder->weights + sizeof padded + padded);
    free(header);
}

void peft_folder_write(const struct rig *rig, uint32_t adapter, kv_dtype dtype, const char *parent,
                       struct peft_folder *folder)
{
    snprintf(folder->path, sizeof folder->path, "%s/%s", parent, task_of(adapter).text);
    if (mkdir(folder->path, 0700) != 0 && errno != EEXIST)
        fail_system(folder->path);

    char path[sizeof folder->weights_path];
    int rank = (int)adapter_rank(rig, adapter);
    char *config = text_of(json_pack("{sssssisiss}", "peft_type", "LORA", "task_type", "CAUSAL_LM", "r", rank,
                                     "lora_alpha", LORA_SCALE * rank, "target_modules", "all-linear"));
    snprintf(path, sizeof path, "%s/adapter_config.json", folder->path);
    write_file(path, config, strlen(config));
    free(config);

    make_weights(rig, adapter, dtype, folder);
    snprintf(folder->weights_path, sizeof folder->weights_path, "%s/adapter_model.safetensors", folder->path);
    write_file(folder->weights_path, folder->weights, folder->bytes);
}

void peft_folder_free(struct peft_folder *folder)
{
    unlink(folder->weights_path);
    free(folder->weights);
}
