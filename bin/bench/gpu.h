/* What the benchmark does on its GPU through the driver itself, and not through libkv. */
#ifndef KV_BIN_BENCH_GPU_H
#define KV_BIN_BENCH_GPU_H

#include "bench/content.h"
#include "bench/ranks.h"

/* The GPU is current in between, and the calls below are for it. All wait until their work is done. */
void gpu_enter(int64_t ordinal);
void gpu_leave(void);

void *gpu_allocate(size_t bytes);
void gpu_free(void *memory);
void *gpu_allocate_pinned(size_t bytes);
void gpu_free_pinned(void *memory);
void gpu_finish(void);
void gpu_upload(void *to, const void *from, size_t bytes);
void gpu_download(void *to, const void *from, size_t bytes);

/* The seconds for one of so many copies. */
double gpu_time_copy(void *to, const void *from, size_t bytes, unsigned times);

void *gpu_stream_create(void);
void gpu_stream_finish(void *stream);
void gpu_stream_destroy(void *stream);

/* What is put on the stream between the first two becomes a graph. Its launch is not waited for. */
void gpu_graph_begin(void *stream);
void *gpu_graph_end(void *stream);
void gpu_graph_launch(void *graph, void *stream);
void gpu_graph_free(void *graph);

/* Gives the content a mirror in host memory. The pool's GPU stays current until gpu_stop. */
void gpu_start(struct content *content);
void gpu_stop(struct content *content);

/* The orders from ORDER_NAME_GPU on. */
struct answer gpu_obey(const struct order *order, const struct content *content);

#endif
