#include "store/unpack.h"

#include "base/error.h"
#include "base/files.h"
#include "base/numbers.h"
#include "store/archive_api.h"

#include <locale.h>
#include <stdlib.h>
#include <sys/mman.h>

#define TAR_MAGIC_OFFSET 257

struct kv_unpacking {
    const struct kv_archive_api *api;
    struct archive *archive;
    struct kv_inflow *inflow;
    struct kv_failure failure; /* of a read that libarchive asked for */
    char buffer[128 * KV_KIB];
};

static bool is_zip(const struct kv_inflow *inflow)
{
    const char *start = kv_inflow_start(inflow).bytes;
    return memcmp(start, "PK\3\4", 4) == 0 || memcmp(start, "PK\5\6", 4) == 0;
}

bool kv_is_archive(const struct kv_inflow *inflow)
{
    return kv_inflow_is_compressed(inflow) || is_zip(inflow) ||
           memcmp(kv_inflow_start(inflow).bytes + TAR_MAGIC_OFFSET, "ustar", strlen("ustar")) == 0;
}

static la_ssize_t feed(struct archive *archive, void *context, const void **bytes)
{
    (void)archive;
    struct kv_unpacking *unpacking = context;
    struct kv_block block = {0};
    kv_failure_keep(&unpacking->failure, kv_inflow_next(unpacking->inflow, &block));
    *bytes = block.bytes;
    return unpacking->failure.status ? ARCHIVE_FATAL : (la_ssize_t)block.count;
}

static la_int64_t seek(struct archive *archive, void *context, la_int64_t offset, int whence)
{
    (void)archive;
    int64_t position = kv_inflow_seek(((struct kv_unpacking *)context)->inflow, offset, whence);
    return position < 0 ? ARCHIVE_FATAL : position;
}

/* What cannot be skipped, libarchive reads, and so finds the file cut short. */
static la_int64_t skip(struct archive *archive, void *context, la_int64_t count)
{
    return seek(archive, context, count, SEEK_CUR) < 0 ? 0 : count;
}

static kv_status failure_of(const struct kv_unpacking *unpacking)
{
    KV_TRY(kv_failure_raise(&unpacking->failure));
    const char *cause = unpacking->api->archive_error_string(unpacking->archive);
    if (cause && strstr(cause, "Unrecognized archive format"))
        return kv_fail(KV_INVALID, "it holds no whole tar or zip archive");
    if (cause && strstr(cause, "assphrase"))
        return kv_fail(KV_UNSUPPORTED, "the archive is encrypted");
    return kv_fail(KV_DAMAGED, "the archive is cut short or damaged%s%.*s", cause ? ": " : "",
                   cause ? (int)strcspn(cause, "\n") : 0, cause ? cause : "");
}

static kv_status copy_member(struct kv_unpacking *unpacking, uint64_t most, int fd, uint64_t *size)
{
    for (*size = 0; *size <= most;) {
        la_ssize_t count = unpacking->api->archive_read_data(unpacking->archive, unpacking->buffer,
                                                             sizeof unpacking->buffer);
        if (count <= 0)
            return count ? failure_of(unpacking) : KV_OK;
        KV_TRY(kv_write_at(fd, unpacking->buffer, (size_t)count, *size));
        *size += (uint64_t)count;
    }
    return KV_OK;
}

kv_status kv_member_take(const struct kv_member *member, uint64_t most, int *fd, uint64_t *size)
{
    *fd = memfd_create("kv-member", MFD_CLOEXEC);
    if (*fd < 0)
        return kv_fail_errno("memfd_create");
    kv_status status = copy_member(member->unpacking, most, *fd, size);
    if (status || *size > most)
        kv_close(fd);
    return status;
}

static kv_status open_archive(struct kv_unpacking *unpacking)
{
    const struct kv_archive_api *api = unpacking->api;
    bool can_seek = kv_inflow_can_seek(unpacking->inflow);
    if (api->archive_read_support_format_tar(unpacking->archive) != ARCHIVE_OK ||
        api->archive_read_support_format_zip(unpacking->archive) != ARCHIVE_OK)
        return kv_fail_memory();
    if (can_seek)
        api->archive_read_set_seek_callback(unpacking->archive, seek);
    if (api->archive_read_open2(unpacking->archive, unpacking, NULL, feed, can_seek ? skip : NULL, NULL) !=
        ARCHIVE_OK)
        return failure_of(unpacking);
    return KV_OK;
}

static kv_status visit_members(struct kv_unpacking *unpacking, kv_member_visitor *visit, void *context)
{
    const struct kv_archive_api *api = unpacking->api;
    KV_TRY(open_archive(unpacking));
    for (;;) {
        struct archive_entry *entry;
        int result = api->archive_read_next_header(unpacking->archive, &entry);
        if (result == ARCHIVE_EOF)
            return kv_failure_raise(&unpacking->failure);
        if (result != ARCHIVE_OK && result != ARCHIVE_WARN)
            return failure_of(unpacking);

        struct kv_member member = {
            .unpacking = unpacking,
            .path = api->archive_entry_pathname(entry),
            .is_link = api->archive_entry_hardlink(entry) || api->archive_entry_filetype(entry) == AE_IFLNK,
        };
        if (member.path && (member.is_link || api->archive_entry_filetype(entry) == AE_IFREG))
            KV_TRY(visit(context, &member));
    }
}

/* The checksum comes after the archive's end, and a pipe's writer must not be cut off. */
static kv_status drain(struct kv_inflow *inflow)
{
    for (struct kv_block block = {.count = !kv_inflow_can_seek(inflow)}; block.count;)
        KV_TRY(kv_inflow_next(inflow, &block));
    return KV_OK;
}

/* In the C locale, libarchive drops the names that are not ASCII. This changes the calling thread's alone. */
static kv_status visit_in_utf8(struct kv_unpacking *unpacking, kv_member_visitor *visit, void *context)
{
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    kv_status status = visit_members(unpacking, visit, context);
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    return status;
}

kv_status kv_unpack(struct kv_inflow *inflow, kv_member_visitor *visit, void *context)
{
    const struct kv_archive_api *api;
    KV_TRY(kv_archive_load(&api));
    struct kv_unpacking *unpacking = calloc(1, sizeof *unpacking);
    if (!unpacking)
        return kv_fail_memory();
    unpacking->api = api;
    unpacking->inflow = inflow;
    unpacking->archive = api->archive_read_new();
    kv_status status = unpacking->archive ? visit_in_utf8(unpacking, visit, context) : kv_fail_memory();
    if (unpacking->archive)
        api->archive_read_free(unpacking->archive);
    free(unpacking);
    return status ? status : drain(inflow);
}
