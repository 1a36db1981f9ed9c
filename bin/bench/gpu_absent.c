/* For a build without CUDA, in which no pool is on a GPU. */
#include "bench/gpu.h"

#include <stdlib.h>

static noreturn void refuse(const void *unused)
{
    (void)unused;
    complain("this build has no CUDA");
    exit(EXIT_CANNOT);
}

void gpu_enter(int64_t ordinal)
{
    refuse(&ordinal);
}

void gpu_leave(void)
{
    refuse(NULL);
}

void *gpu_allocate(size_t bytes)
{
    refuse(&bytes);
}

void gpu_free(void *memory)
{
    refuse(memory);
}

void *gpu_allocate_pinned(size_t bytes)
{
    refuse(&bytes);
}

void gpu_free_pinned(void *memory)
{
    refuse(memory);
}

void gpu_finish(void)
{
    refuse(NULL);
}

void gpu_upload(void *to, const void *from, size_t bytes)
{
    (void)from, (void)bytes;
    refuse(to);
}

void gpu_download(void *to, const void *from, size_t bytes)
{
    gpu_upload(to, from, bytes);
}

double gpu_time_copy(void *to, const void *from, size_t bytes, unsigned times)
{
    (void)from, (void)bytes, (void)times;
    refuse(to);
}

void *gpu_stream_create(void)
{
    refuse(NULL);
}

void gpu_stream_finish(void *stream)
{
    refuse(stream);
}

void gpu_stream_destroy(void *stream)
{
    refuse(stream);
}

void gpu_graph_begin(void *stream)
{
    refuse(stream);
}

void *gpu_graph_end(void *stream)
{
    refuse(stream);
}

void gpu_graph_launch(void *graph, void *stream)
{
    (void)stream;
    refuse(graph);
}

void gpu_graph_free(void *graph)
{
    refuse(graph);
}

void gpu_start(struct content *content)
{
    refuse(content);
}

void gpu_stop(struct content *content)
{
    refuse(content);
}

struct answer gpu_obey(const struct order *order, const struct content *content)
{
    (void)order;
    refuse(content);
}
