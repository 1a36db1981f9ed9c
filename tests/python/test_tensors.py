"""DLPack in both directions, and the refusal of tensors that C would misread."""

import gc
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import DIM, HEADS, contents_of, fill, noise, small_pool

import kvtools as kv
from kvtools import _dlpack, tensors

SHAPE = (3, HEADS, DIM)


class Legacy:
    """An exporter from before DLPack had versions."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def good():
    return np.zeros(SHAPE, np.float32)


def capsule(address=4096, device=(1, 0)):
    return _dlpack.produce(None, address, (*SHAPE, HEADS * DIM, DIM, 1), (2, 32, 1), device, False, True)


def used_capsule():
    spent = good().__dlpack__()
    tensors.borrow("spent", spent)
    return spent


FAULTS = {
    "has the shape": lambda: good()[0],
    "has the dtype f64": lambda: good().astype(np.float64),
    "has the dtype int32": lambda: good().astype(np.int32),
    "last axis must be contiguous": lambda: np.zeros((3, HEADS, 2 * DIM), np.float32)[..., ::2],
    "values overlap": lambda: as_strided(good(), strides=(0, DIM * 4, 4)),
    r"strides \[8, 16, 1\], by which": lambda: as_strided(good(), strides=(32, 64, 4)),
    "some negative": lambda: good()[::-1],
    "not aligned": lambda: capsule(4097),
    "has no memory": lambda: capsule(0),
    "on the device cuda:3, and must be on cpu": lambda: capsule(device=(2, 3)),
    "neither cpu nor cuda": lambda: capsule(device=(8, 0)),
    "is a list": lambda: good().tolist(),
    "has been used": used_capsule,
    "byte order": lambda: good().astype(">f4"),
}
CALLS = {
    "key": lambda step, bad: step.append(0, bad, good()),
    "value": lambda step, bad: step.pool["t"].read(0, good(), bad),
    "queries": lambda step, bad: kv.Attention(step, 0).fused(bad, good(), good(), good()),
    "keys": lambda step, bad: kv.Attention(step, 0).fused(good(), bad, good(), good()),
    "values": lambda step, bad: kv.Attention(step, 0).chunk(good(), good(), bad, good()),
    "output": lambda step, bad: kv.Attention(step, 0).past(good(), bad),
}


@pytest.fixture
def step():
    with small_pool() as pool:
        fill(pool, "s", 2), fill(pool, "t", 3)
        step = kv.Step(pool, attention=True)
        step.begin(["s"], [3])
        yield step


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named_in_every_place(step, fault):
    for name, call in CALLS.items():
        with pytest.raises(kv.InvalidError, match=f"^{name} .*{fault}"):
            call(step, FAULTS[fault]())


@pytest.mark.parametrize(
    "shape", [(2, HEADS, DIM), (0, HEADS, DIM), (3, HEADS, DIM - 1), (3, HEADS + 1, DIM)]
)
def test_a_tensor_that_does_not_fit_the_pass_is_refused(step, shape):
    for name, call in CALLS.items():
        with pytest.raises(kv.InvalidError, match=name):
            call(step, np.zeros(shape, np.float32))


def test_read_only_memory_is_read_and_never_written(step):
    frozen = good()
    frozen.flags.writeable = False
    CALLS["key"](step, frozen)
    for name in ("value", "output"):
        with pytest.raises(kv.InvalidError, match=f"{name} is read-only"):
            CALLS[name](step, frozen)


def test_an_output_overlaps_no_input(step):
    rows, attention = np.zeros((4, HEADS, DIM), np.float32), kv.Attention(step, 0)
    with pytest.raises(kv.InvalidError, match="output overlaps queries"):
        attention.past(rows[:3], rows[1:])
    with pytest.raises(kv.InvalidError, match="output overlaps values"):
        attention.chunk(good(), good(), rows[:3], rows[:3])
    with pytest.raises(kv.InvalidError, match="lse overlaps output"):
        attention.past(good(), rows[:3], lse=rows.ravel()[:6].reshape(3, 2))
    with pytest.raises(kv.InvalidError, match="value overlaps key"):
        step.pool["t"].read(0, rows[:3], rows[1:])


def test_bare_float_arrays_are_measured(step):
    with pytest.raises(kv.InvalidError, match=r"lse has the shape \[2, 2\], and needs \[3, 2\]"):
        kv.Attention(step, 0).past(good(), good(), lse=noise(2, HEADS))
    with pytest.raises(kv.InvalidError, match=r"sink_logits has the shape \[1\], and needs \[2\]"):
        kv.Attention(step, 0, sink_logits=noise(1)).past(good(), good())
    with pytest.raises(kv.InvalidError, match=r"decoder_positions has the shape \[1\], and needs \[2\]"):
        kv.Step(step.pool).begin(["t"], [2], decoder_positions=np.zeros(1, np.int32))


def test_no_overlap_is_ever_missed(seed):
    random, memory = np.random.default_rng(seed), np.zeros((4, 6, 8), np.float32)

    def piece():
        cuts = [
            slice(*sorted(random.choice(n + 1, 2, replace=False)), random.integers(1, 3))
            for n in memory.shape
        ]
        return memory[tuple(cuts)].transpose(random.permutation(3))

    told_apart = 0
    for a, b in ((piece(), piece()) for _ in range(3000)):
        meet = tensors._overlap(tensors.borrow("a", a), tensors.borrow("b", b))
        assert meet or not np.shares_memory(a, b)
        told_apart += not meet and np.may_share_memory(a, b)
    assert told_apart > 100


@pytest.mark.parametrize(
    "wrap", [Legacy, lambda a: a.__dlpack__(), lambda a: a.__dlpack__(max_version=(1, 0))]
)
def test_every_kind_of_export_is_written_in_place_and_let_go(wrap):
    sequence, contents = fill(small_pool(), "s", 3)
    keys, values = good(), good()
    sequence.read(0, wrap(keys), wrap(values))
    np.testing.assert_array_equal([keys, values], contents[0])
    reference = weakref.ref(keys)
    del keys
    assert reference() is None


def test_a_view_exports_both_kinds_and_never_a_copy():
    pool = small_pool(order="sglang")
    sequence, _ = fill(pool, "s", 4)
    plane = pool.plane(0)
    np.testing.assert_array_equal(
        np.from_dlpack(Legacy(plane))[sequence.pages(0).pages[0]], contents_of(sequence)[0, 0]
    )
    assert np.from_dlpack(plane).ctypes.data == plane.address
    with pytest.raises(BufferError, match="only as it lies"):
        np.from_dlpack(plane, copy=True)

    unused, reference = plane.__dlpack__(), weakref.ref(plane)
    del plane
    assert reference() is not None
    del unused
    gc.collect()
    assert reference() is None
