#include "adapter/saved.h"

#include "cpu/kernels.h"
#include "store/safetensors.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#define MOST_BYTES (1 << 16)

static char folder[4096];
static kv_lora_model *model;
static struct kv_safetensors file;
static char data[MOST_BYTES];

int enter_folder(void **state)
{
    (void)state;
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/kv-adapter-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

int leave_folder(void **state)
{
    (void)state;
    kv_lora_model_free(model);
    glob_t found;
    glob("*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
    return rmdir(folder);
}

void save_text(const char *path, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    unlink(path); /* to truncate a file can wait for the disk */
    FILE *stream = fopen(path, "we");
    assert_non_null(stream);
    fputs(text, stream);
    assert_int_equal(fclose(stream), 0);
}

void use_model(const char *fields, const char *modules)
{
    save_text("config.json", "{%s}", fields);
    kv_lora_model_free(model);
    model = NULL;
    model = make_model(SPLIT(.dtype = KV_F32),
                       OPTIONS(.model = "config.json", .modules = modules, .max_rank = 8));
}

const kv_lora_model *model_in_use(void)
{
    return model;
}

float value_of(unsigned tensor, uint64_t index)
{
    return (float)((int)(scramble((uint64_t)tensor << 32 | index) % 255) - 127) / 64;
}

void add_tensor(const char *name, const char *dtype, uint64_t first, uint64_t second, uint64_t third)
{
    if (!file.header)
        file.header = json_object();
    unsigned tensor = (unsigned)json_object_size(file.header);
    uint64_t at = kv_safetensors_add(&file, name, dtype,
                                     third    ? 3
                                     : second ? 2
                                              : 1,
                                     (uint64_t[]){first, second, third});
    assert_true(file.data_bytes <= MOST_BYTES);
    kv_dtype type = kv_safetensors_dtype(dtype);
    for (uint64_t i = 0; type && at < file.data_bytes; i++, at += kv_safetensors_width(dtype))
        kv_cpu_portable.rescale(KV_F32, (const char *)&(float){value_of(tensor, i)}, type, data + at, 1, 1,
                                false);
}

void add_pair(const char *path, uint64_t rank, uint64_t in, uint64_t out)
{
    char name[512];
    snprintf(name, sizeof name, "%s.lora_A.weight", path);
    add_tensor(name, "F32", rank, in, 0);
    snprintf(name, sizeof name, "%s.lora_B.weight", path);
    add_tensor(name, "BF16", out, rank, 0);
}

void save_adapter(const char *fields)
{
    save_text(CONFIG, "{'peft_type': 'LORA', 'r': 2, 'lora_alpha': 6%s%s}", *fields ? ", " : "", fields);
    if (!file.header)
        file.header = json_object();
    unlink(WEIGHTS);
    int fd = open(WEIGHTS, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_ok(kv_safetensors_write_header(fd, &file));
    assert_int_equal(pwrite(fd, data, file.data_bytes, (off_t)file.data_offset), file.data_bytes);
    close(fd);
    json_decref(file.header);
    file = (struct kv_safetensors){0};
}

kv_status try_open(const char *skip)
{
    kv_adapter *adapter = NULL;
    kv_status status = kv_adapter_open(
        model, ".", &(kv_adapter_options){sizeof(kv_adapter_options), .skip = skip}, &adapter);
    kv_adapter_free(adapter);
    return status;
}

kv_adapter *open_saved(void)
{
    kv_adapter *adapter = NULL;
    assert_ok(kv_adapter_open(model, ".", NULL, &adapter));
    return adapter;
}

size_t rows_in(const kv_adapter *adapter)
{
    size_t count;
    kv_adapter_rows(adapter, &count);
    return count;
}

struct paged paged_of(kv_adapter *adapter, uint32_t layer, uint32_t module)
{
    size_t count;
    size_t index = 0;
    const struct kv_lora_row *rows = kv_adapter_rows(adapter, &count);
    while (index + 1 < count && (rows[index].layer != layer || rows[index].module != module))
        index++;
    if (rows[index].layer != layer || rows[index].module != module)
        fail_msg("the adapter has no %s in layer %u", kv_module_name(module), layer);

    struct kv_spot spot;
    kv_lora_rows_place(model, 0, &rows[index], 1, &spot);
    float *values = zeroed((spot.a_values + spot.b_values + spot.magnitudes) * sizeof *values);
    char **targets = zeroed(count * sizeof *targets);
    targets[index] = (char *)values;
    struct kv_workers *workers;
    assert_ok(kv_workers_create(1, &workers));
    assert_ok(kv_adapter_fill(adapter, workers, 0, targets));
    kv_workers_destroy(workers);
    free(targets);
    return (struct paged){rows[index], kv_site_find(model, layer, module), values, values + spot.a_values,
                          values + spot.a_values + spot.b_values};
}

void assert_pair(kv_adapter *adapter, uint32_t layer, uint32_t module, unsigned first, float scale)
{
    struct paged paged = paged_of(adapter, layer, module);
    for (uint32_t i = 0; i < paged.site->in * paged.row.rank; i++)
        assert_true(paged.a[i] == value_of(first, i));
    for (uint32_t i = 0; i < paged.site->out * paged.row.rank; i++)
        assert_true(paged.b[i] == value_of(first + 1, i) * scale);
    free(paged.a);
}
