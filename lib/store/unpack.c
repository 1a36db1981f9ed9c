#include "store/unpack.h"

#include "base/error.h"
#include "base/files.h"
#include "base/numbers.h"
#include "cpu/kernels.h"
#include "store/archive_api.h"

#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <sys/mman.h>

#define TAR_MAGIC_OFFSET 257
#define TAR_BLOCK 512
#define TAR_END_MARKER 1024
#define STEP_BYTES (256 * KV_KIB)

struct kv_unpacking {
    const struct kv_archive_api *api;
    struct archive *archive;
    struct kv_inflow *inflow;
    struct kv_failure failure; /* of a read that libarchive asked for */

    struct kv_block fed; /* the latest */
    uint64_t fed_bytes;
    struct kv_range padding; /* which libarchive would skip unseen */
    char *place;             /* where the next bytes are wanted, or NULL */
    size_t room;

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

static kv_status check_padding(const struct kv_unpacking *unpacking)
{
    struct kv_range fed = {unpacking->fed_bytes - unpacking->fed.count, unpacking->fed_bytes};
    struct kv_range seen = kv_range_intersect(fed, unpacking->padding);
    for (uint64_t at = seen.first; at < seen.end; at++)
        if (unpacking->fed.bytes[at - fed.first])
            return kv_fail(KV_DAMAGED,
                           "the archive is damaged, or more follows it: byte %" PRIu64 " should be zero", at);
    return KV_OK;
}

static kv_status fetch(struct kv_unpacking *unpacking)
{
    struct kv_block *fed = &unpacking->fed;
    KV_TRY(unpacking->place ? kv_inflow_next_at(unpacking->inflow, unpacking->place, unpacking->room, fed)
                            : kv_inflow_next(unpacking->inflow, fed));
    unpacking->fed_bytes += fed->count;
    return check_padding(unpacking);
}

static la_ssize_t feed(struct archive *archive, void *context, const void **bytes)
{
    (void)archive;
    struct kv_unpacking *unpacking = context;
    kv_failure_keep(&unpacking->failure, fetch(unpacking));
    *bytes = unpacking->fed.bytes;
    return unpacking->failure.status ? ARCHIVE_FATAL : (la_ssize_t)unpacking->fed.count;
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

kv_status kv_untar_next(struct kv_unpacking *unpacking, struct kv_member *member)
{
    const struct kv_archive_api *api = unpacking->api;
    for (*member = (struct kv_member){.unpacking = unpacking}; !member->path;) {
        struct archive_entry *entry;
        int result = api->archive_read_next_header(unpacking->archive, &entry);
        if (result == ARCHIVE_EOF)
            return kv_failure_raise(&unpacking->failure);
        if (result != ARCHIVE_OK && result != ARCHIVE_WARN)
            return failure_of(unpacking);

        member->is_link =
            api->archive_entry_hardlink(entry) || api->archive_entry_filetype(entry) == AE_IFLNK;
        member->size = (uint64_t)api->archive_entry_size(entry);
        if (member->is_link || api->archive_entry_filetype(entry) == AE_IFREG)
            member->path = api->archive_entry_pathname(entry);
    }
    return KV_OK;
}

static kv_status visit_members(struct kv_unpacking *unpacking, kv_member_visitor *visit, void *context)
{
    KV_TRY(open_archive(unpacking));
    for (;;) {
        struct kv_member member;
        KV_TRY(kv_untar_next(unpacking, &member));
        if (!member.path)
            return KV_OK;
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

static kv_status create(struct kv_inflow *inflow, struct kv_unpacking **unpacking)
{
    struct kv_unpacking *made = *unpacking = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    KV_TRY(kv_archive_load(&made->api));
    made->inflow = inflow;
    made->archive = made->api->archive_read_new();
    return made->archive ? KV_OK : kv_fail_memory();
}

void kv_untar_close(struct kv_unpacking *unpacking)
{
    if (unpacking && unpacking->archive)
        unpacking->api->archive_read_free(unpacking->archive);
    free(unpacking);
}

kv_status kv_unpack(struct kv_inflow *inflow, kv_member_visitor *visit, void *context)
{
    struct kv_unpacking *unpacking;
    kv_status status = create(inflow, &unpacking);
    if (!status)
        status = visit_in_utf8(unpacking, visit, context);
    kv_untar_close(unpacking);
    return status ? status : drain(inflow);
}

kv_status kv_untar_open(struct kv_inflow *inflow, struct kv_unpacking **unpacking)
{
    KV_TRY(create(inflow, unpacking));
    const struct kv_archive_api *api = (*unpacking)->api;
    struct archive *archive = (*unpacking)->archive;
    if (api->archive_read_support_format_tar(archive) != ARCHIVE_OK)
        return kv_fail_memory();
    return api->archive_read_open2(archive, *unpacking, NULL, feed, NULL, NULL) == ARCHIVE_OK
               ? KV_OK
               : failure_of(*unpacking);
}

/* libarchive hands back the very bytes that it was fed, so those that were read in place need no copy. */
static kv_status read_step(struct kv_member *member, char *bytes, uint64_t most, bool streams,
                           struct kv_block *step)
{
    struct kv_unpacking *unpacking = member->unpacking;
    char *place = bytes + member->done;
    const void *from;
    size_t count;
    la_int64_t offset;
    unpacking->place = streams ? NULL : place;
    unpacking->room = kv_min(member->size - member->done, most);
    int result = unpacking->api->archive_read_data_block(unpacking->archive, &from, &count, &offset);
    unpacking->place = NULL;
    if (result != ARCHIVE_OK && result != ARCHIVE_EOF)
        return failure_of(unpacking);
    if (result == ARCHIVE_EOF || (uint64_t)offset != member->done || count > member->size - member->done)
        return kv_fail(KV_UNSUPPORTED, "it is stored as a sparse file; pack it without tar's --sparse");
    if (from != place) {
        kv_cpu_kernels()->copy(&(struct kv_run){from, place, count}, 1, streams);
        kv_cpu_kernels()->fence();
    }
    *step = (struct kv_block){from, count};
    member->done += count;
    return KV_OK;
}

kv_status kv_untar_read_step(struct kv_member *member, char *bytes, struct kv_block *step)
{
    return read_step(member, bytes, STEP_BYTES, member->is_streaming, step);
}

kv_status kv_untar_read(struct kv_member *member, char *bytes, uint64_t least)
{
    struct kv_unpacking *unpacking = member->unpacking;
    if (member->done == 0) {
        uint64_t end = (uint64_t)unpacking->api->archive_filter_bytes(unpacking->archive, 0) + member->size;
        unpacking->padding = (struct kv_range){end, kv_round_up(end, TAR_BLOCK)};
        KV_TRY(check_padding(unpacking));
    }
    while (member->done < kv_min(least, member->size))
        KV_TRY(read_step(member, bytes, least - member->done, false, &(struct kv_block){0}));
    return KV_OK;
}

kv_status kv_untar_expect_end(struct kv_unpacking *unpacking)
{
    uint64_t least = unpacking->padding.end + TAR_END_MARKER;
    unpacking->padding.end = UINT64_MAX;
    KV_TRY(check_padding(unpacking));
    do
        KV_TRY(fetch(unpacking));
    while (unpacking->fed.count);
    return unpacking->fed_bytes < least ? kv_fail(KV_DAMAGED, "the archive is cut short in its end marker")
                                        : KV_OK;
}
