"""What the two engine processes of test_handoff.py run. Each holds and serves its own pool."""

import torch
from tiny_models import CONFIGS, build, generate
from transformers import AutoModelForCausalLM

import kvtools as kv
from kvtools.transformers import PoolCache, layout_of

model = pool = server = None


def load(name, attention):
    if name in CONFIGS:
        return build(name, attention)
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    ).eval()


def start(name, role, **layout):
    global model, pool, server
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = load(name, "kvtools")
    pool = kv.Pool(layout_of(model, **layout), device="cpu", tokens=512)
    server = kv.Server(pool, role, listen="127.0.0.1:0")
    return pool.layout


def stop():
    pool.close()


def prefill(ids):
    model(torch.tensor(ids), cache=PoolCache(pool, model, "prompt"), logits_to_keep=1)
    pool["prompt"].publish()


def decode(ids, attention):
    """Continues a fork of what has arrived."""
    model.set_attn_implementation(attention)
    cache = PoolCache(pool, model, pool["prompt"].fork(attention).id)
    assert cache.get_seq_length() == len(ids[0]) - 1
    ids = torch.tensor(ids)
    result = generate(model, ids, cache=cache, attention_mask=torch.ones_like(ids))
    pool[attention].remove()
    return [part.numpy() for part in result]
