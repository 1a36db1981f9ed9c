/* TensorRT-LLM's pair of .npy files. */
#include "adapter/saved.h"

#include "cpu/kernels.h"
#include "layout/dtype.h"

#include <kv/lora.h>
#include <stdio.h>
#include <unistd.h>

#define SETTINGS "model.lora_config.npy"
#define VALUES "model.lora_weights.npy"
#define HEADER_BYTES 118

enum { ROWS = 2, COLUMNS = 200, RANK = 2 };

static void save_array(const char *path, const char *descr, const char *order, unsigned columns,
                       const void *values, size_t bytes)
{
    char header[HEADER_BYTES];
    snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': %s, 'shape': (1, %d, %u), }", descr,
             order, ROWS, columns);
    FILE *stream = fopen(path, "we");
    assert_non_null(stream);
    fprintf(stream, "\x93NUMPY\1%c%c%c%-*s\n", 0, HEADER_BYTES, 0, HEADER_BYTES - 1, header);
    fwrite(values, 1, bytes, stream);
    assert_int_equal(fclose(stream), 0);
}

/* Adds a matrix to a row, and returns its end. */
static float *append(float *row, unsigned tensor, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        row[i] = value_of(tensor, i);
    return row + count;
}

/* The first row is attn_k of layer 0. The second is in layer 1, and has tensors 2, 3 and, with DoRA, 4. */
static void save_pair(const char *descr, kv_dtype dtype, int32_t module, unsigned out, bool is_dora)
{
    int32_t settings[ROWS][4] = {{KV_ATTN_K, 0, RANK, 0}, {module, 1, RANK, is_dora}};
    save_array(SETTINGS, "<i4", "False", 4, settings, sizeof settings);

    float rows[ROWS][COLUMNS] = {{0}};
    append(append(rows[0], 0, RANK * 16), 1, 8 * RANK);
    append(append(append(rows[1], 2, RANK * 16), 3, out * RANK), 4, is_dora ? out : 0);
    char bytes[sizeof rows];
    size_t count = sizeof rows / sizeof(float);
    kv_cpu_portable.rescale(KV_F32, (const char *)rows, dtype, bytes, count, 1, false);
    save_array(VALUES, descr, "False", COLUMNS, bytes, count * kv_dtype_bytes(dtype));
}

static void rows_are_read_in_each_dtype(void **state)
{
    (void)state;
    static const char *const descrs[] = {[KV_F32] = "<f4", [KV_F16] = "<f2", [KV_BF16] = "|V2"};
    use_model(LLAMA, NULL);
    for (kv_dtype dtype = KV_F32; dtype <= KV_BF16; dtype++) {
        save_pair(descrs[dtype], dtype, KV_MLP_H_TO_4H, 24, true);
        kv_adapter *adapter = open_saved();
        assert_pair(adapter, 0, KV_ATTN_K, 0, 1);
        assert_pair(adapter, 1, KV_MLP_H_TO_4H, 2, 1);
        struct paged paged = paged_of(adapter, 1, KV_MLP_H_TO_4H);
        assert_int_equal(paged.row.flags, KV_ROW_HAS_MAGNITUDES | KV_LORA_NORMALISED);
        for (unsigned i = 0; i < 24; i++)
            assert_true(paged.magnitudes[i] == value_of(4, i));
        free(paged.a);
        kv_adapter_free(adapter);
    }
}

static void a_long_first_projection_is_gate_and_up_with_its_halves_swapped(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_pair("<f4", KV_F32, KV_MLP_H_TO_4H, 48, false);
    kv_adapter *adapter = open_saved();
    struct paged paged = paged_of(adapter, 1, KV_MLP_GATE_UP);
    for (unsigned i = 0; i < 48 * RANK; i++)
        assert_true(paged.b[i] == value_of(3, (i + 24 * RANK) % (48 * RANK)));
    free(paged.a);
    kv_adapter_free(adapter);
}

static void rows_that_do_not_fit_are_named(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_pair("<f4", KV_F32, KV_ATTN_V, 16, false);
    assert_fails(try_open(NULL), KV_MISMATCH, "row 1: it has 64 values, and attn_v of layer 1 takes 48");
    assert_ok(try_open("layers.1.attn_v"));
    save_pair("<f4", KV_F32, KV_MOE_GATE, 8, false);
    assert_fails(try_open(NULL), KV_MISMATCH, "moe_gate");
    save_pair("<f4", KV_F32, 31, 8, false);
    assert_fails(try_open(NULL), KV_INVALID, "31 is the number of no module");
    save_pair("<f4", KV_F32, -1, 8, false);
    assert_fails(try_open(NULL), KV_INVALID, "negative");
}

static void other_arrays_are_refused(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    save_pair("|O", KV_F32, KV_ATTN_V, 8, false);
    assert_fails(try_open(NULL), KV_UNSUPPORTED, "its dtype is '|O'");
    save_pair("<f4", KV_F16, KV_ATTN_V, 8, false);
    assert_fails(try_open(NULL), KV_DAMAGED, "cut short");
    save_array(VALUES, "<f4", "True", 1, (float[ROWS]){0}, sizeof(float[ROWS]));
    assert_fails(try_open(NULL), KV_UNSUPPORTED, "Fortran");
    unlink(VALUES);
    assert_fails(try_open(NULL), KV_NOT_FOUND, VALUES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_are_read_in_each_dtype),
        cmocka_unit_test(a_long_first_projection_is_gate_and_up_with_its_halves_swapped),
        cmocka_unit_test(rows_that_do_not_fit_are_named),
        cmocka_unit_test(other_arrays_are_refused),
    };
    return cmocka_run_group_tests(tests, enter_folder, leave_folder);
}
