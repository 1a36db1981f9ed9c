/* Takes each piece from its origin, and checks, hashes and hands it on while it is in the core's cache. */
#include "adapter/contents.h"

#include "base/files.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/kernels.h"
#include "layout/dtype.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define CACHE_LINE 64
#define HUGE_PAGE (2 * KV_MIB)
#define BYTES_FOR_A_THREAD KV_MIB /* fewer are not worth waking one */

struct tour {
    kv_adapter *adapter;
    char *keep; /* where the pieces go; NULL to keep none */
    kv_lora_piece_visitor *visit;
    void *context;
    atomic_size_t next; /* leaf */
    size_t end;
};

static void gather(const struct kv_origin *origin, uint32_t first_line, size_t lines, size_t values, char *to)
{
    size_t width = kv_dtype_bytes(origin->dtype);
    const char *from = origin->memory + first_line * origin->line_step * width;
    if (origin->value_step == 1 && origin->line_step == values) {
        memcpy(to, from, lines * values * width);
        return;
    }
    for (size_t line = 0; line < lines; line++)
        kv_gather_values(from + line * origin->line_step * width, origin->value_step,
                         to + line * values * width, values, width);
}

/* Makes lines of `have` bytes into lines of `want`, in place. */
static void pad_lines(char *values, size_t lines, size_t have, size_t want)
{
    for (size_t line = lines; have < want && line-- > 0;) {
        memmove(values + line * want, values + line * have, have);
        memset(values + line * want + have, 0, want - have);
    }
}

static kv_status fetch(int fd, const struct kv_leaf *leaf, const struct kv_origin *origin, char *to)
{
    size_t width = kv_dtype_bytes(leaf->dtype);
    size_t values = leaf->matrix == KV_MATRIX_B ? origin->rank : leaf->line_values;
    size_t lines = origin->rank ? leaf->lines : 0;
    if (leaf->matrix == KV_MATRIX_A)
        lines = kv_range_length(
            (struct kv_range){leaf->first_line, kv_min(leaf->first_line + lines, origin->rank)});

    if (lines && origin->memory)
        gather(origin, leaf->first_line, lines, values, to);
    else if (lines)
        KV_TRY(
            kv_read_at(fd, to, lines * values * width, origin->offset + leaf->first_line * values * width));

    size_t line_bytes = leaf->line_values * width;
    pad_lines(to, lines, values * width, line_bytes);
    memset(to + lines * line_bytes, 0, (leaf->lines - lines) * line_bytes);
    return KV_OK;
}

static kv_status check_values(kv_adapter *adapter, const struct kv_leaf *leaf, const char *values,
                              size_t count)
{
    const struct kv_cpu_kernels *kernels = kv_cpu_kernels();
    float largest = kernels->largest(leaf->dtype, values, count);
    if (!isfinite(largest))
        return kv_fail(KV_INVALID, "it holds %s; the training may have diverged",
                       isnan(largest) ? "NaN" : "infinity");

    kv_dtype dtype = adapter->model->dtype;
    char code[sizeof largest];
    kernels->rescale(KV_F32, (const char *)&largest, dtype, code, 1, leaf->scale, false);
    float stored = kernels->largest(dtype, code, 1);
    if (!isfinite(stored))
        return kv_fail(KV_LOSSY, "a value of magnitude %g overflows the pages' dtype, %s",
                       fabs((double)largest * leaf->scale), kv_dtype_name(dtype));
    if (leaf->matrix == KV_MATRIX_B && stored > 0 && !atomic_load(&adapter->has_effect))
        atomic_store(&adapter->has_effect, true);
    return KV_OK;
}

static kv_status take(kv_adapter *adapter, struct kv_leaf *leaf, char *values)
{
    static const char *const names[KV_MATRICES] = {"A", "B", "magnitudes"};
    const struct kv_origin *origin =
        &kv_adapter_site(adapter, leaf->row.layer, leaf->row.module)->origins[leaf->expert][leaf->matrix];
    size_t count = (size_t)leaf->lines * leaf->line_values;

    kv_status status = fetch(adapter->files[origin->file].fd, leaf, origin, values);
    if (!status)
        status = check_values(adapter, leaf, values, count);
    if (!status)
        return adapter->hasher->digest(values, count * kv_dtype_bytes(leaf->dtype), leaf->digest);
    if (origin->name)
        kv_error_prefix("tensor %.300s", origin->name);
    else
        kv_error_prefix("%s of %s in layer %u", names[leaf->matrix], kv_module_name(leaf->row.module),
                        leaf->row.layer);
    return *adapter->path ? kv_context(status, "%s", adapter->path) : status;
}

static kv_status visit_leaf(struct tour *tour, size_t index, char *buffer)
{
    kv_adapter *adapter = tour->adapter;
    struct kv_leaf *leaf = &adapter->leaves[index];
    char *values = tour->keep ? tour->keep + adapter->starts[index] : buffer;
    if (!kv_adapter_is_read(adapter))
        KV_TRY(take(adapter, leaf, values));
    if (!tour->visit)
        return KV_OK;

    struct kv_lora_piece piece = {
        .row = kv_adapter_site(adapter, leaf->row.layer, leaf->row.module)->row,
        .matrix = leaf->matrix,
        .expert = leaf->expert,
        .first_line = leaf->first_line,
        .lines = leaf->lines,
        .dtype = leaf->dtype,
        .scale = leaf->scale,
        .values = values,
    };
    return tour->visit(tour->context, &piece);
}

static kv_status visit_leaves(void *context, size_t thread)
{
    (void)thread;
    struct tour *tour = context;
    size_t count = tour->end;
    char *buffer = tour->keep ? NULL : aligned_alloc(CACHE_LINE, tour->adapter->longest_leaf);
    kv_status status = tour->keep || buffer ? KV_OK : kv_fail_memory();
    for (size_t index; !status && (index = atomic_fetch_add(&tour->next, 1)) < count;)
        status = visit_leaf(tour, index, buffer);
    atomic_store(&tour->next, count);
    free(buffer);
    return status;
}

static uint64_t total_bytes(const kv_adapter *adapter)
{
    return adapter->starts[adapter->leaf_count];
}

static size_t useful_threads(const kv_adapter *adapter, uint64_t most)
{
    return kv_min(most, kv_divide_up(total_bytes(adapter), BYTES_FOR_A_THREAD));
}

/* A trainer that saves over the file would leave a mixture of two adapters. */
static kv_status check_unchanged(const kv_adapter *adapter)
{
    for (const struct kv_held_file *file = adapter->files; file < adapter->files + adapter->file_count;
         file++) {
        struct stat about;
        if (fstat(file->fd, &about) == 0 && (about.st_mtim.tv_sec != file->modified.tv_sec ||
                                             about.st_mtim.tv_nsec != file->modified.tv_nsec))
            return kv_fail(KV_DAMAGED, "%s: the file changed while it was being read", adapter->path);
    }
    return KV_OK;
}

static kv_status run(struct tour *tour, struct kv_workers *workers)
{
    kv_adapter *adapter = tour->adapter;
    KV_TRY(kv_workers_run(workers, visit_leaves, tour, useful_threads(adapter, kv_workers_count(workers))));
    if (kv_adapter_is_read(adapter))
        return KV_OK;
    KV_TRY(check_unchanged(adapter));
    return kv_adapter_settle_hash(adapter);
}

kv_status kv_adapter_visit_some(kv_adapter *adapter, struct kv_workers *workers, struct kv_range leaves,
                                kv_lora_piece_visitor *visit, void *context)
{
    if (!kv_adapter_is_read(adapter))
        leaves = (struct kv_range){0, adapter->leaf_count};
    struct tour tour = {adapter, adapter->values, visit, context, leaves.first, leaves.end};
    return run(&tour, workers);
}

kv_status kv_adapter_visit(kv_adapter *adapter, struct kv_workers *workers, kv_lora_piece_visitor *visit,
                           void *context)
{
    return kv_adapter_visit_some(adapter, workers, (struct kv_range){0, adapter->leaf_count}, visit, context);
}

static char *allocate_values(uint64_t bytes)
{
    if (bytes < HUGE_PAGE)
        return aligned_alloc(CACHE_LINE, bytes);
    char *values =
        bytes > kv_available_memory() ? NULL : aligned_alloc(HUGE_PAGE, kv_round_up(bytes, HUGE_PAGE));
    if (values)
        madvise(values, bytes, MADV_HUGEPAGE);
    return values;
}

kv_status kv_adapter_read(kv_adapter *adapter, struct kv_workers *workers)
{
    if (kv_adapter_is_read(adapter))
        return KV_OK;
    struct tour tour = {
        .adapter = adapter, .keep = allocate_values(total_bytes(adapter)), .end = adapter->leaf_count};
    kv_status status = tour.keep ? run(&tour, workers) : kv_fail_memory();
    if (status) {
        free(tour.keep);
        return status;
    }
    adapter->values = tour.keep;
    kv_adapter_drop_origins(adapter);
    return KV_OK;
}

kv_status kv_adapter_read_alone(kv_adapter *adapter, uint64_t threads)
{
    struct kv_workers *workers;
    threads = useful_threads(adapter, kv_min(threads ? threads : UINT64_MAX, kv_usable_cores()));
    KV_TRY(kv_workers_create((unsigned)threads, &workers));
    kv_status status = kv_adapter_read(adapter, workers);
    kv_workers_destroy(workers);
    return status;
}
