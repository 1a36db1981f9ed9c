"""Pools that are attached to or adopted."""

import gc
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
from support import DIM, HEADS, LAYERS, causal_attention, contents_of, fill, noise, small_layout, tool

import kvtools as kv

BLOCKS, BLOCK = 8, 4
SHAPE = (BLOCKS, BLOCK, HEADS, DIM)


@pytest.fixture
def served():
    geometry = (
        f"--layers {LAYERS} --kv-heads {HEADS} --head-dim {DIM} --dtype f32 --block {BLOCK} --tokens 256"
    )
    tool("kv-serve", "--name", "held", *geometry.split(), "--device", "cpu", "--daemon")
    yield "held"
    tool("kv-ctl", "held", "stop")


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_attached_engine_decodes_in_the_pages_that_kv_serve_has_received(served):
    with kv.Pool(small_layout(tokens_per_block=16), device="cpu") as near, kv.Server(near, "near"):
        _, contents = fill(near, "s", 10)
        with kv.Client("near") as sender, kv.Client(served) as receiver:
            receiver.receive(sender.offer("s"))

    with kv.AttachedPool(served) as pool:
        assert pool.layout.tokens_per_block == BLOCK and pool.device == "cpu"
        keys = np.from_dlpack(pool.plane(1))
        np.testing.assert_array_equal(keys[pool["s"].pages(1).pages[1]], contents[1, 0, 4:8])
        query, key, value, output = noise(4, 1, HEADS, DIM, seed=3)
        step = kv.Step(pool, attention=True)
        with step.begin(["s"], [1]):
            for layer in range(LAYERS):
                kv.Attention(step, layer).fused(query, key, value, output)
        known = np.concatenate([contents[1], [key, value]], axis=1)
        np.testing.assert_allclose(output, causal_attention(query, *known), atol=1e-5)
        pool["s"].publish()

    assert tool("kv-inspect", served, "s")["seq"]["tokens"] == 11
    with kv.AttachedPool(served) as pool:
        np.testing.assert_array_equal(contents_of(pool["s"])[1], known)


def test_a_killed_engine_leaves_only_what_it_has_published(served):
    source = """if True:
        import sys, kvtools as kv
        pool = kv.AttachedPool("held")
        pool.create("kept", 8).publish()
        pool.create("lost", 100)
        print(flush=True)
        sys.stdin.read()
    """
    with kv.AttachedPool(served) as watcher:
        with subprocess.Popen([sys.executable, "-c", source], stdin=-1, stdout=-1) as engine:
            engine.stdout.readline()
            assert watcher.info().pages_used >= 27
            engine.send_signal(signal.SIGKILL)
        eventually(lambda: watcher.info().pages_used == 2)
        assert "kept" in watcher and "lost" not in watcher


def test_attaching_to_no_pool_names_it():
    with pytest.raises(kv.NotFoundError, match="absent"):
        kv.AttachedPool("absent")


def adopt(memory, **changes):
    layers = {layer: dict(key=memory[layer, 0], value=memory[layer, 1]) for layer in range(LAYERS)}
    layers[1] |= changes
    return kv.AdoptedPool(small_layout(), {layer: kv.LayerArrays(**given) for layer, given in layers.items()})


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(value=noise(*SHAPE, dtype=np.float16)), "value of layer 1 has the dtype f16"),
        (dict(value=noise(*SHAPE[1:])), "value of layer 1 has the shape"),
        (
            dict(key=noise(BLOCKS, BLOCK, HEADS, 2 * DIM)),
            r"key of layer 1 has the shape .* needs \[blocks, 4, 2",
        ),
        (dict(key=noise(BLOCKS, 2 * BLOCK, HEADS, DIM)), "key of layer 1 has the shape"),
        (dict(key=noise(BLOCKS, BLOCK, 1, DIM)), "layer 1"),
        (dict(key=noise(BLOCKS, BLOCK, HEADS, DIM // 2)), "layer 1"),
        (dict(key=noise(BLOCKS, BLOCK, HEADS, 2 * DIM)[..., ::2]), "key of layer 1 has the strides"),
        (dict(key=noise(0, *SHAPE[1:])), "layer 1"),
        (dict(key=read_only(noise(*SHAPE))), "key of layer 1 is read-only"),
        (dict(key=[1.0]), "key of layer 1 cannot be taken as a tensor"),
        (dict(value=None), "values of layer 1"),
        (dict(indexer=noise(*SHAPE)), "layer 1"),
        (dict(table=-1), "table is -1"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(changes, words):
    with pytest.raises(kv.InvalidError, match=words):
        adopt(noise(LAYERS, 2, *SHAPE), **changes)


@pytest.mark.parametrize("tables", [None, [], [[0]], [[0, BLOCKS]], [[0, -1]], [0, 1], [None]])
def test_a_wrong_table_is_refused(tables):
    with adopt(noise(LAYERS, 2, *SHAPE)) as pool, pytest.raises(kv.InvalidError, match="table|block"):
        pool.bind("s", BLOCK + 1, tables)


def test_an_adopted_pool_keeps_its_tensors_until_it_is_closed():
    memory = noise(LAYERS, 2, *SHAPE)
    pool, alive, expected = adopt(memory), weakref.ref(memory), memory[:, :, 5].copy()
    del memory
    gc.collect()
    pool.bind("s", BLOCK, [[5]]).publish()
    np.testing.assert_array_equal(contents_of(pool["s"]), expected)
    pool.close()
    gc.collect()
    assert alive() is None


def test_blocks_are_released_with_their_offer_and_a_failed_receive_says_why():
    with adopt(noise(LAYERS, 2, *SHAPE)) as a, adopt(noise(LAYERS, 2, *SHAPE)) as b:
        _servers = kv.Server(a, "a"), kv.Server(b, "b")
        with kv.Client("a") as client, kv.Transceiver("b") as receiver:
            ticket = client.offer_blocks("s", 6, [[3, 1]])
            assert not a.is_released("s")
            sequence = b.bind("s", 6, [[0, 7]])
            with pytest.raises(kv.TimedOutError):
                sequence.wait_receive(0)
            receiver.receive(ticket, into=True)
            assert sequence.wait_receive() is None
            a.wait_released("s")

            again = b.bind("again", 6, [[0, 7]])
            receiver.receive(ticket, into=True, as_id="again")
            assert isinstance(again.wait_receive(20), kv.ExpiredError)
