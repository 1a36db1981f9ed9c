"""The binding itself: errors, arguments, layouts and descriptors."""

import importlib.metadata
import pickle
import subprocess
import sys

import pytest
from support import example_in, small_layout, small_pool, tool

import kvtools as kv
from kvtools._libkv import ffi


def test_importing_loads_no_array_library():
    source = "import kvtools, sys; print(sorted({'numpy', 'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[]\n"


def test_the_package_has_the_version_of_the_library():
    assert importlib.metadata.version("kvtools") == kv.version()


def test_every_status_has_its_own_exception():
    statuses = set(ffi.typeof("kv_status").relements) - {"KV_OK"}
    assert sorted(kind().status for kind in kv.Error.__subclasses__()) == sorted(statuses)
    assert all(getattr(kv, kind.__name__) is kind for kind in kv.Error.__subclasses__())


def test_an_error_has_the_status_and_the_sentence_and_can_be_pickled():
    pool = small_pool(tokens=16)
    pool.create("first", 12)
    with pytest.raises(kv.FullError, match="pages") as caught:
        pool.create("second", 12)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.temporary, str(error)) == ("KV_FULL", True, str(caught.value))
    with pytest.raises(LookupError, match="second") as caught:
        pool["second"]
    assert not caught.value.temporary


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool.create("a", -1), "tokens is -1"),
        (lambda pool: pool.create("a", 1.5), "tokens is 1.5"),
        (lambda pool: pool.create("a\0b"), "id has a NUL"),
        (lambda pool: pool.create(7), "id is 7"),
        (lambda pool: pool.create(None), "id"),
        (lambda pool: pool.create("a", window=-3), "window cannot be -3"),
        (lambda pool: pool.create("a", token_ids=[2**31]), "token_ids"),
        (lambda pool: pool.create("a", token_ids=[1], extra_keys={0: b"short"}), "extra_keys"),
        (lambda pool: pool.plane(2**32), "layer is 4294967296"),
        (lambda pool: pool.clear(stream="mine"), "stream is 'mine'"),
        (lambda pool: kv.Step(pool).begin("ab", [1, 1]), "ids is one string"),
        (lambda pool: kv.Step(pool).begin(["a", "b"], [1]), "lengths has 1 values, and needs 2"),
        (lambda pool: kv.Step(pool).begin(["a"], [3], parents=[-1]), "parents has 1 values, and needs 3"),
        (lambda pool: kv.Step(pool).begin(["a"], [3], slots=[]), "slots has 0 values"),
        (lambda pool: kv.Step(pool).begin([None], [3]), "id"),
        (lambda pool: kv.Step(pool).commit(["a"], []), "leaves has 0 values"),
        (lambda pool: kv.Step(pool.layout), "pool is a Layout"),
        (lambda pool: kv.Pool("llama-3.1-8b"), "layout is a str"),
        (lambda pool: kv.Rope(pool, 8, scaling="longrope", short_factor=[1]), "short_factor has 1 values"),
        (lambda pool: small_layout(dtype="float"), "dtype is 'float', and must be one of f32"),
        (lambda pool: kv.Layout.from_descriptor({"kv": object()}), "descriptor must be"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(kv.InvalidError, match=message):
        call(small_pool())


def test_an_unknown_option_is_not_ignored():
    with pytest.raises(TypeError, match="tokenz"):
        kv.Pool(small_layout(), tokenz=5)


def test_a_layout_is_described_as_the_tools_describe_it():
    layout = kv.Layout("llama-3.1-8b", tp=2, pp=2, tokens_per_block=64, order="vllm")
    flags = "--model llama-3.1-8b --tp 2 --pp 2 --block 64 --order vllm --tokens 512"
    assert layout.describe(tokens=512) == tool("kv-inspect", *flags.split())
    assert (layout.ranks, layout.bytes_per_token, len(layout.layers)) == (4, 131072, 32)
    assert pickle.loads(pickle.dumps(layout)) == layout != kv.Layout(base=layout, tp=1)
    assert "llama-3.1-8b" in kv.presets()


def test_a_model_can_be_a_config_in_memory():
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
    assert kv.Layout(config, window=[8, 0]).layers == [
        {"kind": "attention", "kv_heads": 4, "head_dim": 16, "window": window} for window in (8, 0)
    ]


def test_layouts_say_whether_they_can_meet():
    with pytest.raises(kv.LossyError):
        small_layout().check_transfer(small_layout(dtype="bf16"))
    small_layout().check_transfer(small_layout(dtype="bf16"), lossy=True)
    with pytest.raises(kv.MismatchError, match="head_dim"):
        small_layout().check_transfer(small_layout(head_dim=8))
    assert small_layout().plan(small_layout(tp=2), 10)["plan"]["bytes"] == 10 * small_layout().bytes_per_token


def test_the_manuals_example():
    names = {}
    exec(example_in("kvtools.7"), names)
    assert names["ticket"]["seq"]["tokens"] == 100
