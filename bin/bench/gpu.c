#include "bench/gpu.h"

#include "common/process.h"
#include "device/cuda/api.h"

#include <stdlib.h>

#define PATTERN 0x5A

/* One contiguous copy, on a stream of its own so that all of the GPU's copy engines can work. */
struct plain_copy {
    enum plain_kind kind;
    size_t bytes;
    CUdeviceptr own;
    CUdeviceptr borrowed;
    char *pinned;
    CUstream stream;
};

static CUdevice device;
static struct plain_copy *copies;
static size_t copy_count;

static void check(CUresult result, const char *call)
{
    const char *name = "an unknown error";
    if (result == CUDA_SUCCESS)
        return;
    kv_cuda.cuGetErrorName(result, &name);
    complain("%s gave %s", call, name);
    exit(EXIT_CANNOT);
}

#define CUDA(call, ...) check(kv_cuda.call(__VA_ARGS__), #call)

void gpu_enter(int64_t ordinal)
{
    CUcontext context;
    kv_cuda_load();
    CUDA(cuDeviceGet, &device, (int)ordinal);
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxPushCurrent, context);
}

void gpu_leave(void)
{
    CUcontext context;
    CUDA(cuCtxPopCurrent, &context);
    CUDA(cuDevicePrimaryCtxRelease, device);
}

void gpu_start(struct content *content)
{
    gpu_enter(content->memory.gpu);
    CUDA(cuMemHostAlloc, (void **)&content->mirror, content->memory.bytes, 0);
}

void gpu_stop(struct content *content)
{
    CUDA(cuMemFreeHost, content->mirror);
    gpu_leave();
}

void *gpu_allocate(size_t bytes)
{
    CUdeviceptr memory;
    CUDA(cuMemAlloc, &memory, bytes);
    return (void *)memory;
}

void gpu_free(void *memory)
{
    CUDA(cuMemFree, (CUdeviceptr)memory);
}

void *gpu_allocate_pinned(size_t bytes)
{
    void *memory;
    CUDA(cuMemHostAlloc, &memory, bytes, 0);
    return memory;
}

void gpu_free_pinned(void *memory)
{
    CUDA(cuMemFreeHost, memory);
}

void gpu_finish(void)
{
    CUDA(cuStreamSynchronize, NULL);
}

void gpu_upload(void *to, const void *from, size_t bytes)
{
    CUDA(cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, NULL);
    gpu_finish();
}

void gpu_download(void *to, const void *from, size_t bytes)
{
    CUDA(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, NULL);
    gpu_finish();
}

double gpu_time_copy(void *to, const void *from, size_t bytes, unsigned times)
{
    double began = now_seconds();
    for (unsigned i = 0; i < times; i++)
        CUDA(cuMemcpyDtoDAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, NULL);
    gpu_finish();
    return (now_seconds() - began) / times;
}

void *gpu_stream_create(void)
{
    CUstream stream;
    CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
    return stream;
}

void gpu_stream_finish(void *stream)
{
    CUDA(cuStreamSynchronize, stream);
}

void gpu_stream_destroy(void *stream)
{
    CUDA(cuStreamDestroy, stream);
}

/* An engine makes these calls, and libkv does not. */
/* clang-format off */
#define GRAPH_FUNCTIONS(X) \
    X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) \
    X(cuStreamBeginCapture) X(cuStreamEndCapture)
/* clang-format on */

static struct {
    GRAPH_FUNCTIONS(KV_LIBRARY_MEMBER)
} graphs;

#define GRAPHS(call, ...) check(graphs.call(__VA_ARGS__), #call)

void gpu_graph_begin(void *stream)
{
    struct kv_library library = {.name = "libcuda.so.1"};
    kv_library_open(&library);
#define FIND(name) KV_LIBRARY_FIND(&library, graphs, name)
    GRAPH_FUNCTIONS(FIND)
#undef FIND
    if (*library.problem) {
        complain("%s", library.problem);
        exit(EXIT_CANNOT);
    }
    GRAPHS(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

void *gpu_graph_end(void *stream)
{
    CUgraph captured;
    CUgraphExec graph;
    GRAPHS(cuStreamEndCapture, stream, &captured);
    GRAPHS(cuGraphInstantiateWithFlags, &graph, captured, 0);
    GRAPHS(cuGraphDestroy, captured);
    return graph;
}

void gpu_graph_launch(void *graph, void *stream)
{
    GRAPHS(cuGraphLaunch, graph, stream);
}

void gpu_graph_free(void *graph)
{
    GRAPHS(cuGraphExecDestroy, graph);
}

static void add_copy(const struct order *order, struct answer *answer)
{
    copies = realloc(copies, (copy_count + 1) * sizeof *copies);
    if (!copies)
        fail_system("cannot list the baseline's copies");
    struct plain_copy *copy = &copies[copy_count++];
    *copy = (struct plain_copy){order->plain, .bytes = order->bytes};
    CUDA(cuStreamCreateWithPriority, &copy->stream, CU_STREAM_NON_BLOCKING, 0);
    CUDA(cuMemAlloc, &copy->own, copy->bytes);

    CUipcMemHandle handle;
    _Static_assert(sizeof handle == sizeof answer->text, "an answer holds a handle");
    if (copy->kind == PLAIN_LENT) {
        CUDA(cuIpcGetMemHandle, &handle, copy->own);
        memcpy(answer->text, &handle, sizeof handle);
    } else if (copy->kind == PLAIN_FROM_PEER) {
        memcpy(&handle, order->lent.text, sizeof handle);
        CUDA(cuIpcOpenMemHandle, &copy->borrowed, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    } else {
        CUDA(cuMemHostAlloc, (void **)&copy->pinned, copy->bytes, 0);
    }
}

/* A source gets the pattern, and a target loses it. */
static void reset_copy(struct plain_copy *copy)
{
    bool sends = copy->kind == PLAIN_LENT || copy->kind == PLAIN_TO_HOST;
    CUDA(cuMemsetD8Async, copy->own, sends ? PATTERN : 0, copy->bytes, copy->stream);
    if (copy->pinned)
        memset(copy->pinned, sends ? 0 : PATTERN, copy->bytes);
}

static void start_copy(struct plain_copy *copy)
{
    if (copy->kind == PLAIN_FROM_PEER)
        CUDA(cuMemcpyDtoDAsync, copy->own, copy->borrowed, copy->bytes, copy->stream);
    else if (copy->kind == PLAIN_FROM_HOST)
        CUDA(cuMemcpyHtoDAsync, copy->own, copy->pinned, copy->bytes, copy->stream);
    else if (copy->kind == PLAIN_TO_HOST)
        CUDA(cuMemcpyDtoHAsync, copy->pinned, copy->own, copy->bytes, copy->stream);
}

static bool is_pattern(const char *bytes, size_t count)
{
    return bytes[0] == PATTERN && memcmp(bytes, bytes + 1, count - 1) == 0;
}

static void check_copy(struct plain_copy *copy)
{
    if (copy->kind == PLAIN_LENT)
        return;
    char *own = allocate(copy->bytes, 1);
    CUDA(cuMemcpyDtoHAsync, own, copy->own, copy->bytes, copy->stream);
    CUDA(cuStreamSynchronize, copy->stream);
    if (!is_pattern(own, copy->bytes) || (copy->pinned && !is_pattern(copy->pinned, copy->bytes))) {
        complain("the driver's own copy delivered wrong bytes");
        exit(EXIT_CANNOT);
    }
    free(own);
}

/* Returns the nanoseconds until all streams are idle again. */
static uint64_t for_all_copies(void (*step)(struct plain_copy *))
{
    double began = now_seconds();
    for (size_t i = 0; i < copy_count; i++)
        step(&copies[i]);
    for (size_t i = 0; i < copy_count; i++)
        CUDA(cuStreamSynchronize, copies[i].stream);
    return (uint64_t)((now_seconds() - began) * 1e9);
}

static void drop_copies(void)
{
    for (; copy_count > 0; copy_count--) {
        const struct plain_copy *copy = &copies[copy_count - 1];
        if (copy->borrowed)
            CUDA(cuIpcCloseMemHandle, copy->borrowed);
        if (copy->pinned)
            CUDA(cuMemFreeHost, copy->pinned);
        CUDA(cuMemFree, copy->own);
        CUDA(cuStreamDestroy, copy->stream);
    }
}

struct answer gpu_obey(const struct order *order, const struct content *content)
{
    struct answer answer = {0};
    if (order->kind == ORDER_NAME_GPU)
        CUDA(cuDeviceGetName, answer.text, sizeof answer.text, device);
    else if (order->kind == ORDER_UPLOAD)
        gpu_upload(content->memory.base, content->mirror, content->memory.bytes);
    else if (order->kind == ORDER_DOWNLOAD)
        gpu_download(content->mirror, content->memory.base, content->memory.bytes);
    else if (order->kind == ORDER_ADD_PLAIN)
        add_copy(order, &answer);
    else if (order->kind == ORDER_RESET_PLAIN)
        for_all_copies(reset_copy);
    else if (order->kind == ORDER_RUN_PLAIN)
        answer.number = for_all_copies(start_copy);
    else if (order->kind == ORDER_CHECK_PLAIN)
        for_all_copies(check_copy);
    else
        drop_copies();
    return answer;
}
