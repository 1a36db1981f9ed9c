"""PyTorch's tensors, in the dtypes that NumPy lacks and in the states that only PyTorch has."""

import pytest
import torch
from support import DIM, HEADS, small_pool
from tiny_models import prompt, tiny

import kvtools as kv

SHAPE = (4, HEADS, DIM)
DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@pytest.mark.parametrize(
    "export", [lambda tensor: tensor, torch.utils.dlpack.to_dlpack], ids=["tensor", "capsule"]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_narrow_dtypes_pass_both_ways_without_a_copy(dtype, export):
    pool = small_pool(dtype=dtype)
    sequence, rows = pool.create("s", 4), torch.linspace(-3, 3, 256).view(2, *SHAPE).to(DTYPES[dtype])
    scales = {name: torch.ones(4, HEADS, 1) for name in ("key_scale", "value_scale") if "fp8" in dtype}
    sequence.append(0, export(rows[0]), export(rows[1]), **scales)
    plane = pool.plane(0, kv.Role.VALUE)
    values = torch.from_dlpack(plane)
    assert (values.dtype, values.data_ptr()) == (DTYPES[dtype], plane.address)
    page = values[sequence.pages(0).pages[0]]
    del plane, values
    pool.close()
    assert torch.equal(page.float(), rows[1].float())


FAULTS = {
    "gradient": lambda: torch.zeros(SHAPE, requires_grad=True),
    "meta": lambda: torch.zeros(SHAPE, device="meta"),
    "layout": lambda: torch.zeros(SHAPE).to_sparse(),
    "negation": lambda: torch.zeros(SHAPE, dtype=torch.complex64).conj().imag,
    "dtype f64": lambda: torch.zeros(SHAPE, dtype=torch.float64),
    "dtype": lambda: torch.zeros(SHAPE, dtype=torch.float8_e4m3fnuz),
    "overlap": lambda: torch.zeros(1, HEADS, DIM).expand(SHAPE),
    "contiguous": lambda: torch.zeros(4, DIM, HEADS).transpose(1, 2),
    "shape": lambda: torch.zeros(1, *SHAPE),
    "no memory": lambda: emptied(torch.zeros(SHAPE)),
}


def emptied(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named(fault):
    with torch.enable_grad(), pytest.raises(kv.InvalidError, match=f"^value .*{fault}"):
        small_pool().create("s", 4).append(0, torch.zeros(SHAPE), FAULTS[fault]())


def test_libkv_rotates_as_llama3_does():
    model, tokens = tiny("llama"), 50
    config, own = model.config.rope_parameters, model.model.layers[0].self_attn
    hidden = model.model.embed_tokens(prompt(1, tokens)) * 8
    mask = torch.full((tokens, tokens), -torch.inf).triu(1)
    expected, _ = own(hidden, model.model.rotary_emb(hidden, torch.arange(tokens)[None]), mask)

    pool = small_pool(layers=1)
    factors = {name: config[name] for name in ("factor", "low_freq_factor", "high_freq_factor")}
    rope = kv.Rope(pool, DIM, theta=config["rope_theta"], scaling="llama3", original_length=32, **factors)
    queries, keys, values = (
        part(hidden).view(tokens, -1, DIM) for part in (own.q_proj, own.k_proj, own.v_proj)
    )
    with kv.Step(pool, attention=True).begin([pool.create("s").id], [tokens]) as step:
        kv.Attention(step, 0, rope=rope).fused(queries, keys, values, queries)
    torch.testing.assert_close(own.o_proj(queries.flatten(1)), expected[0], atol=1e-4, rtol=0)
