#include "adapter/peft_config.h"

#include "base/json_fields.h"

#include <ctype.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_RANK 8
#define DEFAULT_ALPHA 8

/* Fields that change the arithmetic, and that no tensor gives away. */
static const struct {
    const char *field;
    const char *effect;
} variants[] = {
    {"alora_invocation_tokens", "aLoRA applies only after certain tokens"},
    {"arrow_config", "Arrow chooses among several adapters for each token"},
    {"enable_lora", "the merged layers of early PEFT have grouped matrices"},
    {"kasa_config", "KaSA changes the base model's weights"},
    {"layer_replication", "the adapter is for a model with repeated layers"},
    {"use_bdlora", "block-diagonal LoRA has matrices of another form"},
    {"use_qalora", "QALoRA pools its inputs"},
};

/* These matter only in training, or have been read. */
static const char *const harmless[] = {
    "astra_config",      "corda_config",   "eva_config", "loftq_config", "lora_ga_config", "megatron_config",
    "monteclora_config", "runtime_config", "use_dora",   "use_rslora",   "velora_config",
};

/* As Python would judge it. */
static bool is_set(const json_t *value)
{
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

static kv_status check_method(const json_t *root)
{
    const char *type = NULL;
    KV_TRY(kv_json_string(root, "peft_type", &type));
    if (!type && (json_object_get(root, "lora_parameters") || json_object_get(root, "fine_tune_type")))
        return kv_fail(KV_UNSUPPORTED, "the adapter is MLX's; convert it to PEFT's format");
    if (!type && !json_object_get(root, "lora_alpha"))
        return kv_fail(KV_INVALID,
                       "it is not a PEFT adapter's config, having neither peft_type nor lora_alpha");
    if (!type || strcasecmp(type, "LORA") == 0)
        return KV_OK;

    char method[40] = "";
    for (size_t i = 0; type[i] && i + 1 < sizeof method; i++)
        method[i] = (char)tolower((unsigned char)type[i]);
    return kv_fail(KV_UNSUPPORTED,
                   "the method is %s (peft_type \"%.40s\"), and only LoRA and DoRA can be paged", method,
                   type);
}

/* PEFT gains variants all the time, and switches each on by a field named in one of two ways. */
static kv_status check_field(kv_adapter *adapter, const char *field)
{
    for (size_t i = 0; i < KV_COUNT(variants); i++)
        if (strcmp(field, variants[i].field) == 0)
            return kv_fail(KV_UNSUPPORTED, "%s is set: %s", field, variants[i].effect);
    for (size_t i = 0; i < KV_COUNT(harmless); i++)
        if (strcmp(field, harmless[i]) == 0)
            return KV_OK;
    if (strncmp(field, "use_", strlen("use_")) == 0)
        return kv_fail(
            KV_UNSUPPORTED,
            "%.80s is set, which is an unknown variant of LoRA; remove it if it matters only in training",
            field);
    if (kv_ends_with(field, "_config"))
        return kv_adapter_warn(adapter, "%.80s is unknown, and is taken to matter only in training", field);
    return KV_OK;
}

/* PEFT resets the field when it converts such an adapter to an ordinary one. */
static kv_status check_initialisation(kv_adapter *adapter, const json_t *root)
{
    static const char *const subtracting[] = {"astra", "corda", "loftq", "lora_ga", "olora", "pissa"};
    const char *method = json_string_value(json_object_get(root, "init_lora_weights"));
    for (size_t i = 0; method && i < KV_COUNT(subtracting); i++)
        if (strncasecmp(method, subtracting[i], strlen(subtracting[i])) == 0)
            return kv_adapter_warn(
                adapter,
                "init_lora_weights is %.40s, which changes the base model's weights; the adapter "
                "is right only for those, unless PEFT converts it when saving",
                method);
    return KV_OK;
}

static kv_status read_patterns(const json_t *root, const char *field, struct kv_patterns **patterns)
{
    json_t *object = NULL;
    KV_TRY(kv_json_object(root, field, &object));
    KV_TRY_IN(kv_patterns_compile(object, patterns), "%s", field);
    return KV_OK;
}

static kv_status read_fields(kv_adapter *adapter, struct kv_peft_config *config)
{
    json_t *root = config->root;
    KV_TRY(check_method(root));
    for (void *at = json_object_iter(root); at; at = json_object_iter_next(root, at))
        if (is_set(json_object_iter_value(at)))
            KV_TRY(check_field(adapter, json_object_iter_key(at)));
    KV_TRY(check_initialisation(adapter, root));

    const json_t *alpha = json_object_get(root, "lora_alpha");
    if (alpha && !json_is_number(alpha))
        return kv_fail(KV_INVALID, "lora_alpha is %s, and must be a number", kv_json_text(alpha).text);
    if (!alpha)
        KV_TRY(
            kv_adapter_warn(adapter, "the config has no lora_alpha, so it is %d, as in PEFT", DEFAULT_ALPHA));
    config->alpha = alpha ? json_number_value(alpha) : DEFAULT_ALPHA;
    config->rank = DEFAULT_RANK;
    KV_TRY(kv_json_u32(root, "r", &config->rank));
    KV_TRY(kv_json_bool(root, "use_rslora", &config->is_rslora));
    KV_TRY(kv_json_bool(root, "use_dora", &config->is_dora));
    KV_TRY(read_patterns(root, "rank_pattern", &config->ranks));
    return read_patterns(root, "alpha_pattern", &config->alphas);
}

kv_status kv_peft_config_read(const struct kv_adapter_file *file, kv_adapter *adapter,
                              struct kv_peft_config *config)
{
    KV_TRY(kv_file_read_json(file, &config->root));
    return read_fields(adapter, config);
}

void kv_peft_config_free(struct kv_peft_config *config)
{
    kv_patterns_free(config->ranks);
    kv_patterns_free(config->alphas);
    json_decref(config->root);
}

kv_status kv_peft_scale(const struct kv_peft_config *config, const char *module, uint64_t rank, float *scale)
{
    double expected = config->rank;
    double alpha = config->alpha;
    KV_TRY_IN(kv_patterns_find(config->ranks, module, &expected), "rank_pattern");
    KV_TRY_IN(kv_patterns_find(config->alphas, module, &alpha), "alpha_pattern");
    if (expected != (double)rank)
        return kv_fail(KV_INVALID, "its rank is %" PRIu64 " but the config says %g, so its scale is in doubt",
                       rank, expected);
    if (fabs(alpha) > FLT_MAX)
        return kv_fail(KV_INVALID, "its alpha is %g", alpha);
    *scale = (float)(alpha / (config->is_rslora ? sqrt(expected) : expected));
    return KV_OK;
}

/* Whether `target` is the name, or all of it after one of its dots. */
static bool is_target(const char *name, const char *target)
{
    size_t before = strlen(name) - strlen(target);
    return kv_ends_with(name, target) && (before == 0 || name[before - 1] == '.');
}

bool kv_peft_targets_parameter(const struct kv_peft_config *config, const char *name)
{
    const json_t *targets = json_object_get(config->root, "target_parameters");
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        if (target && is_target(name, target))
            return true;
    }
    return false;
}

unsigned long kv_peft_release(const struct kv_peft_config *config)
{
    const char *version = json_string_value(json_object_get(config->root, "peft_version"));
    unsigned long parts[3] = {0};
    for (size_t i = 0; version && i < KV_COUNT(parts) && isdigit((unsigned char)*version); i++) {
        char *end;
        parts[i] = strtoul(version, &end, 10);
        version = end + (*end == '.');
    }
    return KV_PEFT_RELEASE(parts[0], parts[1], parts[2]);
}
