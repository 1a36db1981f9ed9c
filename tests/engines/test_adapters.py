"""Adapters that lora-load has paged into an engine's pool, against PEFT's."""

import subprocess

import engine
import peft
import pytest
import torch
from tiny_models import assert_same, build, generate, prompt, tiny

import kvtools as kv
from kvtools.transformers import PagedAdapters, PoolCache, layout_of, lora_model_of

DENSE = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "llama": DENSE,
    "gemma3_text": DENSE,
    "deepseek_v3": r".*\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj)",
    "qwen3_next": ["q_proj", "v_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
}


def with_peft(model, targets, folder, seed=0, **options):
    torch.manual_seed(seed)
    is_conv1d = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        r=4,
        lora_alpha=2,
        target_modules=targets,
        init_lora_weights=False,
        fan_in_fan_out=is_conv1d,
        **options,
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def paged(model, **folders):
    """A LoraCache into which lora-load has put the tasks."""
    pool = kv.Pool(layout_of(model), device="cpu", tokens=1024)
    cache = kv.LoraCache(pool, lora_model_of(model, pool.layout), host={"bytes": 32 << 20})
    with kv.Server(pool, "engine", lora=cache):
        for task, folder in folders.items():
            subprocess.run(
                ["lora-load", "engine", folder, "--task", task], check=True, stdout=subprocess.DEVNULL
            )
    return cache


@pytest.mark.parametrize("kind", TARGETS)
def test_generating_with_a_paged_adapter(kind, tmp_path):
    expected = generate(with_peft(build(kind), TARGETS[kind], tmp_path), prompt(2, 12))
    model = tiny(kind, "eager" if kind == "deepseek_v3" else "kvtools")
    cache = paged(model, task=tmp_path)
    with PagedAdapters(model, cache, "task"):
        assert_same(generate(model, prompt(2, 12), cache=PoolCache(cache.pool, model)), expected)

    plain = generate(model, prompt(2, 12), cache=PoolCache(cache.pool, model))
    assert_same(plain, generate(tiny(kind), prompt(2, 12)))
    assert (plain[1] - expected[1]).abs().max() > 0.1 and cache.task("task").is_done


def test_the_real_model(real_model, tmp_path):
    model, ids = engine.load(real_model, "sdpa"), prompt(1, 16)
    adapted = with_peft(model, "all-linear", tmp_path)
    expected = adapted(ids).logits
    model = adapted.unload()
    with PagedAdapters(model, paged(model, task=tmp_path), "task"):
        found = model(ids).logits
    print(f"the logits differ by {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert (model(ids).logits - expected).abs().max() > 0.1


def test_each_row_has_its_own_adapter(tmp_path):
    model, ids = tiny("llama"), prompt(3, 10)
    first = with_peft(build("llama"), DENSE, tmp_path / "first")
    second = with_peft(build("llama"), ["v_proj"], tmp_path / "second", seed=1, use_rslora=True)
    expected = torch.cat(
        [one(row[None]).logits for one, row in zip((second, model, first), ids, strict=True)]
    )
    cache = paged(model, first=tmp_path / "first", second=tmp_path / "second")
    with PagedAdapters(model, cache, ["second", None, "first"]):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-3, rtol=0)
        with pytest.raises(kv.InvalidError, match="2 rows, and there are 3 tasks"):
            model(prompt(2, 3))
    with pytest.raises(kv.NotCachedError):
        PagedAdapters(model, cache, ["first", "absent"])
    assert cache.task("first").is_done


@pytest.mark.parametrize(
    ("kind", "targets", "options", "message"),
    [
        ("llama", ["q_proj"], {"use_dora": True}, "DoRA"),
        ("deepseek_v3", ["kv_b_proj"], {}, "kv_b_proj"),
        ("gpt_oss", [], {"target_parameters": ["mlp.experts.down_proj"]}, "moe_4h_to_h"),
    ],
)
def test_what_cannot_be_applied_is_refused(kind, targets, options, message, tmp_path):
    with_peft(build(kind), targets, tmp_path, **options)
    model = tiny(kind, "kvtools")
    cache = paged(model, task=tmp_path)
    with pytest.raises(kv.UnsupportedError, match=message), PagedAdapters(model, cache, "task"):
        model(prompt(1, 4), cache=PoolCache(cache.pool, model))
