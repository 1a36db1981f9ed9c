"""Pools, their planes and their sequences."""

import numpy as np
import pytest
from support import (
    DIM,
    HEADS,
    LAYERS,
    STATE_SHAPE,
    contents_of,
    fill,
    noise,
    recurrent_pool,
    small_layout,
    small_pool,
)

import kvtools as kv


@pytest.mark.parametrize("order", ["trtllm", "tvm", "sglang", "vllm", "vllm-hnd"])
def test_planes_are_the_pages_themselves(order):
    pool = small_pool(order=order)
    fill(pool, "before", 5)
    sequence, contents = fill(pool, "s", 10, seed=1)
    values = np.from_dlpack(pool.plane(1, kv.Role.VALUE))
    pages = sequence.pages(1).pages
    np.testing.assert_array_equal(values[pages].reshape(-1, HEADS, DIM)[:10], contents[1, 1])
    places = [place for run in sequence.runs(1) for place in run]
    assert places == [page * 4 + i for page in pages for i in range(4)][:10]

    values[pages[0], 2] = contents[1, 1, 2] = 7
    np.testing.assert_array_equal(contents_of(sequence), contents)


def test_a_fork_shares_pages_until_it_is_written():
    pool = small_pool()
    parent, contents = fill(pool, "parent", 10)
    used = pool.info().pages_used
    child = parent.fork("child", 9)
    assert pool.info().pages_used == used
    child.write(0, *np.ones((2, 1, HEADS, DIM), np.float32), first_token=3)
    child.pop(2)
    np.testing.assert_array_equal(contents_of(parent), contents)
    contents[0, :, 3] = 1
    np.testing.assert_array_equal(contents_of(child), contents[:, :, :7])
    parent.remove()
    assert ("parent" in pool, "child" in pool) == (False, True)
    pool.clear()
    assert pool.info().is_empty is True


def test_arrays_may_be_head_major_and_of_another_dtype():
    sequence, contents = fill(small_pool(), "s", 6)
    keys, values = np.zeros((2, HEADS, 6, DIM), np.float16).transpose(0, 2, 1, 3)
    sequence.read(1, keys, values)
    np.testing.assert_array_equal([keys, values], contents[1].astype(np.float16))


def test_eight_bit_rows_come_with_their_scales():
    sequence, contents = fill(small_pool(dtype="int8"), "s", 6)
    stored, scales = np.empty((2, 6, HEADS, DIM), np.int8), np.empty((2, 6, HEADS, 1), np.float32)
    with pytest.raises(kv.InvalidError, match="takes key, key_scale, value, value_scale"):
        sequence.read(0, *stored)
    sequence.read(0, *stored, key_scale=scales[0], value_scale=scales[1])
    np.testing.assert_allclose(stored * scales, contents[0], atol=0.02)


@pytest.mark.parametrize("rank", [0, 1])
def test_under_context_parallelism_arrays_have_the_ranks_tokens(rank):
    sequence = small_pool(cp=2, cp_interleave=2, rank=rank).create("s", 11)
    own = [token for token in range(11) if token // 2 % 2 == rank]
    rows = noise(2, 6, HEADS, DIM)
    with pytest.raises(kv.InvalidError, match="`tokens`"):
        sequence.append(0, *rows)
    sequence.append(0, *rows, tokens=11)

    later = np.empty((2, sum(token >= 3 for token in own), HEADS, DIM), np.float32)
    sequence.read(0, *later, first_token=3, tokens=8)
    np.testing.assert_array_equal(later, rows[:, len(own) - later.shape[1] : len(own)])
    with pytest.raises(kv.InvalidError, match="key has 3 tokens, and needs 4"):
        sequence.read(0, *later[:, 1:], first_token=3, tokens=8)


def test_a_window_evicts_all_but_its_sinks():
    sequence, _ = fill(small_pool(), "s", 20)
    sequence.set_window(8, sinks=2)
    assert (sequence.info().evicted, sequence.info().sinks) == (12, 2)
    with pytest.raises(kv.ExpiredError):
        contents_of(sequence)


def test_a_prefix_is_claimed_from_the_cache():
    pool = small_pool(block_reuse=True)
    image = {1: bytes(range(32))}
    sequence, contents = fill(pool, "first", 10, token_ids=np.arange(10), extra_keys=image)
    sequence.remove()
    assert pool.match_prefix(token_ids=range(10)).tokens == 0
    claimed, found = pool.claim_prefix("second", token_ids=range(10), extra_keys=image)
    assert found == kv.Prefix(tokens=8, host_blocks=0)
    np.testing.assert_array_equal(contents_of(claimed), contents[:, :, :8])
    claimed.add_token_ids(10, [5, 6])
    assert (claimed.info().token_ids, pool.reuse_info().reused_tokens) == (12, 8)
    pool.forget_prefixes()
    assert pool.match_prefix(token_ids=range(10), extra_keys=image).tokens == 0


def test_a_paused_sequence_comes_back():
    pool = kv.Pool(small_layout(), device="cpu", tokens=16, host_tokens=64)
    sequence, contents = fill(pool, "s", 16)
    sequence.pause()
    sequence.wait()
    assert sequence.info().is_paused and pool.free_pages(LAYERS - 1) == (4, 4)
    sequence.resume()
    sequence.wait()
    np.testing.assert_array_equal(contents_of(sequence), contents)


def test_the_plane_of_a_state_ends_with_the_initial_one():
    pool, state, initial = recurrent_pool(), kv.state_layer(0, 0), noise(*STATE_SHAPE)
    pool.set_initial_state(state, initial)
    np.testing.assert_array_equal(np.from_dlpack(pool.plane(state))[-1], initial.swapaxes(0, 1))
