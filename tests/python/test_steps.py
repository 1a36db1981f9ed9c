"""Passes, their buffers and attention."""

import numpy as np
import pytest
from support import (
    DIM,
    HEADS,
    STATE_SHAPE,
    causal_attention,
    contents_of,
    fill,
    noise,
    recurrent_pool,
    small_pool,
)

import kvtools as kv


def test_a_pass_ends_with_its_block():
    pool = small_pool()
    sequence, before = fill(pool, "s", 5)
    rows = noise(2, 2, 3, HEADS, DIM, seed=1)
    with kv.Step(pool).begin(["s"], [3]) as step:
        for layer in range(2):
            step.append(layer, *rows[layer])
        assert sequence.tokens == 5
    np.testing.assert_array_equal(contents_of(sequence), np.concatenate([before, rows], axis=2))


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt, kv.InvalidError], ids=["raises", "leaves a layer out"]
)
def test_a_pass_that_fails_is_aborted(failure):
    pool = small_pool()
    sequence, before = fill(pool, "s", 5)
    step, used = kv.Step(pool), pool.info().pages_used
    with pytest.raises(failure), step.begin(["s"], [9]):
        step.append(0, *noise(2, 9, HEADS, DIM))
        if failure is KeyboardInterrupt:
            raise failure
    assert (step.is_open, pool.info().pages_used) == (False, used)
    np.testing.assert_array_equal(contents_of(sequence), before)


def test_buffers_are_the_steps_own_memory():
    pool = small_pool()
    fill(pool, "a", 5), fill(pool, "b", 2)
    step = kv.Step(pool, block_table=True, own_kernels=True, vocabulary=10, requests=2)
    with step.begin(["a", "b"], [1, 1]):
        lengths = np.from_dlpack(step.buffer("sequence_lengths"))
        assert np.from_dlpack(step.buffer("block_table"))[0, 0, :2].tolist() == pool["a"].pages(0).pages
    assert lengths.tolist() == [6, 3] and not lengths.flags.writeable
    with step.begin(["b", "a"], [1, 1]):
        assert lengths.tolist() == [4, 7]
    assert np.from_dlpack(step.buffer("logits")).flags.writeable
    assert all(
        np.from_dlpack(step.buffer(name)).shape == step.buffer(name).shape for name in step.buffer_names()
    )


def test_a_tree_keeps_the_committed_path():
    pool = small_pool()
    sequence, rows = pool.create("s"), noise(2, 2, 3, HEADS, DIM)
    with kv.Step(pool, drafts=2).begin(["s"], [3], parents=[-1, 0, 0]) as step:
        for layer in range(2):
            step.append(layer, *rows[layer])
    step.commit(["s"], [2])
    np.testing.assert_array_equal(contents_of(sequence), rows[:, :, [0, 2]])


def test_states_follow_their_sequences():
    pool, state = recurrent_pool(), kv.state_layer(0, 0)
    pool.create("a"), pool.create("b")
    written, found = noise(2, 5, *STATE_SHAPE)[:, 1], np.empty((2, *STATE_SHAPE), np.float32)
    with kv.Step(pool).begin(["a", "b"], [4, 2]) as step:
        with pytest.raises(kv.InvalidError, match="values has 1 states, and the pass has 2"):
            step.set_state(state, written[:1])
        step.set_state(state, written)
    with step.begin(["b", "a"], [1, 1]):
        step.get_state(state, found)
    np.testing.assert_array_equal(found, written[::-1])


def test_attention_over_a_mixed_batch_in_one_qkv_array():
    pool = small_pool(layers=1)
    pool.create("a"), pool.create("b")
    step = kv.Step(pool, attention=True)
    attention = kv.Attention(step, 0)
    a, b = noise(12, 4 + 2 * HEADS, DIM), noise(7, 4 + 2 * HEADS, DIM, seed=1)
    expected_a, expected_b = (causal_attention(*np.split(qkv, [4, 4 + HEADS], axis=1)) for qkv in (a, b))
    for in_a, in_b in ((slice(0, 11), slice(0, 2)), (slice(11, 12), slice(2, 7))):
        queries, keys, values = np.split(np.concatenate([a[in_a], b[in_b]]), [4, 4 + HEADS], axis=1)
        with step.begin(["a", "b"], [len(a[in_a]), len(b[in_b])]):
            attention.fused(queries, keys, values, queries)
        np.testing.assert_allclose(queries, np.concatenate([expected_a[in_a], expected_b[in_b]]), atol=1e-5)


def test_past_and_chunk_merge_into_the_whole():
    pool = small_pool()
    _, before = fill(pool, "s", 9)
    step = kv.Step(pool, attention=True)
    queries, keys, values = noise(3, 4, HEADS, DIM, seed=1)
    outputs, sums = np.empty((3, *queries.shape), np.float32), np.empty((2, 4, HEADS), np.float32)
    step.begin(["s"], [4])
    attention = kv.Attention(step, 1)
    attention.past(queries, outputs[0], lse=sums[0])
    attention.chunk(queries, keys, values, outputs[1], lse=sums[1])
    kv.merge_attention(pool, outputs[0], sums[0], outputs[1], sums[1])
    step.append(1, keys, values)
    attention.pages(queries, outputs[2])
    expected = causal_attention(queries, *np.concatenate([before[1], [keys, values]], axis=1))
    np.testing.assert_allclose(outputs[[0, 2]], [expected, expected], atol=1e-5)


def test_a_rope_rotates_queries_and_keys():
    def rotate(rows):
        angles = np.arange(len(rows))[:, None, None] / 2 * 100 ** (-np.arange(0, DIM, 2) / DIM)
        pairs = (rows[..., : DIM // 2] + 1j * rows[..., DIM // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    pool = small_pool(layers=1)
    pool.create("s")
    rope = kv.Rope(pool, DIM, theta=100, scaling="linear", factor=2)
    queries, keys, values, output = noise(4, 6, HEADS, DIM)
    with kv.Step(pool, attention=True).begin(["s"], [6]) as step:
        kv.Attention(step, 0, rope=rope).fused(queries, keys, values, output)
    np.testing.assert_allclose(output, causal_attention(rotate(queries), rotate(keys), values), atol=1e-5)


def test_attention_over_the_encoder():
    layer = {"count": 1, "kind": "cross_attention", "cross": {"kv_heads": HEADS, "head_dim": DIM}}
    layout = kv.Layout.from_descriptor({"kv": 1, "cache": {"dtype": "f32", "layers": [layer]}})
    pool = kv.Pool(layout, device="cpu", tokens=64)
    encoded, (query, output) = noise(2, 7, HEADS, DIM), noise(2, 1, HEADS, DIM, seed=1)
    pool.create("s", encoder_tokens=7).append(kv.cross_layer(0), *encoded)
    with kv.Step(pool, attention=True).begin(["s"], [1]) as step:
        kv.Attention(step, 0).encoder(query, output)
    np.testing.assert_allclose(output, causal_attention(query, *encoded), atol=1e-5)
