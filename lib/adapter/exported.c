#include "adapter/exported.h"

#include "adapter/files.h"
#include "base/json_fields.h"

#include <kv/lora.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The key of the metadata that tells this file from PEFT's, and its value. */
#define MARK "kv_lora"
#define FORMAT_VERSION "1"

#define PREFIX "layers."

struct tensor_name {
    char text[64];
};

static struct tensor_name name_of(struct kv_lora_row row, enum kv_matrix matrix)
{
    static const char *const endings[KV_MATRICES] = {"A", "B", "magnitude"};
    struct tensor_name name;
    snprintf(name.text, sizeof name.text, PREFIX "%u.%s.%s", row.layer, kv_module_name(row.module),
             endings[matrix]);
    return name;
}

static enum kv_matrix matrices_of(struct kv_lora_row row)
{
    return row.flags & KV_ROW_HAS_MAGNITUDES ? KV_MATRICES : KV_MATRIX_MAGNITUDES;
}

/* Only its shape is set. */
static struct kv_tensor shaped_for(const struct kv_site *site, uint32_t rank, enum kv_matrix matrix)
{
    struct kv_tensor tensor = {0};
    if (site->experts > 1)
        tensor.shape[tensor.rank++] = site->experts;
    tensor.shape[tensor.rank++] = matrix == KV_MATRIX_A ? rank : site->out;
    if (matrix != KV_MATRIX_MAGNITUDES)
        tensor.shape[tensor.rank++] = matrix == KV_MATRIX_A ? site->in : rank;
    return tensor;
}

uint64_t kv_exported_lay_out(struct kv_safetensors *file, const kv_lora_model *model, const char *task,
                             const char *hash, const struct kv_lora_row *rows, size_t count)
{
    json_t *metadata =
        json_pack("{ssssssss}", MARK, FORMAT_VERSION, "format", "pt", "task", task, "hash", hash);
    for (size_t i = 0; i < count; i++)
        if (rows[i].flags & KV_LORA_NORMALISED)
            metadata = kv_json_with_label(metadata, "magnitudes", "normalised");
    file->header = kv_json_with(json_object(), KV_METADATA, metadata);

    uint64_t largest = 0;
    for (const struct kv_lora_row *row = rows; row < rows + count; row++) {
        uint64_t before = file->data_bytes;
        for (enum kv_matrix matrix = KV_MATRIX_A; matrix < matrices_of(*row); matrix++) {
            struct kv_tensor tensor =
                shaped_for(kv_site_find(model, row->layer, row->module), row->rank, matrix);
            kv_safetensors_add(file, name_of(*row, matrix).text, kv_safetensors_dtype_name(model->dtype),
                               tensor.rank, tensor.shape);
        }
        largest = kv_max(largest, file->data_bytes - before);
    }
    return largest;
}

bool kv_is_exported(const char *start, size_t bytes)
{
    static const char key[] = "\"" MARK "\"";
    return memmem(start, bytes, key, strlen(key));
}

struct survey {
    struct kv_search *search;
    struct kv_safetensors file;
    json_t *kept; /* the header without what is skipped */
    bool is_normalised;
};

static kv_status parse_name(const char *name, struct kv_lora_row *row, enum kv_matrix *matrix)
{
    char *rest = NULL;
    char module[sizeof(struct tensor_name)] = "";
    if (strncmp(name, PREFIX, strlen(PREFIX)) == 0)
        row->layer = (uint32_t)strtoul(name + strlen(PREFIX), &rest, 10);
    if (rest && *rest == '.') {
        kv_append(module, sizeof module, "%.*s", (int)strcspn(rest + 1, "."), rest + 1);
        kv_module parsed;
        KV_TRY(kv_module_parse(module, &parsed));
        row->module = parsed;
        for (*matrix = KV_MATRIX_A; *matrix < KV_MATRICES; ++*matrix)
            if (strcmp(name, name_of(*row, *matrix).text) == 0)
                return KV_OK;
    }
    return kv_fail(KV_INVALID, "its name is not layers.N.MODULE.A, .B or .magnitude");
}

static kv_status find_matrix(const struct survey *survey, struct kv_lora_row row, enum kv_matrix matrix,
                             struct kv_packed_row *packed)
{
    struct tensor_name name = name_of(row, matrix);
    struct kv_tensor found;
    KV_TRY(kv_safetensors_find(&survey->file, name.text, &found));
    struct kv_tensor wanted =
        shaped_for(kv_site_find(survey->search->adapter->model, row.layer, row.module), row.rank, matrix);
    if (found.rank != wanted.rank || memcmp(found.shape, wanted.shape, found.rank * sizeof *found.shape) != 0)
        return kv_fail(KV_MISMATCH, "%s is %s, and must be %s; the adapter is for another base model",
                       name.text, kv_tensor_shape_text(&found).text, kv_tensor_shape_text(&wanted).text);
    if (kv_safetensors_dtype(found.dtype) != packed->dtype)
        return kv_fail(KV_UNSUPPORTED, "%s is in %.20s, unlike A", name.text, found.dtype);
    packed->offsets[matrix] = found.offset;
    return KV_OK;
}

static bool has(const struct survey *survey, struct kv_lora_row row, enum kv_matrix matrix)
{
    return json_object_get(survey->kept, name_of(row, matrix).text);
}

/* A row is added where its A comes. */
static kv_status place_tensor(const struct survey *survey, const char *name)
{
    struct kv_lora_row row = {0};
    enum kv_matrix own = KV_MATRIX_A;
    KV_TRY(parse_name(name, &row, &own));
    if (!has(survey, row, KV_MATRIX_A) || !has(survey, row, KV_MATRIX_B))
        return kv_fail(KV_INVALID, "its module's A or B is missing or skipped");
    if (own != KV_MATRIX_A)
        return KV_OK;

    struct kv_tensor a;
    KV_TRY(kv_safetensors_find(&survey->file, name, &a));
    struct kv_packed_row packed = {.dtype = kv_safetensors_dtype(a.dtype), .scale = 1};
    if (packed.dtype != KV_F32 && packed.dtype != KV_F16 && packed.dtype != KV_BF16)
        return kv_fail(KV_UNSUPPORTED, "its dtype is %.20s, and must be F32, F16 or BF16", a.dtype);
    row.rank = a.rank < 2 ? 0 : (uint32_t)kv_min(a.shape[a.rank - 2], UINT32_MAX);
    if (has(survey, row, KV_MATRIX_MAGNITUDES))
        row.flags = KV_ROW_HAS_MAGNITUDES | (survey->is_normalised ? KV_LORA_NORMALISED : 0);
    KV_TRY(kv_lora_rows_check(survey->search->adapter->model, &row, 1));
    for (enum kv_matrix matrix = KV_MATRIX_A; matrix < matrices_of(row); matrix++)
        KV_TRY(find_matrix(survey, row, matrix, &packed));
    return kv_adapter_add_packed(survey->search->adapter, row, &packed);
}

static kv_status read_metadata(struct survey *survey)
{
    const json_t *metadata = json_object_get(survey->file.header, KV_METADATA);
    const char *version = "";
    const char *magnitudes = "";
    KV_TRY(kv_json_string(metadata, MARK, &version));
    KV_TRY(kv_json_string(metadata, "magnitudes", &magnitudes));
    survey->is_normalised = strcmp(magnitudes, "normalised") == 0;
    return strcmp(version, FORMAT_VERSION) == 0
               ? KV_OK
               : kv_fail(KV_UNSUPPORTED, "its " MARK " is '%.20s', and only " FORMAT_VERSION " is known here",
                         version);
}

static kv_status place_tensors(struct survey *survey)
{
    json_t *header = survey->file.header;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        bool is_skipped = strcmp(name, KV_METADATA) == 0;
        if (!is_skipped)
            KV_TRY(kv_adapter_skip(survey->search->adapter, survey->search->skip, name, &is_skipped));
        if (!is_skipped && json_object_set_new(survey->kept, name, json_true()) != 0)
            return kv_fail_memory();
    }
    for (void *at = json_object_iter(survey->kept); at; at = json_object_iter_next(survey->kept, at))
        KV_TRY_IN(place_tensor(survey, json_object_iter_key(at)), "tensor %.300s", json_object_iter_key(at));
    return KV_OK;
}

kv_status kv_exported_survey(struct kv_search *search)
{
    struct kv_adapter_file *file = &search->files.of[KV_PEFT_WEIGHTS];
    struct survey survey = {search, .kept = json_object()};
    kv_status status =
        survey.kept ? kv_safetensors_read(file->fd, file->size, &survey.file) : kv_fail_memory();
    search->adapter->format = "kv-tools";
    kv_adapter_take_file(search->adapter, &file->fd);
    if (!status)
        status = read_metadata(&survey);
    if (!status)
        status = place_tensors(&survey);
    json_decref(survey.kept);
    json_decref(survey.file.header);
    return status;
}
