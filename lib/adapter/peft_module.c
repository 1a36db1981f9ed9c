#include "adapter/peft_module.h"

#include "adapter/peft_names.h"
#include "layout/dtype.h"

#include <inttypes.h>
#include <string.h>

#define FIRST_TO_GATE (KV_MLP_GATE - KV_MLP_H_TO_4H)
#define ANOTHER_MODEL "; the adapter is for another base model"

/* Where a matrix of each expert lies in a tensor, in values. */
struct view {
    struct kv_peft_tensor *tensor;
    uint64_t start;
    uint64_t expert_step;
    uint64_t line_step;
    uint64_t value_step;
};

struct module {
    kv_adapter *adapter;
    const struct kv_peft_config *config;
    struct kv_peft_tensor *const *tensors;
    struct kv_peft_path path;
    const char *parameter; /* which PEFT has adapted in place of the module; or "" */
    struct kv_peft_place place;

    const struct kv_site *site;
    bool is_halved; /* gate and up are in one tensor, and in two sites */
    uint64_t out;   /* of the tensors */
    uint64_t rank;
    float scale;
    struct view views[KV_MATRICES];
};

static bool targets(const struct module *module, const char *parameter)
{
    char name[KV_MAX_PATH_BYTES] = "";
    kv_append(name, sizeof name, "%s%s", module->path.text, parameter);
    return kv_peft_targets_parameter(module->config, name);
}

/* The tensors of stacked experts do not name their parameter. The last that is adapted has the outer wrapper.
 */
static kv_status name_parameter(struct module *module)
{
    static const char *const outer_first[] = {".down_proj", ".gate_up_proj", ".up_proj"};
    module->parameter = targets(module, ".weight") ? ".weight" : "";
    if (!kv_ends_with(module->path.text, ".experts"))
        return KV_OK;

    unsigned outside = module->path.wrappers;
    for (size_t i = 0; i < KV_COUNT(outer_first); i++)
        if (targets(module, outer_first[i]) && outside-- == 0) {
            kv_append(module->path.text, sizeof module->path.text, "%s", outer_first[i]);
            return KV_OK;
        }
    return kv_fail(KV_INVALID,
                   "the config's target_parameters do not tell which of the experts' weights it adapts");
}

static const struct kv_site *site_of(const struct module *module, uint32_t number)
{
    return kv_site_find(module->adapter->model, module->place.layer, number);
}

static void choose_module(struct module *module)
{
    struct kv_peft_place *place = &module->place;
    const struct kv_tensor *b = &module->tensors[KV_MATRIX_B]->stored;
    const struct kv_site *fused = place->module == KV_MLP_H_TO_4H ? site_of(module, KV_MLP_GATE_UP) : NULL;
    if (place->kind == KV_LINEAR_UP && module->adapter->model->is_gated)
        place->module += FIRST_TO_GATE;
    else if (place->kind == KV_LINEAR_GATE_UP && place->module != KV_MLP_H_TO_4H)
        module->is_halved = true;
    else if (place->kind == KV_LINEAR_GATE_UP ||
             (place->kind == KV_LINEAR_WIDENING && fused && fused->out == b->shape[0]))
        place->module = KV_MLP_GATE_UP;
}

static kv_status require_site(const struct module *module, uint32_t number)
{
    uint32_t depth = module->adapter->model->layout.depth;
    if (module->place.layer >= depth)
        return kv_fail(KV_MISMATCH, "the model has only %u layers" ANOTHER_MODEL, depth);
    if (!site_of(module, number))
        return kv_fail(KV_MISMATCH,
                       "the model has no %s in layer %u, or its list of modules does not allow it",
                       kv_module_name(number), module->place.layer);
    return KV_OK;
}

static kv_status find_site(struct module *module)
{
    const struct kv_peft_place *place = &module->place;
    KV_TRY(name_parameter(module));
    KV_TRY(kv_peft_find_place(module->path.text, &module->place));
    choose_module(module);
    KV_TRY(require_site(module, place->module));
    const struct kv_site *site = module->site = site_of(module, place->module);
    module->out = module->is_halved ? 2 * site->out : site->out;
    if (place->expert != KV_ALL_EXPERTS && place->expert >= site->experts)
        return kv_fail(KV_MISMATCH, "the model has only %u experts" ANOTHER_MODEL, site->experts);
    if (!module->is_halved)
        return KV_OK;

    KV_TRY(require_site(module, place->module + FIRST_TO_GATE));
    const struct kv_site *up = site_of(module, place->module + FIRST_TO_GATE);
    if (up->in != site->in || up->out != site->out || up->experts != site->experts)
        return kv_fail(KV_MISMATCH, "it holds two halves, and the model's differ in shape");
    return KV_OK;
}

static kv_status refuse_shapes(const struct module *module)
{
    char experts[40] = "";
    if (module->place.expert == KV_ALL_EXPERTS)
        kv_append(experts, sizeof experts, " in each of %u experts", module->site->experts);
    return kv_fail(KV_MISMATCH,
                   "A is %s and B is %s, but %s has %u inputs and %" PRIu64 " outputs%s" ANOTHER_MODEL,
                   kv_tensor_shape_text(&module->tensors[KV_MATRIX_A]->stored).text,
                   kv_tensor_shape_text(&module->tensors[KV_MATRIX_B]->stored).text,
                   module->is_halved ? "gate_up_proj" : kv_module_name(module->place.module),
                   module->site->in, module->out, experts);
}

/* A is [rank, in] and B [out, rank], even with fan_in_fan_out. Experts add an axis in front, of length 1
 * where they share the matrix. */
static kv_status view_plain(struct module *module, unsigned axes)
{
    const struct kv_tensor *a = &module->tensors[KV_MATRIX_A]->stored;
    const struct kv_tensor *b = &module->tensors[KV_MATRIX_B]->stored;
    module->rank = a->shape[axes - 2];
    if (a->rank != axes || b->rank != axes || a->shape[axes - 1] != module->site->in ||
        b->shape[axes - 2] != module->out || b->shape[axes - 1] != module->rank)
        return refuse_shapes(module);

    for (enum kv_matrix matrix = KV_MATRIX_A; matrix <= KV_MATRIX_B; matrix++) {
        const struct kv_tensor *stored = matrix == KV_MATRIX_A ? a : b;
        uint64_t experts = axes == 3 ? stored->shape[0] : 1;
        if (experts != 1 && experts != module->site->experts)
            return refuse_shapes(module);
        module->views[matrix] =
            (struct view){module->tensors[matrix], 0, experts == 1 ? 0 : stored->elements / experts,
                          stored->shape[axes - 1], 1};
    }
    return KV_OK;
}

/* Before 0.19.1, PEFT took the inputs of most models' stacked experts for their outputs. Where both are
 * equally many, only the release tells. */
static kv_status is_square_flipped(const struct module *module, bool *is_flipped)
{
    unsigned long release = kv_peft_release(module->config);
    if (module->adapter->model->interleaves_experts)
        *is_flipped = release == KV_PEFT_RELEASE(0, 19, 0);
    else if (release)
        *is_flipped = release < KV_PEFT_RELEASE(0, 19, 1);
    else
        return kv_fail(
            KV_INVALID,
            "the weight is square, and the config has no peft_version to tell which way round it is");
    return KV_OK;
}

/* PEFT's stacked A is [experts, rank, in] and its B [out, rank, experts], each flattened to two axes. The
 * views are of a B whose experts have been moved to the front. */
static kv_status view_stacked(struct module *module)
{
    struct kv_peft_tensor *a = module->tensors[KV_MATRIX_A];
    struct kv_peft_tensor *b = module->tensors[KV_MATRIX_B];
    uint64_t experts = module->site->experts;
    uint64_t in = module->site->in;
    uint64_t out = module->out;
    uint64_t all = a->stored.shape[0];
    bool is_flipped = a->stored.shape[1] != in;
    if (in == out)
        KV_TRY(is_square_flipped(module, &is_flipped));
    if (a->stored.rank != 2 || b->stored.rank != 2 || all % experts || b->stored.shape[1] != all ||
        a->stored.shape[1] != (is_flipped ? out : in) || b->stored.shape[0] != (is_flipped ? in : out))
        return refuse_shapes(module);

    module->rank = all / experts;
    if (is_flipped) {
        module->views[KV_MATRIX_A] = (struct view){b, 0, in * module->rank, 1, module->rank};
        module->views[KV_MATRIX_B] = (struct view){a, 0, module->rank * out, 1, out};
    } else {
        module->views[KV_MATRIX_A] = (struct view){a, 0, module->rank * in, in, 1};
        module->views[KV_MATRIX_B] = (struct view){b, 0, out * module->rank, module->rank, 1};
    }
    return KV_OK;
}

static kv_status view_magnitudes(struct module *module)
{
    struct kv_peft_tensor *magnitudes = module->tensors[KV_MATRIX_MAGNITUDES];
    if (!magnitudes)
        return module->config->is_dora
                   ? kv_fail(KV_INVALID, "use_dora is set, but it has no lora_magnitude_vector")
                   : KV_OK;
    if (!module->config->is_dora)
        return kv_fail(KV_INVALID, "it has a lora_magnitude_vector, but use_dora is not set");
    uint64_t wanted = module->out * (module->place.expert == KV_ALL_EXPERTS ? module->site->experts : 1);
    if (magnitudes->stored.elements != wanted)
        return kv_fail(KV_MISMATCH, "its lora_magnitude_vector is %s, and must have %" PRIu64 " values",
                       kv_tensor_shape_text(&magnitudes->stored).text, wanted);
    module->views[KV_MATRIX_MAGNITUDES] = (struct view){magnitudes, 0, module->out, 1, 1};
    return KV_OK;
}

static kv_status move_experts_forward(const struct module *module)
{
    struct kv_peft_tensor *b = module->tensors[KV_MATRIX_B];
    uint64_t experts = module->site->experts;
    return kv_adapter_borrow_transposed(module->adapter, b->file, b->stored.offset,
                                        b->stored.elements / experts, experts,
                                        kv_safetensors_width(b->stored.dtype), &b->memory);
}

static kv_status view_tensors(struct module *module)
{
    bool has_all = module->place.expert == KV_ALL_EXPERTS;
    bool is_stacked = has_all && module->tensors[KV_MATRIX_A]->stored.rank != 3;
    KV_TRY(is_stacked ? view_stacked(module) : view_plain(module, has_all ? 3 : 2));
    KV_TRY(view_magnitudes(module));

    kv_append(module->path.text, sizeof module->path.text, "%s", module->parameter);
    KV_TRY(kv_peft_scale(module->config, module->path.text, module->rank, &module->scale));
    uint32_t most = module->adapter->model->max_rank;
    if (module->rank > most)
        return kv_fail(KV_MISMATCH, "its rank is %" PRIu64 ", and max_rank is %u", module->rank, most);
    return is_stacked ? move_experts_forward(module) : KV_OK;
}

/* Lines that follow one another stay in their file. */
static kv_status set_origin(const struct module *module, enum kv_matrix matrix, struct view view,
                            uint32_t expert, struct kv_origin *origin)
{
    struct kv_peft_tensor *tensor = view.tensor;
    if (origin->rank)
        return kv_fail(KV_INVALID, "its place is taken by %.300s", origin->name);
    const uint64_t line_values[KV_MATRICES] = {module->site->in, module->rank, 1};
    bool is_scattered = view.value_step != 1 || view.line_step != line_values[matrix];
    if (is_scattered && !tensor->memory)
        KV_TRY(kv_adapter_borrow(module->adapter, tensor->file, tensor->stored.offset, tensor->stored.bytes,
                                 &tensor->memory));

    kv_dtype dtype = kv_safetensors_dtype(tensor->stored.dtype);
    uint64_t before = (view.start + expert * view.expert_step) * kv_dtype_bytes(dtype);
    *origin = (struct kv_origin){
        .name = tensor->name,
        .dtype = dtype,
        .rank = (uint32_t)module->rank,
        .scale = module->scale,
        .memory = tensor->memory ? tensor->memory + before : NULL,
        .file = tensor->file,
        .offset = tensor->stored.offset + before,
        .line_step = view.line_step,
        .value_step = view.value_step,
    };
    return KV_OK;
}

/* Half 0 is the gate's outputs, and half 1 those of up. */
static struct view half_of(const struct module *module, struct view view, unsigned half)
{
    bool alternates = module->place.module == KV_MOE_H_TO_4H && module->adapter->model->interleaves_experts;
    view.start += half * view.line_step * (alternates ? 1 : module->site->out);
    view.line_step *= alternates ? 2 : 1;
    return view;
}

static kv_status set_origins(const struct module *module, unsigned half)
{
    const struct kv_peft_place *place = &module->place;
    bool has_all = place->expert == KV_ALL_EXPERTS;
    for (uint32_t expert = 0; expert < (has_all ? module->site->experts : 1); expert++) {
        struct kv_origin *origins =
            kv_adapter_origins(module->adapter, place->layer, place->module + half * FIRST_TO_GATE,
                               has_all ? expert : place->expert);
        if (!origins)
            return kv_fail_memory();
        for (enum kv_matrix matrix = KV_MATRIX_A; matrix < KV_MATRICES && module->views[matrix].tensor;
             matrix++) {
            struct view view = module->views[matrix];
            if (module->is_halved && matrix != KV_MATRIX_A)
                view = half_of(module, view, half);
            KV_TRY(set_origin(module, matrix, view, expert, &origins[matrix]));
        }
    }
    return KV_OK;
}

kv_status kv_peft_place_module(kv_adapter *adapter, const struct kv_peft_config *config,
                               struct kv_peft_tensor *const tensors[KV_MATRICES])
{
    struct module module = {
        .adapter = adapter,
        .config = config,
        .tensors = tensors,
        .path = kv_peft_path_of(tensors[KV_MATRIX_A]->name, tensors[KV_MATRIX_A]->path_length),
    };
    KV_TRY(find_site(&module));
    KV_TRY(view_tensors(&module));
    KV_TRY(set_origins(&module, 0));
    return module.is_halved ? set_origins(&module, 1) : KV_OK;
}
