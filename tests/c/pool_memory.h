/* A pool's memory as the tests see it, be it the host's or a GPU's. They reach a GPU's through the driver,
 * and not through the library. */
#ifndef KV_TESTS_POOL_MEMORY_H
#define KV_TESTS_POOL_MEMORY_H

#include "support.h"

/* The device that the suite runs on: KV_TEST_DEVICE, or "cpu". */
const char *test_device(void);
bool tests_run_on_gpu(void);

/* A GPU pool takes longer to make, so a property test tries fewer cases on it; and fewer still with
 * KV_TEST_BRIEF. */
unsigned cases_for_device(unsigned on_host);

kv_memory_info memory_of(const kv_pool *pool);

/* Both wait until they are done. The addresses are in the pool's kind of memory. */
void read_memory(const kv_pool *pool, void *to, const void *from, size_t bytes);
void write_memory(const kv_pool *pool, void *to, const void *from, size_t bytes);

/* Of the pool's kind, and outside it. */
char *borrow_memory(kv_pool *pool, size_t bytes);
void return_memory(kv_pool *pool, char *memory);

/* All of the pool's memory, to be freed. */
char *copy_of_memory(const kv_pool *pool);

/* All of the pool's memory too, but copied only from a GPU. */
char *open_memory(const kv_pool *pool);

/* Ends the use of either, and puts a copy back if it has `changed`. */
void close_memory(const kv_pool *pool, char *bytes, bool changed);

void fill_memory(const kv_pool *pool, int byte);

#endif
