"""Prefill and decode instances whose caches differ. The workers check every value that they would read."""

import random

import pytest
from known_values import VOCABULARY, continuation

NEW_TOKENS = 3
PACKED = dict(attention_backend="CPU_ATTN", block_size=32)
BY_CHANNEL = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}


def order(name):
    return {"VLLM_KV_CACHE_LAYOUT": name}


def over(transport):
    return dict(settings={"listen": "127.0.0.1:0", "transports": transport})


PAIRS = {
    "alike": ("llama", {}, {}),
    "TP 4 with copies of heads, to PP 2": (
        "llama",
        dict(tensor_parallel_size=4, environment=order("LBHNC")),
        dict(pipeline_parallel_size=2),
    ),
    "PP 3 to TP 2, and all else differs too": (
        "llama",
        dict(pipeline_parallel_size=3, attention_backend="FLEX_ATTENTION"),
        dict(tensor_parallel_size=2, environment=order("BLNHC"), block_size=48, dtype="float16"),
    ),
    "to fp8": ("llama", dict(environment=order("LHBNC")), dict(kv_cache_dtype="fp8", block_size=32)),
    "from fp8": (
        "llama",
        dict(kv_cache_dtype="fp8"),
        dict(environment=order("BHLNC"), async_scheduling=False),
    ),
    "from e5m2, for which Triton stores e4m3": ("llama", dict(kv_cache_dtype="fp8_e5m2"), {}),
    "a kernel's smaller blocks": ("llama", dict(block_size=64, additional_config={"kernel_block": 16}), {}),
    "over UCX": ("llama", over("ucx"), over("ucx") | dict(tensor_parallel_size=2)),
    "over TLS": ("llama", over("tls") | dict(tensor_parallel_size=2), over("tls")),
    "windows": ("windows", dict(tensor_parallel_size=2), dict(block_size=32, pipeline_parallel_size=2)),
    "layers with larger blocks": ("two block sizes", {}, dict(block_size=32, tensor_parallel_size=2)),
    "MLA": ("mla", dict(tensor_parallel_size=2), dict(block_size=64)),
    "states": ("recurrent", dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2)),
    "states by channel, without a prefix cache": (
        "recurrent",
        dict(environment=BY_CHANNEL, enable_prefix_caching=False),
        dict(environment=BY_CHANNEL, enable_prefix_caching=False, tensor_parallel_size=2),
    ),
    "packed blocks": ("llama", PACKED | dict(pipeline_parallel_size=2), PACKED),
    "packed windows": ("windows", PACKED, PACKED),
}


@pytest.mark.parametrize("case", PAIRS)
def test_decode_computes_only_the_last_token_of_a_prompt(case, start, seed):
    model, at_prefill, at_decode = PAIRS[case]
    prefill = start("prefill", "kv_producer", model, **at_prefill)
    decode = start("decode", "kv_consumer", model, **at_decode)
    if model == "two block sizes":
        assert (prefill.block_sizes(), decode.block_sizes()) == ({16, 32}, {32, 64})
    draw = random.Random(seed)
    lengths = [2, 16, 17, 33, 56, 57, 97, 300, *draw.sample(range(3, 400), 4)]
    prompts = {
        f"r{i}": [i, *draw.choices(range(VOCABULARY), k=length - 1)] for i, length in enumerate(lengths)
    }

    for id, prompt in prompts.items():
        decode.add(id, prompt, NEW_TOKENS, prefill.prefill(id, prompt))
    for id, prompt in prompts.items():
        assert decode.answer(id).tokens == continuation(prompt, NEW_TOKENS)
        assert decode.computed(id) == NEW_TOKENS
    prefill.await_empty()
    decode.await_empty()
