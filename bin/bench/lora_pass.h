/* A pass of some requests through all of a rig's linear layers, and what must come of it. As in an engine,
 * the layers share their activations: each kind of module has one x, and one y to which every layer adds. */
#ifndef KV_BIN_BENCH_LORA_PASS_H
#define KV_BIN_BENCH_LORA_PASS_H

#include "bench/lora_rig.h"

/* [kind][row][value] in bf16. For a host pool the two copies are one. */
struct activations {
    uint16_t *host;
    uint16_t *device;
    size_t values;
    size_t widths[LINEAR_MODULES];
    size_t starts[LINEAR_MODULES];
};

struct expectation {
    float value;
    float tolerance;
};

struct pass {
    const struct rig *rig;
    uint32_t requests;
    uint32_t rows;     /* of each request */
    uint32_t distinct; /* after so many, a request's rows repeat */
    struct activations x;
    struct activations y;
    struct expectation *expected[LINEAR_MODULES]; /* [request][distinct][value] */
};

struct pass *pass_create(const struct rig *rig, uint32_t requests, uint32_t rows);
void pass_destroy(struct pass *pass);

/* Works out a request's outputs in float64. */
void pass_expect(struct pass *pass, uint32_t request, uint32_t adapter);

/* Gives y its first values. */
void pass_reset(struct pass *pass);

/* Puts the calls on the rig's stream. */
void pass_apply(const struct pass *pass);

/* Once they are done, counts the wrong outputs. */
uint64_t pass_check(struct pass *pass);

#endif
