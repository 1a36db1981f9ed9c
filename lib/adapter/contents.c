#include "adapter/contents.h"

#include "base/files.h"
#include "base/numbers.h"
#include "layout/dtype.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static size_t site_count(const kv_lora_model *model)
{
    return (size_t)model->layout.depth * model->columns;
}

static kv_status set_up(kv_adapter *adapter, const kv_lora_model *model, const kv_adapter_options *options)
{
    KV_TRY(kv_hasher_find(options->hash, &adapter->hasher));
    KV_TRY(kv_lora_model_copy(model, &adapter->model));
    adapter->rows = calloc(site_count(model) + 1, sizeof *adapter->rows);
    adapter->sites = calloc(site_count(model) + 1, sizeof *adapter->sites);
    adapter->skipped = json_array();
    adapter->warnings = json_array();
    return adapter->rows && adapter->sites && adapter->skipped && adapter->warnings ? KV_OK
                                                                                    : kv_fail_memory();
}

kv_status kv_adapter_start(const kv_lora_model *model, const kv_adapter_options *options,
                           kv_adapter **adapter)
{
    kv_adapter *made = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    atomic_init(&made->references, 1);
    kv_status status = set_up(made, model, options);
    if (status) {
        kv_adapter_free(made);
        return status;
    }
    *adapter = made;
    return KV_OK;
}

kv_adapter *kv_adapter_keep(kv_adapter *adapter)
{
    atomic_fetch_add(&adapter->references, 1);
    return adapter;
}

void kv_adapter_drop_origins(kv_adapter *adapter)
{
    for (size_t i = 0; adapter->sites && i < site_count(adapter->model); i++) {
        free(adapter->sites[i].origins);
        adapter->sites[i].origins = NULL;
    }
    kv_adapter_end_loans(adapter);
    json_decref(adapter->names);
    adapter->names = NULL;
    while (adapter->file_count)
        kv_close(&adapter->files[--adapter->file_count].fd);
}

void kv_adapter_free(kv_adapter *adapter)
{
    if (!adapter || atomic_fetch_sub(&adapter->references, 1) > 1)
        return;
    kv_adapter_drop_origins(adapter);
    free(adapter->values);
    free(adapter->starts);
    free(adapter->leaves);
    free(adapter->sites);
    free(adapter->rows);
    json_decref(adapter->warnings);
    json_decref(adapter->skipped);
    kv_lora_model_free(adapter->model);
    free(adapter);
}

struct kv_site_contents *kv_adapter_site(const kv_adapter *adapter, uint32_t layer, uint32_t module)
{
    const struct kv_site *site = kv_site_find(adapter->model, layer, module);
    return site ? &adapter->sites[site - adapter->model->sites] : NULL;
}

struct kv_origin *kv_adapter_origins(kv_adapter *adapter, uint32_t layer, uint32_t module, uint32_t expert)
{
    struct kv_site_contents *site = kv_adapter_site(adapter, layer, module);
    if (!site->origins)
        site->origins = calloc(kv_site_find(adapter->model, layer, module)->experts, sizeof *site->origins);
    return site->origins ? site->origins[expert] : NULL;
}

void kv_adapter_add_row(kv_adapter *adapter, struct kv_lora_row row)
{
    kv_adapter_site(adapter, row.layer, row.module)->row = (uint32_t)adapter->row_count;
    adapter->rows[adapter->row_count++] = row;
}

kv_status kv_adapter_add_packed(kv_adapter *adapter, struct kv_lora_row row,
                                const struct kv_packed_row *packed)
{
    KV_TRY(kv_lora_rows_check(adapter->model, &row, 1));
    if (kv_adapter_site(adapter, row.layer, row.module)->origins)
        return kv_fail(KV_INVALID, "%s of layer %u comes twice", kv_module_name(row.module), row.layer);

    const struct kv_site *site = kv_site_find(adapter->model, row.layer, row.module);
    const uint64_t lines[KV_MATRICES] = {row.rank, site->out, site->out};
    const uint64_t line_values[KV_MATRICES] = {site->in, row.rank, 1};
    int matrices = row.flags & KV_ROW_HAS_MAGNITUDES ? KV_MATRICES : KV_MATRIX_MAGNITUDES;
    for (uint32_t expert = 0; expert < site->experts; expert++) {
        struct kv_origin *origins = kv_adapter_origins(adapter, row.layer, row.module, expert);
        if (!origins)
            return kv_fail_memory();
        for (int matrix = 0; matrix < matrices; matrix++) {
            uint64_t before = expert * lines[matrix] * line_values[matrix] * kv_dtype_bytes(packed->dtype);
            origins[matrix] = (struct kv_origin){
                .dtype = packed->dtype,
                .rank = row.rank,
                .scale = packed->scale,
                .memory = packed->memory[matrix] ? packed->memory[matrix] + before : NULL,
                .offset = packed->offsets[matrix] + before,
                .line_step = line_values[matrix],
                .value_step = 1,
            };
        }
    }
    kv_adapter_add_row(adapter, row);
    return KV_OK;
}

void kv_adapter_take_file(kv_adapter *adapter, int *fd)
{
    struct kv_held_file *file = &adapter->files[adapter->file_count++];
    struct stat about;
    if (fstat(*fd, &about) == 0)
        file->modified = about.st_mtim;
    file->fd = *fd;
    *fd = -1;
}

kv_status kv_adapter_skip(kv_adapter *adapter, const char *patterns, const char *name, bool *is_skipped)
{
    *is_skipped = false;
    while (patterns && *patterns && !*is_skipped) {
        size_t length = strcspn(patterns, ",");
        char *pattern = strndup(patterns, length);
        if (!pattern)
            return kv_fail_memory();
        *is_skipped = fnmatch(pattern, name, 0) == 0;
        free(pattern);
        patterns += length + strspn(patterns + length, ", ");
    }
    return *is_skipped && json_array_append_new(adapter->skipped, json_string(name)) ? kv_fail_memory()
                                                                                     : KV_OK;
}

kv_status kv_adapter_warn(kv_adapter *adapter, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *warning = json_vsprintf(format, arguments);
    va_end(arguments);
    return json_array_append_new(adapter->warnings, warning) == 0 ? KV_OK : kv_fail_memory();
}

const kv_lora_model *kv_adapter_model(const kv_adapter *adapter)
{
    return adapter->model;
}

const struct kv_lora_row *kv_adapter_rows(const kv_adapter *adapter, size_t *count)
{
    *count = adapter->row_count;
    return adapter->rows;
}

bool kv_adapter_is_read(const kv_adapter *adapter)
{
    return adapter->values != NULL;
}
