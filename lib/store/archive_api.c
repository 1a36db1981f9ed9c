#include "store/archive_api.h"

#include "base/error.h"

#include <pthread.h>

static struct kv_archive_api loaded;
static struct kv_library libarchive = {.name = "libarchive.so.13"};
static struct kv_library zlib = {.name = "libz.so.1"};

static void load(void)
{
    kv_library_open(&libarchive);
#define FIND(name) KV_LIBRARY_FIND(&libarchive, loaded, name)
    KV_ARCHIVE_FUNCTIONS(FIND)
#undef FIND

    kv_library_open(&zlib);
#define FIND(name) KV_LIBRARY_FIND(&zlib, loaded, name)
    KV_ZLIB_FUNCTIONS(FIND)
#undef FIND
}

kv_status kv_archive_load(const struct kv_archive_api **api)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (*libarchive.problem || *zlib.problem)
        return kv_fail(KV_UNSUPPORTED, "archives need libarchive and zlib: %s",
                       *libarchive.problem ? libarchive.problem : zlib.problem);
    *api = &loaded;
    return KV_OK;
}
