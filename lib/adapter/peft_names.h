/* What the name of a tensor in a PEFT adapter says of its place. */
#ifndef KV_ADAPTER_PEFT_NAMES_H
#define KV_ADAPTER_PEFT_NAMES_H

#include "adapter/adapter.h"

#define KV_MAX_PATH_BYTES 512
#define KV_ALL_EXPERTS UINT32_MAX

/* A name is a module's path, and then an ending such as ".lora_A.weight". Refuses any other tensor. */
kv_status kv_peft_split_name(const char *name, size_t *path_length, enum kv_matrix *matrix);

/* A module's path as the base model spells it, and as rank_pattern sees it. */
struct kv_peft_path {
    char text[KV_MAX_PATH_BYTES];

    /* PEFT wraps a module once for each of its parameters that it adapts. This counts the wrappers outside.
     */
    unsigned wrappers;
};

struct kv_peft_path kv_peft_path_of(const char *name, size_t path_length);

/* What a linear layer is, whatever its model calls it. Some kinds stand for one of several modules. */
enum kv_linear_kind {
    KV_LINEAR_EXACT,
    KV_LINEAR_UP,       /* the gate's partner, or the only one before a plain activation */
    KV_LINEAR_WIDENING, /* the only one before the activation, which may be gate and up in one */
    KV_LINEAR_GATE_UP,
};

struct kv_peft_place {
    uint32_t layer;
    uint32_t expert; /* or KV_ALL_EXPERTS, if the tensors hold them all */
    uint32_t module; /* for the inexact kinds, the first of an MLP's three */
    enum kv_linear_kind kind;
};

kv_status kv_peft_find_place(const char *path, struct kv_peft_place *place);

#endif
