#include "store/inflow.h"

#include "base/error.h"
#include "base/files.h"
#include "base/numbers.h"
#include "base/text.h"
#include "store/archive_api.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define BLOCK_BYTES (128 * KV_KIB)
#define MOST_GROWTH 100
#define GZIP_WINDOW_BITS (MAX_WBITS + 16)

enum codec { PLAIN, GZIP, ZSTD, XZ, BZIP2, LZ4 };

struct kv_inflow {
    int fd;
    bool is_file;
    uint64_t size; /* of a file */
    uint64_t position;
    struct kv_deadline deadline;
    struct kv_failure failure; /* of a read that libarchive asked for */

    char start[KV_SNIFFED_BYTES];
    size_t start_bytes;

    enum codec codec;
    uint64_t allowance;
    uint64_t produced;
    const struct kv_archive_api *api;
    struct archive *filter;

    /* libarchive never checks gzip's CRC, and zlib does. */
    z_stream gzip;
    bool has_gzip;
    bool is_within_member;

    char raw[BLOCK_BYTES];
    char inflated[BLOCK_BYTES];
};

static kv_status read_some(struct kv_inflow *inflow, char *to, size_t most, size_t *count)
{
    for (;;) {
        if (!inflow->is_file)
            KV_TRY_IN(kv_wait(inflow->fd, POLLIN, inflow->deadline), "waiting for input");
        ssize_t step = inflow->is_file ? pread(inflow->fd, to, most, (off_t)inflow->position)
                                       : read(inflow->fd, to, most);
        if (step >= 0) {
            *count = (size_t)step;
            inflow->position += *count;
            return KV_OK;
        }
        if (errno != EINTR && errno != EAGAIN)
            return kv_fail_errno("cannot read");
    }
}

static kv_status next_raw(struct kv_inflow *inflow, struct kv_block *block)
{
    if (inflow->position < inflow->start_bytes) {
        *block = (struct kv_block){inflow->start + inflow->position, inflow->start_bytes - inflow->position};
        inflow->position = inflow->start_bytes;
        return KV_OK;
    }
    block->bytes = inflow->raw;
    return read_some(inflow, inflow->raw, sizeof inflow->raw, &block->count);
}

static enum codec codec_of(const char *start)
{
    if (memcmp(start, "\x1f\x8b\x08", 3) == 0)
        return GZIP;
    /* pzstd begins with a frame that is to be skipped. */
    if (memcmp(start, "\x28\xb5\x2f\xfd", 4) == 0 || memcmp(start, "\x50\x2a\x4d\x18", 4) == 0)
        return ZSTD;
    if (memcmp(start, "\3757zXZ", 6) == 0)
        return XZ;
    if (memcmp(start, "\x04\x22\x4d\x18", 4) == 0)
        return LZ4;
    return memcmp(start, "BZh", 3) == 0 && memcmp(start + 4, "1AY&SY", 6) == 0 ? BZIP2 : PLAIN;
}

static kv_status sniff(struct kv_inflow *inflow)
{
    for (size_t count = 1; count && inflow->position < sizeof inflow->start;)
        KV_TRY(read_some(inflow, inflow->start + inflow->position, sizeof inflow->start - inflow->position,
                         &count));
    inflow->start_bytes = inflow->position;
    inflow->position = 0;
    inflow->codec = codec_of(inflow->start);
    return KV_OK;
}

kv_status kv_inflow_open(int fd, uint64_t allowance, struct kv_deadline deadline, struct kv_inflow **inflow)
{
    struct stat about;
    if (fstat(fd, &about) != 0)
        return kv_fail_errno("cannot read");
    struct kv_inflow *made = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    made->fd = fd;
    /* Standard input may be a file whose first bytes someone else has taken. */
    made->is_file = S_ISREG(about.st_mode) && lseek(fd, 0, SEEK_CUR) == 0;
    made->size = (uint64_t)about.st_size;
    made->deadline = deadline;
    made->allowance = allowance;
    if (S_ISFIFO(about.st_mode))
        kv_widen_pipe(fd);
    kv_status status = sniff(made);
    if (status)
        free(made);
    else
        *inflow = made;
    return status;
}

void kv_inflow_close(struct kv_inflow *inflow)
{
    if (inflow && inflow->filter)
        inflow->api->archive_read_free(inflow->filter);
    if (inflow && inflow->has_gzip)
        inflow->api->inflateEnd(&inflow->gzip);
    free(inflow);
}

struct kv_block kv_inflow_start(const struct kv_inflow *inflow)
{
    return (struct kv_block){inflow->start, inflow->start_bytes};
}

bool kv_inflow_is_compressed(const struct kv_inflow *inflow)
{
    return inflow->codec != PLAIN;
}

const char *kv_inflow_compression(const struct kv_inflow *inflow)
{
    static const char *const names[] = {"", "gzip", "zstd", "xz", "bzip2", "lz4"};
    return names[inflow->codec];
}

void kv_inflow_allow(struct kv_inflow *inflow, uint64_t bytes)
{
    inflow->allowance = kv_add(inflow->allowance, bytes);
}

uint64_t kv_inflow_position(const struct kv_inflow *inflow)
{
    return inflow->position;
}

static kv_status start_gzip(struct kv_inflow *inflow)
{
    KV_TRY(kv_archive_load(&inflow->api));
    inflow->has_gzip = inflow->api->inflateInit2_(&inflow->gzip, GZIP_WINDOW_BITS, ZLIB_VERSION,
                                                  sizeof inflow->gzip) == Z_OK;
    return inflow->has_gzip ? KV_OK : kv_fail_memory();
}

/* A file may have several members, and tar may pad the last with zeros. */
static kv_status inflate_some(struct kv_inflow *inflow)
{
    z_stream *gzip = &inflow->gzip;
    for (; !inflow->is_within_member && gzip->avail_in && !*gzip->next_in; gzip->avail_in--)
        gzip->next_in++;
    if (!gzip->avail_in)
        return KV_OK;

    int result = inflow->api->inflate(gzip, Z_NO_FLUSH);
    inflow->is_within_member = result != Z_STREAM_END;
    if (result == Z_STREAM_END)
        result = inflow->api->inflateReset(gzip);
    if (result == Z_MEM_ERROR)
        return kv_fail_memory();
    return result == Z_OK ? KV_OK
                          : kv_fail(KV_DAMAGED, "the gzip data is damaged: %s", gzip->msg ? gzip->msg : "");
}

static kv_status next_of_gzip(struct kv_inflow *inflow, struct kv_block *block)
{
    if (!inflow->has_gzip)
        KV_TRY(start_gzip(inflow));
    z_stream *gzip = &inflow->gzip;
    gzip->next_out = (Bytef *)inflow->inflated;
    gzip->avail_out = sizeof inflow->inflated;
    while (gzip->avail_out == sizeof inflow->inflated) {
        if (!gzip->avail_in) {
            struct kv_block raw = {0};
            KV_TRY(next_raw(inflow, &raw));
            if (!raw.count && inflow->is_within_member)
                return kv_fail(KV_DAMAGED, "the gzip data is cut short");
            if (!raw.count)
                break;
            gzip->next_in = (const Bytef *)raw.bytes;
            gzip->avail_in = (uInt)raw.count;
        }
        KV_TRY(inflate_some(inflow));
    }
    *block = (struct kv_block){inflow->inflated, sizeof inflow->inflated - gzip->avail_out};
    return KV_OK;
}

static la_ssize_t feed_filter(struct archive *filter, void *context, const void **bytes)
{
    (void)filter;
    struct kv_inflow *inflow = context;
    struct kv_block block = {0};
    kv_failure_keep(&inflow->failure, next_raw(inflow, &block));
    *bytes = block.bytes;
    return inflow->failure.status ? ARCHIVE_FATAL : (la_ssize_t)block.count;
}

static kv_status filter_failure(const struct kv_inflow *inflow)
{
    KV_TRY(kv_failure_raise(&inflow->failure));
    const char *cause = inflow->api->archive_error_string(inflow->filter);
    return kv_fail(KV_DAMAGED, "the compressed data is cut short or damaged%s%s", cause ? ": " : "",
                   cause ? cause : "");
}

static kv_status start_filter(struct kv_inflow *inflow)
{
    KV_TRY(kv_archive_load(&inflow->api));
    const struct kv_archive_api *api = inflow->api;
    if (!(inflow->filter = api->archive_read_new()))
        return kv_fail_memory();

    /* A libarchive that lacks the codec warns that it would run a program instead. */
    int support = inflow->codec == ZSTD  ? api->archive_read_support_filter_zstd(inflow->filter)
                  : inflow->codec == XZ  ? api->archive_read_support_filter_xz(inflow->filter)
                  : inflow->codec == LZ4 ? api->archive_read_support_filter_lz4(inflow->filter)
                                         : api->archive_read_support_filter_bzip2(inflow->filter);
    if (support != ARCHIVE_OK)
        return kv_fail(KV_UNSUPPORTED, "this libarchive was built without the codec; decompress it first");

    struct archive_entry *entry;
    if (api->archive_read_support_format_raw(inflow->filter) != ARCHIVE_OK ||
        api->archive_read_open2(inflow->filter, inflow, NULL, feed_filter, NULL, NULL) != ARCHIVE_OK ||
        api->archive_read_next_header(inflow->filter, &entry) != ARCHIVE_OK)
        return filter_failure(inflow);
    return KV_OK;
}

static kv_status next_of_filter(struct kv_inflow *inflow, struct kv_block *block)
{
    if (!inflow->filter)
        KV_TRY(start_filter(inflow));
    const void *bytes = NULL;
    la_int64_t offset;
    int result = inflow->api->archive_read_data_block(inflow->filter, &bytes, &block->count, &offset);
    block->bytes = bytes;
    if (result == ARCHIVE_EOF)
        block->count = 0;
    return result == ARCHIVE_OK || result == ARCHIVE_EOF ? KV_OK : filter_failure(inflow);
}

kv_status kv_inflow_next(struct kv_inflow *inflow, struct kv_block *block)
{
    KV_TRY(kv_deadline_check(inflow->deadline));
    if (inflow->codec == PLAIN)
        return next_raw(inflow, block);
    KV_TRY(inflow->codec == GZIP ? next_of_gzip(inflow, block) : next_of_filter(inflow, block));
    inflow->produced += block->count;
    if (inflow->produced > kv_add(inflow->allowance, kv_multiply(inflow->position, MOST_GROWTH)))
        return kv_fail(KV_TOO_LARGE, "%s decompress to over %s, as in a decompression bomb",
                       kv_size_text(inflow->position).text, kv_size_text(inflow->produced).text);
    return KV_OK;
}

kv_status kv_inflow_next_at(struct kv_inflow *inflow, char *place, size_t most, struct kv_block *block)
{
    if (inflow->codec != PLAIN || inflow->position < inflow->start_bytes)
        return kv_inflow_next(inflow, block);
    KV_TRY(kv_deadline_check(inflow->deadline));
    block->bytes = place;
    return read_some(inflow, place, most, &block->count);
}

kv_status kv_inflow_spool(struct kv_inflow *inflow, int fd, uint64_t most, uint64_t *size)
{
    for (struct kv_block block; *size <= most; *size += block.count) {
        KV_TRY(kv_inflow_next(inflow, &block));
        if (!block.count)
            break;
        KV_TRY(kv_write_at(fd, block.bytes, block.count, *size));
    }
    return KV_OK;
}

uint64_t kv_inflow_size(const struct kv_inflow *inflow)
{
    return inflow->is_file ? inflow->size : 0;
}

bool kv_inflow_can_seek(const struct kv_inflow *inflow)
{
    return inflow->is_file && inflow->codec == PLAIN;
}

int64_t kv_inflow_seek(struct kv_inflow *inflow, int64_t offset, int whence)
{
    int64_t base = (int64_t)(whence == SEEK_END ? inflow->size : whence == SEEK_CUR ? inflow->position : 0);
    int64_t position;
    if (__builtin_add_overflow(base, offset, &position) || position < 0 || (uint64_t)position > inflow->size)
        return -1;
    inflow->position = (uint64_t)position;
    return position;
}
