"""PoolCache, under the model's own attention and under libkv's, against a DynamicCache."""

import copy
import gc

import pytest
import torch
from tiny_models import CONFIGS, MAIN, WINDOW, assert_same, build, generate, prompt, tiny

import kvtools as kv
from kvtools.transformers import PoolCache, layout_of

both_attentions = pytest.mark.parametrize("attention", ["eager", "kvtools"])


def pool_for(model, tokens=1024, history=0, **changes):
    layout = layout_of(model, tokens_per_block=4, **changes)
    return kv.Pool(layout, device="cpu", tokens=tokens, sequences=16, history=history)


def padded_batch():
    ids = prompt(3, 21)
    ids[1, :5] = ids[2, :18] = 0
    return ids


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@both_attentions
@pytest.mark.parametrize("kind", CONFIGS)
def test_generate_on_a_padded_batch(kind, attention):
    model = tiny(kind, attention)
    pool = pool_for(model)
    cache = PoolCache(pool, model)
    assert_same(generate(model, padded_batch(), cache=cache), generate(tiny(kind), padded_batch()))
    assert [sequence.tokens for sequence in cache.sequences] == [26, 21, 8]
    del cache
    gc.collect()
    assert pool.info().is_empty


@both_attentions
@pytest.mark.parametrize("kind", MAIN)
def test_beams_are_forks(kind, attention):
    model, ids = tiny(kind, attention), padded_batch()[:2]
    pool = pool_for(model)
    cache = PoolCache(pool, model)
    assert_same(generate(model, ids, cache=cache, num_beams=3), generate(tiny(kind), ids, num_beams=3))
    assert pool.info().sequences == 6
    cache.reset()
    assert pool.info().is_empty


@both_attentions
@pytest.mark.parametrize("kind", MAIN)
def test_plain_calls_in_chunks_with_a_crop(kind, attention):
    model, ids = tiny(kind, attention), prompt(2, 30)
    expected, cache = tiny(kind)(ids).logits, PoolCache(pool_for(model, history=5), model)
    assert_close(model(ids[:, :13], cache=cache).logits, expected[:, :13])
    assert_close(model(ids[:, 13:20], cache=cache).logits, expected[:, 13:20])
    model(prompt(2, 4, seed=1), cache=cache)
    cache.crop(-4)
    assert_close(model(ids[:, 20:], cache=cache).logits, expected[:, 20:])


@both_attentions
@pytest.mark.parametrize("kind", MAIN)
def test_a_chunk_in_which_a_row_has_only_padding(kind, attention):
    model = tiny(kind, attention)
    found = generate(model, padded_batch(), cache=PoolCache(pool_for(model), model), prefill_chunk_size=8)
    assert_same(found, generate(tiny(kind), padded_batch()))


@both_attentions
@pytest.mark.parametrize("kind", MAIN)
def test_sequences_of_different_lengths_are_continued_together(kind, attention):
    model, ids = tiny(kind, attention), padded_batch()[:2]
    pool = pool_for(model)
    model(ids[:1, :-1], cache=PoolCache(pool, model, "long"))
    model(ids[1:, 5:-1], cache=PoolCache(pool, model, "short"))
    cache = PoolCache(pool, model, ["long", "short"])
    assert torch.equal(cache.attention_mask, (ids[:, :-1] != 0).long())
    assert_same(generate(model, ids, cache=cache), generate(tiny(kind), ids))


@pytest.mark.parametrize(("kind", "attention"), [("llama", "kvtools"), ("gemma3_text", "eager")])
def test_padding_between_turns(kind, attention):
    model, ids = tiny(kind, attention), prompt(2, 20)
    ids[1, 9:14] = 0
    mask, cache = (ids != 0).long(), PoolCache(pool_for(model), model)
    model(ids[:, :14], attention_mask=mask[:, :14], cache=cache)
    expected = tiny(kind)(ids, attention_mask=mask).logits[:, 14:]
    assert_close(model(ids[:, 14:], attention_mask=mask, cache=cache).logits, expected)


@both_attentions
def test_assisted_decoding_crops_a_window(attention):
    model, ids = tiny("gemma3_text", attention), prompt(1, 6).repeat(1, 3)
    cache = PoolCache(pool_for(model, history=4), model)
    found = generate(model, ids, cache=cache, prompt_lookup_num_tokens=3)
    assert_same(found, generate(tiny("gemma3_text"), ids))


def test_a_copy_shares_the_prompts_pages():
    model, ids = tiny("llama", "kvtools"), prompt(1, 17)
    pool = pool_for(model)
    cache = PoolCache(pool, model)
    model(ids[:, :16], cache=cache)
    used = pool.info().pages_used
    twin = copy.deepcopy(cache)
    twin.batch_repeat_interleave(2)
    assert pool.info().pages_used == used
    assert_same(generate(model, ids, cache=twin, num_beams=2), generate(tiny("llama"), ids, num_beams=2))
    assert_same(generate(model, ids, cache=cache), generate(tiny("llama"), ids))


@both_attentions
@pytest.mark.parametrize(("weights", "pages"), [(torch.bfloat16, None), (torch.float32, "int8")])
@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_narrow_dtypes_stay_near(kind, attention, weights, pages):
    model, ids = build(kind, attention).to(weights), prompt(1, 20)
    cache = PoolCache(pool_for(model, dtype=pages), model)
    model(ids[:, :15], cache=cache)
    found, expected = model(ids[:, 15:], cache=cache).logits.float(), tiny(kind)(ids).logits[:, 15:]
    assert 0 < (found - expected).norm() / expected.norm() < 0.15


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_call_that_raises_changes_nothing(failure):
    def fail(*_):
        raise failure

    model, ids = tiny("qwen3_next", "kvtools"), prompt(1, 12)
    cache = PoolCache(pool_for(model), model)
    model(ids[:, :7], cache=cache)
    with model.model.layers[3].register_forward_hook(fail), pytest.raises(failure):
        model(prompt(1, 3, seed=1), cache=cache)
    assert_close(model(ids[:, 7:], cache=cache).logits, tiny("qwen3_next")(ids).logits[:, 7:])


def test_a_crop_that_one_row_cannot_take_changes_none():
    model, ids = tiny("gemma3_text"), prompt(2, 3 * WINDOW)
    ids[0, :-5] = 0
    cache = PoolCache(pool_for(model), model)
    model(ids, attention_mask=ids != 0, cache=cache)
    with pytest.raises(kv.ExpiredError):
        cache.crop(-4)
    assert [sequence.tokens for sequence in cache.sequences] == [5, 3 * WINDOW]


def with_gradients(model, cache):
    with torch.enable_grad():
        model(prompt(1, 2), cache=cache)


def after_a_pop(model, cache):
    cache.sequences[0].pop(1)
    model(prompt(1, 1), cache=cache)


def calling(**options):
    return lambda model, cache: model(prompt(1, 2), **dict(cache=cache) | options)


REFUSALS = [
    ("llama", with_gradients, "no_grad"),
    ("llama", after_a_pop, "has 3 tokens, and the cache left it with 4"),
    ("llama", calling(cache=None), "needs a PoolCache"),
    ("llama", calling(attention_mask=torch.ones(1, 2)), r"attention_mask has the shape \[1, 2\]"),
    ("llama", calling(attention_mask=torch.tensor([[0, 1, 1, 1, 1, 1]])), "must begin with the cache's"),
    ("llama", calling(attention_mask=torch.zeros(1, 1, 2, 6)), "attention_mask of 4 axes"),
    ("llama", calling(output_attentions=True), "output_attentions"),
    ("llama", calling(is_causal=False), "causal"),
    ("llama", calling(position_bias=torch.zeros(1)), "position_bias"),
    ("llama", lambda model, cache: model(prompt(2, 2), cache=cache), "2 rows, and the cache 1"),
    ("llama", lambda model, cache: tiny("llama")(prompt(1, 1), cache=cache), "model"),
    ("llama", lambda model, cache: model(prompt(1, 2000), cache=cache), "pages|pool"),
    ("llama", lambda model, cache: cache.crop(2), "negative"),
    ("gemma3_text", calling(attention_mask=torch.tensor([[1, 1, 1, 1, 0, 1]])), "padding between"),
    (
        "qwen3_next",
        lambda model, cache: generate(model, prompt(1, 6), cache=cache, prompt_lookup_num_tokens=2),
        "assisted",
    ),
]


@pytest.mark.parametrize(("kind", "misuse", "message"), REFUSALS)
def test_what_cannot_be_done_is_refused_by_name(kind, misuse, message):
    model = tiny(kind, "kvtools")
    cache = PoolCache(pool_for(model), model)
    model(prompt(1, 4), cache=cache)
    with pytest.raises(kv.Error, match=message):
        misuse(model, cache)
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 8}, "layer 0 is"),
        ({"layers": 2}, "2 layers"),
        ({"tp": 2}, "2 ranks"),
        ({"keys": "raw"}, "raw"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused(changes, message):
    pool = kv.Pool(kv.Layout(base=layout_of(tiny("llama")), **changes), device="cpu", tokens=32)
    with pytest.raises(kv.Error, match=message):
        PoolCache(pool, tiny("llama"))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("diffllama", {}, "DiffLlamaAttention changes the keys or values"),
        ("moshi", {"sliding_window": WINDOW, "ffn_dim": 96}, "none of the model's masks"),
        ("llama4_text", {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 96}, "chunked_attention"),
    ],
)
def test_a_model_that_attends_in_its_own_way_is_refused(kind, changes, message):
    model = build(kind, "kvtools", **changes)
    with pytest.raises(kv.UnsupportedError, match=message):
        model(prompt(1, 4), cache=PoolCache(pool_for(model), model))
