/* libarchive and zlib, loaded at first use: linking them, and all that they need, would slow every start. */
#ifndef KV_STORE_ARCHIVE_API_H
#define KV_STORE_ARCHIVE_API_H

#include "base/library.h"

#include <archive.h>
#include <archive_entry.h>
#include <kv/status.h>

#define ZLIB_CONST
#include <zlib.h>

/* clang-format off */
#define KV_ARCHIVE_FUNCTIONS(X) \
    X(archive_entry_filetype) X(archive_entry_hardlink) X(archive_entry_pathname) X(archive_error_string) \
    X(archive_read_data) X(archive_read_data_block) X(archive_read_free) X(archive_read_new) \
    X(archive_read_next_header) X(archive_read_open2) X(archive_read_set_seek_callback) \
    X(archive_read_support_filter_bzip2) X(archive_read_support_filter_xz) X(archive_read_support_filter_zstd) \
    X(archive_read_support_format_raw) X(archive_read_support_format_tar) X(archive_read_support_format_zip) \
    X(archive_entry_free) X(archive_entry_new) X(archive_entry_set_mode) X(archive_entry_set_mtime) \
    X(archive_entry_set_pathname) X(archive_entry_set_size) X(archive_entry_size) X(archive_filter_bytes) \
    X(archive_read_support_filter_lz4) X(archive_write_add_filter) X(archive_write_close) X(archive_write_data) \
    X(archive_write_finish_entry) X(archive_write_free) X(archive_write_header) X(archive_write_new) \
    X(archive_write_open) X(archive_write_set_bytes_per_block) X(archive_write_set_filter_option) \
    X(archive_write_set_format_ustar)

#define KV_ZLIB_FUNCTIONS(X) X(inflate) X(inflateEnd) X(inflateInit2_) X(inflateReset)
/* clang-format on */

struct kv_archive_api {
    KV_ARCHIVE_FUNCTIONS(KV_LIBRARY_MEMBER)
    KV_ZLIB_FUNCTIONS(KV_LIBRARY_MEMBER)
};

/* Thread-safe. */
kv_status kv_archive_load(const struct kv_archive_api **api);

#endif
