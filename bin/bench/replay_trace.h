/* Request traces in Mooncake's format: a JSON object a line, with `input_length` and `hash_ids`. */
#ifndef KV_BIN_BENCH_REPLAY_TRACE_H
#define KV_BIN_BENCH_REPLAY_TRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Only full blocks are kept. They are numbered from 0, and two have the same number if their ids and all
 * before them are the same. */
struct trace {
    const char *name;
    uint32_t block_tokens;
    uint64_t tokens; /* of all inputs, partial blocks included */
    uint32_t distinct;
    size_t requests;
    uint32_t *ends; /* where each request's blocks end */
    size_t count;
    int32_t *blocks;
};

/* `path` may be "-". If the trace is bad, prints the line and the cause, and gives false. */
bool trace_read(const char *path, uint32_t block_tokens, struct trace *trace);
void trace_free(struct trace *trace);

/* Those of a request's blocks that fit in a cache. */
struct request {
    size_t first;
    size_t count;
};

static inline struct request request_at(const struct trace *trace, size_t number, uint32_t cache_blocks)
{
    size_t first = number ? trace->ends[number - 1] : 0;
    size_t count = trace->ends[number] - first;
    return (struct request){first, count < cache_blocks ? count : cache_blocks};
}

#endif
