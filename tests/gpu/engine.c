#include "gpu/engine.h"

struct driver driver;

int start_driver(void **state)
{
    struct kv_library library = {.name = "libcuda.so.1"};
    kv_library_open(&library);
#define FIND(name) KV_LIBRARY_FIND(&library, driver, name)
    ENGINE_FUNCTIONS(FIND)
    if (getenv("FAKE_GPU")) {
        STAND_IN_FUNCTIONS(FIND)
    }
#undef FIND
    if (*library.problem || kv_cuda_load() || kv_cuda.cuInit(0) != CUDA_SUCCESS) {
        print_error("these tests need a GPU, or tests/fake-gpu/run: %s\n", library.problem);
        return -1;
    }
    return enter_scratch_folder(state);
}

void require_stand_in(void)
{
    if (!driver.fake_gpu_fail)
        skip_because("only the stand-in GPU counts calls and fails on demand");
}

int count_gpus(void)
{
    int count = 0;
    assert_cuda(kv_cuda.cuDeviceGetCount(&count));
    return count;
}

void require_gpus(int count)
{
    if (count_gpus() < count)
        skip_because("this host has too few GPUs");
}

void require_nccl(void)
{
#ifdef HAVE_NCCL
    if (!dlopen("libnccl.so.2", RTLD_NOW))
        skip_because("this host has no NCCL");
#else
    skip_because("this build has no NCCL");
#endif
}

void engine_start(struct engine *engine, int gpu)
{
    CUcontext context;
    sem_init(&engine->gate, false, 0);
    assert_cuda(kv_cuda.cuDeviceGet(&engine->device, gpu));
    assert_cuda(kv_cuda.cuDevicePrimaryCtxRetain(&context, engine->device));
    assert_cuda(kv_cuda.cuCtxPushCurrent(context));
    assert_cuda(kv_cuda.cuStreamCreateWithPriority(&engine->stream, CU_STREAM_NON_BLOCKING, 0));
}

void engine_stop(struct engine *engine)
{
    CUcontext context;
    assert_cuda(kv_cuda.cuStreamSynchronize(engine->stream));
    assert_cuda(kv_cuda.cuStreamDestroy(engine->stream));
    assert_cuda(kv_cuda.cuCtxPopCurrent(&context));
    assert_cuda(kv_cuda.cuDevicePrimaryCtxRelease(engine->device));
    sem_destroy(&engine->gate);
}

static void wait_at_gate(void *gate)
{
    while (sem_wait(gate) != 0)
        continue;
}

void engine_stall(struct engine *engine)
{
    assert_cuda(driver.cuLaunchHostFunc(engine->stream, wait_at_gate, &engine->gate));
}

void engine_resume(struct engine *engine)
{
    sem_post(&engine->gate);
}

void engine_begin_capture(const struct engine *engine)
{
    assert_cuda(driver.cuStreamBeginCapture(engine->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

CUgraphExec engine_end_capture(const struct engine *engine)
{
    CUgraph graph;
    CUgraphExec executable;
    assert_cuda(driver.cuStreamEndCapture(engine->stream, &graph));
    assert_cuda(driver.cuGraphInstantiateWithFlags(&executable, graph, 0));
    assert_cuda(driver.cuGraphDestroy(graph));
    return executable;
}
