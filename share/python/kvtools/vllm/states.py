"""A recurrent layer's page as libkv's states, cut so that any TP gives the same geometry."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import UnsupportedError
from .attention import FLOATS

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec, MambaSpec

# A state has at most 1,024 heads, and vLLM's have one for each channel. Every usual TP divides this.
MOST_HEADS = 960
LONGEST_ROW = 8192


def _leaves(
    name: str, spec: KVCacheSpec, view: torch.Tensor
) -> Iterator[tuple[str, KVCacheSpec, torch.Tensor]]:
    if not hasattr(spec, "components"):
        yield name, spec, view
        return
    for part, inner in spec.split(view).items():
        yield from _leaves(f"{name}_{part}", spec.components[part], inner)


def _as_rows(view: torch.Tensor, heads: int) -> torch.Tensor:
    """From [blocks, channels, steps, values] to [blocks, rows, heads, dim]."""
    grouped = view.unflatten(1, (heads, -1))
    if view.shape[2] > 1 and view.stride(2) != view.shape[3]:  # each step has all channels
        return grouped.permute(0, 3, 1, 2, 4).view(len(view), view.shape[2], heads, -1)
    values = grouped[0, 0].numel()
    dim = values if values <= LONGEST_ROW else math.gcd(values, LONGEST_ROW)
    return grouped.view(len(view), heads, -1, dim).transpose(1, 2)


def split_states(
    config: VllmConfig, layer: str, spec: MambaSpec, page: torch.Tensor
) -> list[tuple[dict[str, Any], torch.Tensor]]:
    """The geometry and the array of each. One whose split vLLM does not declare moves only at equal TP."""
    tp = 1 if spec.tp_replicated else config.parallel_config.tensor_parallel_size
    states = []
    for (top, view), dtype in zip(spec.split(page).items(), spec.dtypes, strict=True):
        if dtype not in FLOATS:
            raise UnsupportedError(f"kv-tools does not take {layer}, which has a state in {dtype}")
        for name, leaf, part in _leaves(top, spec.components[top], view):
            shards = min(tp, leaf.max_tp_shards or tp)
            heads = math.gcd(leaf.max_tp_shards or shards * part.shape[1], MOST_HEADS)
            if heads % shards:
                raise UnsupportedError(f"kv-tools cannot split the state {name} of {layer} over {tp} ranks")
            rows = _as_rows(part.view(dtype), heads // shards)
            shape = {"heads": heads, "rows": rows.shape[1], "dim": rows.shape[3]}
            states.append(({"name": name.lower(), "dtype": FLOATS[dtype], **shape}, rows))
    return states
