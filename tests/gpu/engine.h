/* What the tests of GPU pools share: an engine's side of the driver, and the controls of the stand-in. */
#ifndef KV_TESTS_GPU_ENGINE_H
#define KV_TESTS_GPU_ENGINE_H

#include "c/pair.h"
#include "device/cuda/api.h"
#include "fake-gpu/control.h"

#include <semaphore.h>

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

/* The calls that an engine makes and libkv does not. */
/* clang-format off */
#define ENGINE_FUNCTIONS(X) \
    X(cuCtxGetCurrent) X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphInstantiateWithFlags) \
    X(cuGraphLaunch) X(cuLaunchHostFunc) X(cuStreamBeginCapture) X(cuStreamEndCapture)
#define STAND_IN_FUNCTIONS(X) \
    X(fake_gpu_calls) X(fake_gpu_fail) X(fake_gpu_failure_fired) X(fake_gpu_largest_grid) \
    X(fake_gpu_launches) X(fake_gpu_live_objects)
/* clang-format on */

extern struct driver {
    ENGINE_FUNCTIONS(KV_LIBRARY_MEMBER)
    STAND_IN_FUNCTIONS(KV_LIBRARY_MEMBER)
} driver;

/* Group set-up: loads and starts the driver, and enters a scratch folder. */
int start_driver(void **state);

int count_gpus(void);

/* Each skips the test, and says why. */
void require_stand_in(void);
void require_gpus(int count);
void require_nccl(void);

struct engine {
    CUdevice device;
    CUstream stream;
    sem_t gate;
};

/* Makes the GPU's primary context current, as the CUDA runtime does, until the engine is stopped. */
void engine_start(struct engine *engine, int gpu);
void engine_stop(struct engine *engine);

/* Between these two, nothing that is put on the stream runs. */
void engine_stall(struct engine *engine);
void engine_resume(struct engine *engine);

void engine_begin_capture(const struct engine *engine);
CUgraphExec engine_end_capture(const struct engine *engine);

#endif
