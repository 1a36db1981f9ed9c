"""Adapters, their cache and their batches."""

import numpy as np
import pytest
from support import noise, small_layout, small_pool, tool

import kvtools as kv

SHAPES = [kv.ModuleShape("attn_q", 24, 32, split="out"), kv.ModuleShape("moe_h_to_4h", 24, 8, experts=3)]
A, B = noise(4, 24), noise(32, 4, seed=1)


@pytest.fixture
def cache():
    with small_pool() as pool:
        yield kv.LoraCache(pool, kv.LoraModel(pool.layout, shapes=SHAPES), host={"bytes": 1 << 20})


def adapter_of(model, a=A, b=B, module="attn_q"):
    return kv.Adapter.from_modules(model, [kv.AdapterModule(1, module, a, b, scale=0.5)])


def test_only_the_rows_of_a_request_are_adapted(cache):
    adapter = adapter_of(cache.model)
    cache.add_request(7, "task", adapter)
    batch, x, y = kv.LoraBatch(cache), noise(5, 24), np.ones((5, 32), np.float32)
    batch.ensure([(None, 2), (7, 3)])
    batch.apply(1, "attn_q", x, y)
    np.testing.assert_allclose(y, 1 + np.array([[0], [0], [1], [1], [1]]) * (x @ A.T @ B.T) / 2, atol=1e-4)

    task = cache.task("task")
    assert (task.is_on_device, task.is_pinned, task.hash, task.pages) == (
        True,
        False,
        adapter.hash,
        adapter.count_pages(),
    )
    with pytest.raises(kv.BusyError):
        cache.evict("task")
    cache.mark(7, "done")
    cache.evict("task")
    with pytest.raises(kv.NotCachedError):
        cache.add_request(8, "task")


def test_each_token_goes_to_its_experts(cache):
    a, b = noise(3, 2, 24), noise(3, 8, 2, seed=1)
    cache.add_request(1, "task", adapter_of(cache.model, a, b, "moe_h_to_4h"))
    batch, x, y = kv.LoraBatch(cache, experts_per_token=2), noise(2, 24), np.zeros((2, 2, 8), np.float32)
    experts = np.array([[2, 0], [1, 2]], np.int32)
    batch.ensure([(1, 2)])
    with pytest.raises(kv.InvalidError, match=r"experts has the shape \[1, 2\], and needs \[2, 2\]"):
        batch.apply(1, "moe_h_to_4h", x, y, experts=experts[:1])
    batch.apply(1, "moe_h_to_4h", x, y, experts=experts)
    np.testing.assert_allclose(y, np.einsum("teor,teri,ti->teo", b[experts], a[experts], x) / 2, atol=1e-4)


def test_an_adapters_tensors_are_checked_against_the_whole_model():
    model = kv.LoraModel(small_layout(tp=2), shapes=SHAPES)
    assert (model.module(0, "attn_q").out_features, model.module(0, "attn_q", rank=1).out_features) == (
        32,
        16,
    )
    with pytest.raises(kv.InvalidError, match=r"modules\[0\].b has the shape \[16, 4\], and needs \[32, 4\]"):
        adapter_of(model, b=B[:16])
    with pytest.raises(kv.InvalidError, match=r"modules\[0\].a has the strides"):
        adapter_of(model, a=np.asfortranarray(A))


def test_clients_and_lora_load_reach_the_cache(cache, tmp_path):
    with kv.Server(cache.pool, "p", lora=cache), kv.Client("p") as client:
        client.lora_load("first", adapter_of(client.lora_model()), pin=True)
        assert cache.task("first").is_pinned
        client.lora_export("first", tmp_path / "task.safetensors")
        client.lora_evict("first")
        tool("lora-load", "p", tmp_path / "task.safetensors", "--task", "second")
        cache.load("third", tmp_path / "task.safetensors")
        assert sorted(task["id"] for task in client.lora_describe()["lora"]["tasks"]) == ["second", "third"]
    assert kv.Adapter(cache.model, tmp_path / "task.safetensors").hash == cache.task("second").hash
