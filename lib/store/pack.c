#include "store/pack.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"
#include "device/device.h"
#include "store/archive_api.h"

#include <stdlib.h>

#define MEMBER_TIME 946684800 /* 2000-01-01, since tar warns of files from 1970 */
#define MOST_THREADS 4        /* each costs zstd about 5 MiB */

/* Caches have few repeats, so higher levels would cost much time and memory, and save almost nothing. */
static const struct codec {
    const char *name;
    int filter;
    const char *endings[3];
} codecs[] = {
    {"zstd", ARCHIVE_FILTER_ZSTD, {".zst", ".tzst", ".zstd"}},
    {"gzip", ARCHIVE_FILTER_GZIP, {".gz", ".tgz"}},
    {"xz", ARCHIVE_FILTER_XZ, {".xz", ".txz"}},
    {"bzip2", ARCHIVE_FILTER_BZIP2, {".bz2", ".tbz2", ".tbz"}},
    {"lz4", ARCHIVE_FILTER_LZ4, {".lz4"}},
};

struct kv_packing {
    const struct kv_archive_api *api;
    const struct codec *codec; /* NULL for none */
    struct kv_outflow *outflow;
    struct archive *archive;
    struct archive_entry *entry;
    struct kv_failure failure; /* of a write that libarchive asked for */
    bool is_closing;
};

static kv_status choose_codec(const char *path, const struct codec **chosen)
{
    static const char *const foreign[] = {".zip", ".7z", ".rar", ".br", ".lz", ".lzma", ".lzo", ".Z"};
    for (size_t i = 0; i < KV_COUNT(foreign); i++)
        if (kv_ends_with(path, foreign[i]))
            return kv_fail(KV_UNSUPPORTED,
                           "an archive cannot be written as %s; end its name in .tar, "
                           ".tar.zst, .tar.gz, .tar.xz, .tar.bz2 or .tar.lz4",
                           foreign[i]);
    for (const struct codec *codec = codecs; codec < codecs + KV_COUNT(codecs); codec++)
        for (size_t i = 0; i < KV_COUNT(codec->endings) && codec->endings[i]; i++)
            if (kv_ends_with(path, codec->endings[i]))
                *chosen = codec;
    return KV_OK;
}

/* libarchive hears of no failure, because it leaks its compressors' memory after one. */
static la_ssize_t emit(struct archive *archive, void *context, const void *bytes, size_t count)
{
    (void)archive;
    struct kv_packing *packing = context;
    if (!packing->failure.status && !packing->is_closing)
        kv_failure_keep(&packing->failure, kv_outflow_write(packing->outflow, bytes, count));
    return (la_ssize_t)count;
}

static kv_status outcome_of(const struct kv_packing *packing, bool succeeded)
{
    KV_TRY(kv_failure_raise(&packing->failure));
    if (succeeded)
        return KV_OK;
    const char *cause = packing->api->archive_error_string(packing->archive);
    return kv_fail(KV_SYSTEM, "libarchive has failed: %s", cause ? cause : "it gives no reason");
}

static kv_status add_codec(const struct kv_packing *packing)
{
    const struct kv_archive_api *api = packing->api;
    /* A libarchive that lacks the codec warns that it would run a program instead. */
    if (api->archive_write_add_filter(packing->archive, packing->codec->filter) != ARCHIVE_OK)
        return kv_fail(KV_UNSUPPORTED, "this libarchive was built without %s; write to - and compress that",
                       packing->codec->name);

    /* Each codec ignores the options that it lacks. */
    char threads[16];
    snprintf(threads, sizeof threads, "%u", (unsigned)kv_min(kv_default_threads(1), MOST_THREADS));
    api->archive_write_set_filter_option(packing->archive, NULL, "compression-level", "1");
    api->archive_write_set_filter_option(packing->archive, "gzip", "timestamp", NULL);
    api->archive_write_set_filter_option(packing->archive, "zstd", "threads", threads);
    return KV_OK;
}

static kv_status start(struct kv_packing *packing)
{
    const struct kv_archive_api *api = packing->api;
    packing->archive = api->archive_write_new();
    packing->entry = api->archive_entry_new();
    if (!packing->archive || !packing->entry)
        return kv_fail_memory();
    api->archive_entry_set_mode(packing->entry, AE_IFREG | 0644);
    api->archive_entry_set_mtime(packing->entry, MEMBER_TIME, 0);
    if (packing->codec)
        KV_TRY(add_codec(packing));

    /* Without blocks, a member's bytes pass through uncopied, and the end is not padded. */
    return outcome_of(packing,
                      api->archive_write_set_format_ustar(packing->archive) == ARCHIVE_OK &&
                          api->archive_write_set_bytes_per_block(packing->archive, 0) == ARCHIVE_OK &&
                          api->archive_write_open(packing->archive, packing, NULL, emit, NULL) == ARCHIVE_OK);
}

kv_status kv_pack_open(const char *path, struct kv_deadline deadline, struct kv_packing **packing)
{
    struct kv_packing *made = *packing = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    KV_TRY(choose_codec(path, &made->codec));
    KV_TRY(kv_archive_load(&made->api));
    KV_TRY(kv_outflow_open(path, deadline, &made->outflow));
    return start(made);
}

void kv_pack_close(struct kv_packing *packing)
{
    if (!packing)
        return;
    packing->is_closing = true;
    if (packing->archive)
        packing->api->archive_write_free(packing->archive);
    if (packing->entry)
        packing->api->archive_entry_free(packing->entry);
    kv_outflow_close(packing->outflow);
    free(packing);
}

kv_status kv_pack_add(struct kv_packing *packing, const char *name, const void *bytes, size_t count)
{
    const struct kv_archive_api *api = packing->api;
    api->archive_entry_set_pathname(packing->entry, name);
    api->archive_entry_set_size(packing->entry, (la_int64_t)count);
    return outcome_of(packing,
                      api->archive_write_header(packing->archive, packing->entry) == ARCHIVE_OK &&
                          api->archive_write_data(packing->archive, bytes, count) == (la_ssize_t)count &&
                          api->archive_write_finish_entry(packing->archive) == ARCHIVE_OK);
}

kv_status kv_pack_finish(struct kv_packing *packing, bool awaits_reader)
{
    if (awaits_reader)
        KV_TRY(kv_outflow_await_reader(packing->outflow));
    KV_TRY(outcome_of(packing, packing->api->archive_write_close(packing->archive) == ARCHIVE_OK));
    if (awaits_reader)
        KV_TRY(kv_outflow_await_reader(packing->outflow));
    return kv_outflow_finish(packing->outflow);
}

uint64_t kv_pack_bytes(const struct kv_packing *packing)
{
    return kv_outflow_bytes(packing->outflow);
}

const char *kv_pack_compression(const struct kv_packing *packing)
{
    return packing->codec ? packing->codec->name : "";
}
