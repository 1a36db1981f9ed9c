"""Between a DynamicCache and the exchange file."""

import pytest
import safetensors.torch
import torch
from tiny_models import CONFIGS, MAIN, assert_same, build, generate, prompt, tiny

import kvtools as kv
from kvtools.transformers import PoolCache, layout_of, load_cache, save_cache


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


@pytest.mark.parametrize("length", [4, 21], ids=["within the window", "past it"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_loaded_cache_continues_as_the_saved_one(kind, length, path):
    model, ids = tiny(kind), prompt(1, length)
    save_cache(model(ids[:, :-1], use_cache=True).cache, model, path, token_ids=ids[0, :-1])
    assert safetensors.torch.load_file(path)["tokens"].tolist() == ids[0, :-1].tolist()
    assert_same(generate(model, ids, cache=load_cache(path, model)), generate(model, ids))


@pytest.mark.parametrize("kind", MAIN)
def test_a_padded_row_goes_into_a_pool_and_out_again(kind, path, tmp_path):
    model, ids = tiny(kind), prompt(2, 21)
    ids[1, :6] = 0
    mask = (ids != 0).long()[:, :-1]
    cache = model(ids[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).cache
    save_cache(cache, model, path, row=1, padding=6)
    row = ids[1:, 6:]
    with kv.Pool(layout_of(model), device="cpu") as pool, kv.Server(pool, "p"), kv.Client("p") as client:
        client.import_file(path, as_id="s")
        client.export_file("s", tmp_path / "s.tar")
        assert_same(generate(model, row, cache=PoolCache(pool, model, "s")), generate(model, row))
    assert_same(generate(model, row, cache=load_cache(tmp_path / "s.tar", model)), generate(model, row))


def test_files_that_do_not_fit_are_refused(path):
    model = tiny("llama")
    save_cache(model(prompt(1, 9)).cache, model, path, model_id="base")
    with pytest.raises(kv.MismatchError):
        load_cache(path, tiny("gpt2"))
    with pytest.raises(kv.MismatchError, match="tuned"):
        load_cache(path, model, model_id="tuned")
    narrow = build("llama").to(torch.bfloat16)
    with pytest.raises(kv.LossyError):
        load_cache(path, narrow)
    assert load_cache(path, narrow, lossy=True).layers[0].keys.dtype == torch.bfloat16
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(kv.DamagedError):
        load_cache(path, model)


def test_a_failed_save_leaves_nothing(path):
    cache = tiny("llama")(prompt(2, 9)).cache
    for model, options, message in (
        (tiny("llama"), {}, "row is None"),
        (tiny("llama"), {"row": 0, "padding": 9}, "padding is 9"),
        (tiny("llama"), {"row": 0, "token_ids": [1]}, "token_ids has 1"),
        (tiny("gpt2"), {"row": 0}, "the key of layer 0"),
    ):
        with pytest.raises(kv.Error, match=message):
            save_cache(cache, model, path, **options)
    assert list(path.parent.iterdir()) == []
