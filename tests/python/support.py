"""Small pools, random arrays and plain references for the tests of the package."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import kvtools as kv

LAYERS, HEADS, DIM = 2, 2, 16
STATE_SHAPE = (2, 3, 4)


def small_layout(**changes):
    fields = dict(layers=LAYERS, kv_heads=HEADS, head_dim=DIM, dtype="f32", tokens_per_block=4)
    return kv.Layout(**fields | changes)


def small_pool(tokens=256, rank=0, **changes):
    return kv.Pool(small_layout(**changes), device="cpu", tokens=tokens, rank=rank)


def recurrent_pool(**capacity):
    state = dict(zip(("heads", "rows", "dim"), STATE_SHAPE, strict=True), name="ssm", dtype="f32")
    cache = {"layers": [{"count": 1, "kind": "recurrent", "states": [state]}]}
    return kv.Pool(kv.Layout.from_descriptor({"kv": 1, "cache": cache}), device="cpu", **capacity)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def fill(pool, id, tokens, seed=0, **options):
    """A published sequence, and its contents as [layer, key or value, token, head, dim]."""
    contents = noise(LAYERS, 2, tokens, HEADS, DIM, seed=seed)
    sequence = pool.create(id, tokens, **options)
    for layer in range(LAYERS):
        sequence.append(layer, *contents[layer])
    sequence.publish()
    return sequence, contents


def contents_of(sequence):
    contents = np.empty((LAYERS, 2, sequence.tokens, HEADS, DIM), np.float32)
    for layer in range(LAYERS):
        sequence.read(layer, *contents[layer])
    return contents


def causal_attention(queries, keys, values):
    """The queries are those of the last tokens."""
    group = queries.shape[1] // keys.shape[1]
    scores = np.einsum("qhd,khd->hqk", queries, keys.repeat(group, 1)) / np.sqrt(keys.shape[-1])
    is_seen = np.tri(len(queries), len(keys), len(keys) - len(queries), dtype=bool)
    weights = np.where(is_seen, np.exp(scores), 0)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values.repeat(group, 1))


def tool(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout or "null")


def run_script(source, *runner):
    """In a new interpreter, which must end cleanly and quietly. Returns what it prints."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from support import *\n"
    command = [
        *runner,
        sys.executable,
        "-X",
        "faulthandler",
        "-W",
        "ignore",
        "-c",
        prelude + textwrap.dedent(source),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, ""), f"status {result.returncode}: {result.stderr}"
    return result.stdout


def example_in(page):
    """The source under the man page's EXAMPLES."""
    examples = (Path(__file__).parents[2] / "man" / page).read_text().partition(".Sh EXAMPLES")[2]
    return examples.partition(".Bd -literal -offset indent\n")[2].partition(".Ed\n")[0]
