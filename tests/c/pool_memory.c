#include "pool_memory.h"

#include "pool/pool.h"

#ifdef HAVE_CUDA
#include "device/cuda/api.h"
#endif

const char *test_device(void)
{
    const char *device = getenv("KV_TEST_DEVICE");
    return device ? device : "cpu";
}

bool tests_run_on_gpu(void)
{
    return strcmp(test_device(), "cpu") != 0;
}

unsigned cases_for_device(unsigned on_host)
{
    unsigned cases = tests_run_on_gpu() ? on_host / 5 : on_host;
    return getenv("KV_TEST_BRIEF") ? (cases + 3) / 4 : cases;
}

kv_memory_info memory_of(const kv_pool *pool)
{
    kv_memory_info memory = {.size = sizeof memory};
    assert_ok(kv_pool_get_memory(pool, &memory));
    return memory;
}

static void copy(const kv_pool *pool, void *to, const void *from, size_t bytes, bool to_pool)
{
    int gpu = (int)memory_of(pool).gpu;
    if (gpu < 0) {
        memcpy(to, from, bytes);
        return;
    }
#ifdef HAVE_CUDA
    CUdevice device;
    CUcontext context;
    assert_int_equal(kv_cuda.cuDeviceGet(&device, gpu), CUDA_SUCCESS);
    assert_int_equal(kv_cuda.cuDevicePrimaryCtxRetain(&context, device), CUDA_SUCCESS);
    assert_int_equal(kv_cuda.cuCtxPushCurrent(context), CUDA_SUCCESS);
    assert_int_equal(to_pool ? kv_cuda.cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, NULL)
                             : kv_cuda.cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, NULL),
                     CUDA_SUCCESS);
    assert_int_equal(kv_cuda.cuStreamSynchronize(NULL), CUDA_SUCCESS);
    assert_int_equal(kv_cuda.cuCtxPopCurrent(&context), CUDA_SUCCESS);
    /* A real context would take a good part of a second to create again for the next case. */
    if (getenv("FAKE_GPU"))
        assert_int_equal(kv_cuda.cuDevicePrimaryCtxRelease(device), CUDA_SUCCESS);
#else
    (void)to_pool;
    fail_msg("a build without CUDA has put a pool on GPU %d", gpu);
#endif
}

void read_memory(const kv_pool *pool, void *to, const void *from, size_t bytes)
{
    copy(pool, to, from, bytes, false);
}

void write_memory(const kv_pool *pool, void *to, const void *from, size_t bytes)
{
    copy(pool, to, from, bytes, true);
}

char *borrow_memory(kv_pool *pool, size_t bytes)
{
    uintptr_t buffer = 0;
    if (!pool->device.gpu)
        return zeroed(bytes);
    assert_ok(pool->device.ops->allocate_buffer(&pool->device, bytes, &buffer));
    return (char *)buffer;
}

void return_memory(kv_pool *pool, char *memory)
{
    if (pool->device.gpu)
        pool->device.ops->release_buffer(&pool->device, (uintptr_t)memory);
    else
        free(memory);
}

char *copy_of_memory(const kv_pool *pool)
{
    kv_memory_info memory = memory_of(pool);
    char *bytes = zeroed(memory.bytes);
    read_memory(pool, bytes, memory.base, memory.bytes);
    return bytes;
}

char *open_memory(const kv_pool *pool)
{
    return pool->device.gpu ? copy_of_memory(pool) : memory_of(pool).base;
}

void close_memory(const kv_pool *pool, char *bytes, bool changed)
{
    kv_memory_info memory = memory_of(pool);
    if (!pool->device.gpu && bytes == memory.base)
        return;
    if (changed)
        write_memory(pool, memory.base, bytes, memory.bytes);
    free(bytes);
}

void fill_memory(const kv_pool *pool, int byte)
{
    kv_memory_info memory = memory_of(pool);
    char *bytes = pool->device.gpu ? zeroed(memory.bytes) : memory.base;
    close_memory(pool, memset(bytes, byte, memory.bytes), true);
}
