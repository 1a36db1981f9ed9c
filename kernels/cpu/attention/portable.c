#include "cpu/vector/portable.h"

#define LOADS_ALL_DTYPES 0
#define PAIRS_AT_ONCE 1
#define BLOCK_HEIGHT 4
#define BLOCK_WIDTH 2

#include "cpu/attention/softmax.h"

SPECIALIZED vector larger(vector a, vector b)
{
    return blend(a > b, a, b);
}

const struct kv_attention_kernels kv_attention_portable = {"portable", begin,      set_query,
                                                           absorb,     get_output, rotate};
