/* What cannot be paged is refused, with the tensor's name and the cause. */
#include "adapter/saved.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define K LAYER "self_attn.k_proj"

static void save_sound(const char *fields)
{
    add_pair(K, 2, 16, 8);
    save_adapter(fields);
}

static void a_stray_tensor_is_named_and_can_be_skipped(void **state)
{
    (void)state;
    static const char *const strays[][2] = {
        {"base_model.model.lm_head.weight", "modules_to_save"},
        {LAYER "input_layernorm.weight", "modules_to_save"},
        {"base_model.model.lm_head.base_layer.weight", "whole weight of the base model"},
        {"base_model.model.model.embed_tokens.lora_embedding_A", "embedding"},
        {"model.embed_tokens.token_adapter.trainable_tokens_delta", "trainable_token_indices"},
        {K ".lora_B.bias", "bias"},
        {K ".lora_E", "unknown variant"},
        {K ".lora_A.other.weight", "several adapters"},
        {LAYER "self_attn.v_proj.lora_A.weight", "lora_B is missing"},
        {K ".lora_magnitude_vector", NULL},
    };
    use_model(LLAMA, NULL);
    for (size_t i = 0; i < COUNT(strays); i++) {
        add_tensor(strays[i][0], "F32", 2, 16, 0);
        save_sound("");
        assert_int_not_equal(try_open(NULL), KV_OK);
        assert_non_null(strstr(kv_last_error(), strays[i][1] ? strays[i][1] : "use_dora is not set"));
        assert_non_null(strstr(kv_last_error(), strays[i][1] ? strays[i][0] : K));
        assert_ok(try_open(strays[i][0]));
    }
    assert_fails(try_open("*nothing*, *.k_proj.*"), KV_INVALID, "no weights but those that are skipped");
}

static void a_pair_without_a_place_is_named(void **state)
{
    (void)state;
    static const struct {
        const char *path;
        uint64_t rank, in, out;
        kv_status status;
        const char *cause;
    } cases[] = {
        {"model.vision_tower.encoder.layers.1.self_attn.v_proj", 2, 16, 8, KV_UNSUPPORTED,
         "skip '*vision_tower.*'"},
        {"model.encoder.layers.1.self_attn.v_proj", 2, 16, 8, KV_UNSUPPORTED, "part of model.encoder"},
        {"base_model.model.lm_head", 2, 16, 64, KV_UNSUPPORTED, "outside the decoder's layers"},
        {LAYER "self_attn.indexer.wk", 2, 16, 8, KV_UNSUPPORTED, "not among the modules"},
        {LAYER "cross_attn.v_proj", 2, 16, 8, KV_MISMATCH, "no cross_attn_v in layer 1"},
        {"model.layers.2.self_attn.v_proj", 2, 16, 8, KV_MISMATCH, "only 2 layers"},
        {"model.layers.1.self_attn.k_proj", 2, 16, 8, KV_INVALID, "taken by " K},
        {LAYER "self_attn.v_proj", 2, 16, 16, KV_MISMATCH,
         "16 inputs and 8 outputs; the adapter is for another"},
        {LAYER "self_attn.v_proj", 2, 8, 16, KV_MISMATCH, "A is [2, 8] and B is [16, 2]"},
        {LAYER "self_attn.v_proj", 3, 16, 8, KV_INVALID, "its rank is 3 but the config says 2"},
        {LAYER "self_attn.q_proj", 9, 16, 16, KV_MISMATCH, "max_rank is 8"},
        {LAYER "self_attn.v_proj", 0, 16, 8, KV_INVALID, "ZeRO-3"},
    };
    use_model(LLAMA, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        add_pair(cases[i].path, cases[i].rank, cases[i].in, cases[i].out);
        save_sound("'rank_pattern': {'q_proj': 9}");
        assert_fails(try_open(NULL), cases[i].status, cases[i].cause);
        assert_non_null(strstr(kv_last_error(), cases[i].path));
    }
    add_tensor(LAYER "self_attn.v_proj.lora_A.weight", "I64", 2, 16, 0);
    save_adapter("");
    assert_fails(try_open(NULL), KV_UNSUPPORTED, "its dtype is I64");
    save_adapter("");
    assert_fails(try_open(NULL), KV_INVALID, "it would do nothing");
}

static void a_config_that_changes_the_arithmetic_is_refused(void **state)
{
    (void)state;
    static const struct {
        const char *fields;
        kv_status status;
        const char *cause;
    } cases[] = {
        {"'peft_type': 'LOHA'", KV_UNSUPPORTED, "loha"},
        {"'alora_invocation_tokens': [1]", KV_UNSUPPORTED, "aLoRA"},
        {"'layer_replication': [[0, 1]]", KV_UNSUPPORTED, "repeated layers"},
        {"'use_newlora': true", KV_UNSUPPORTED, "use_newlora"},
        {"'use_dora': true", KV_INVALID, "no lora_magnitude_vector"},
        {"'use_rslora': 'yes'", KV_INVALID, "use_rslora"},
        {"'lora_alpha': '16'", KV_INVALID, "must be a number"},
        {"'lora_alpha': NaN", KV_INVALID, "must be a number"},
        {"'lora_alpha': 1e300", KV_INVALID, "its alpha"},
        {"'r': 0", KV_INVALID, "the config says 0"},
        {"'rank_pattern': {'(': 2}", KV_INVALID, "rank_pattern: the regular expression"},
        {"'alpha_pattern': {'k_proj': []}", KV_INVALID, "no number"},
        {"'alpha_pattern': {'(.*)*(.*)*(.*)*\\\\d': 2}", KV_INVALID, "limit"},
    };
    use_model(LLAMA, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        save_sound(cases[i].fields);
        assert_fails(try_open(NULL), cases[i].status, cases[i].cause);
    }
}

static off_t size_of_weights(void)
{
    struct stat about;
    assert_int_equal(stat(WEIGHTS, &about), 0);
    return about.st_size;
}

static void overwrite(off_t offset, const void *bytes, size_t count)
{
    int fd = open(WEIGHTS, O_WRONLY | O_CLOEXEC);
    assert_int_equal(pwrite(fd, bytes, count, offset), count);
    close(fd);
}

static void values_must_be_finite_in_the_pages(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_sound("");
    overwrite(size_of_weights() - 2, &(uint16_t){0xFFC0}, 2);
    assert_fails(try_open(NULL), KV_INVALID, K ".lora_B.weight: it holds NaN");
    overwrite(size_of_weights() - 2, &(uint16_t){0xFF80}, 2);
    assert_fails(try_open(NULL), KV_INVALID, "it holds infinity");
    overwrite(size_of_weights() - 2, &(uint16_t){0x7F7F}, 2);
    assert_fails(try_open(NULL), KV_LOSSY, "overflows");
}

static void a_file_that_is_cut_anywhere_is_refused(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_sound("");
    for (off_t size = size_of_weights() - 1; size > 8; size--) {
        assert_int_equal(truncate(WEIGHTS, size), 0);
        assert_fails(try_open(NULL), KV_DAMAGED, "cut short");
    }
}

static void a_file_that_changes_after_the_survey_is_refused(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_sound("");
    assert_int_equal(utimensat(AT_FDCWD, WEIGHTS, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    kv_adapter *adapter;
    struct kv_workers *workers;
    assert_ok(kv_workers_create(1, &workers));
    assert_ok(kv_adapter_survey(model_in_use(), ".", NULL, &adapter));
    overwrite(size_of_weights() - 1, "", 1);
    assert_fails(kv_adapter_read(adapter, workers), KV_DAMAGED, "changed while it was being read");
    kv_adapter_free(adapter);
    kv_workers_destroy(workers);
}

/* Whatever a damaged header says, the tensors are found in their places or the adapter is refused. */
static void a_damaged_header_never_loses_a_tensor(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    unsigned refusals = 0;
    for (unsigned number = 0; number < 500; number++) {
        seed_case(number);
        add_pair(LAYER "mlp.up_proj", 2, 16, 24);
        save_sound("");
        overwrite(random_below(500), &"0123456789.,\"AB_[]"[random_below(18)], 1);
        kv_adapter *adapter = NULL;
        if (kv_adapter_open(model_in_use(), ".", NULL, &adapter))
            refusals++;
        else
            assert_int_equal(rows_in(adapter), 2);
        kv_adapter_free(adapter);
    }
    assert_true(refusals > 250);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stray_tensor_is_named_and_can_be_skipped),
        cmocka_unit_test(a_pair_without_a_place_is_named),
        cmocka_unit_test(a_config_that_changes_the_arithmetic_is_refused),
        cmocka_unit_test(values_must_be_finite_in_the_pages),
        cmocka_unit_test(a_file_that_is_cut_anywhere_is_refused),
        cmocka_unit_test(a_file_that_changes_after_the_survey_is_refused),
        cmocka_unit_test(a_damaged_header_never_loses_a_tensor),
    };
    return cmocka_run_group_tests(tests, enter_folder, leave_folder);
}
