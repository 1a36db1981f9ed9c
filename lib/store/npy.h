/* NumPy's container: a Python dictionary that describes one array, and the array's bytes. */
#ifndef KV_STORE_NPY_H
#define KV_STORE_NPY_H

#include "store/safetensors.h"

/* The dtype is given as safetensors spells it. NumPy has no bfloat16, and saves that as two opaque bytes. */
kv_status kv_npy_read(int fd, uint64_t size, struct kv_tensor *tensor);

#endif
