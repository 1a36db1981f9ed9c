"""A worker's KV tensors as one rank of an adopted pool."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ..adopt import LayerArrays
from ..errors import UnsupportedError
from ..layout import Layout, state_layer
from . import ranks
from .attention import AttentionCache, Storage
from .paging import is_recurrent, window_of
from .states import split_states

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

BLOCK_WITHOUT_ATTENTION = 16  # which only has to be valid


@dataclass(frozen=True)
class Geometry:
    layout: Layout
    arrays: dict[int, LayerArrays]
    is_packed: bool


@dataclass(frozen=True)
class _Format:
    """What all layers of all stages have in common."""

    dtype: str
    block: int
    packing: str  # unless strides describe the bytes, all that the other side must have alike


def _agree_on_format(config: VllmConfig, storages: set[Storage]) -> _Format:
    storages = set().union(*ranks.gather_stages(storages))
    dtypes = {storage.dtype for storage in storages}
    block = math.gcd(*(storage.block for storage in storages)) or BLOCK_WITHOUT_ATTENTION
    if len(dtypes) <= 1 and all(storage.is_plain for storage in storages):
        return _Format(dtypes.pop() if dtypes else "bf16", block, "")
    kinds = " and ".join(sorted({f"{storage.backend} in {storage.dtype}" for storage in storages}))
    if any(storage.block != block or storage.parts > 1 for storage in storages):
        raise UnsupportedError(f"kv-tools moves only whole blocks of {kinds}, which must all have one size")
    order = config.cache_config.get_resolved_kv_cache_layout().name
    tp = config.parallel_config.tensor_parallel_size
    return _Format("bf16", block, f" packed by {kinds}, {order}, blocks of {block}, TP {tp}")


def _in_model_order(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _describe_model(config: VllmConfig, shared: _Format, stages: list[dict[str, dict[str, Any]]]) -> Layout:
    names = [name for stage in stages for name in stage]
    if names != sorted(names, key=_in_model_order):
        raise UnsupportedError("kv-tools needs pipeline stages that follow the order of their layers' names")
    if not all(stages):
        raise UnsupportedError("kv-tools needs a layer with a cache in every pipeline stage")
    model = PurePath(config.model_config.served_model_name).name  # hosts keep a model in different folders
    cache = {
        "model_id": model[-100:] + shared.packing,
        "keys": "rotated",
        "dtype": shared.dtype,
        "tokens_per_block": shared.block,
        "layers": [layer for stage in stages for layer in stage.values()],
        "parallel": {
            "tp": config.parallel_config.tensor_parallel_size,
            "pp": len(stages),
            "layers_per_pp": [len(stage) for stage in stages],
        },
    }
    return Layout.from_descriptor({"kv": 1, "cache": cache})


def survey(config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> Geometry:
    """All ranks call this together. Each owner of a cache becomes a layer, and each group a table."""
    owned = {name for tensor in cache.kv_cache_tensors for name in tensor.layers}
    groups = cache.kv_cache_groups
    tables = {
        name: table for table, group in enumerate(groups) for name in group.layer_names if name in owned
    }
    attending = {
        name: AttentionCache(config, name, groups[table], tensors[name])
        for name, table in tables.items()
        if not is_recurrent(groups[table])
    }
    shared = _agree_on_format(config, {layer.storage for layer in attending.values()})
    is_packed = bool(shared.packing)

    described: dict[str, dict[str, Any]] = {}
    arrays: dict[str, list[LayerArrays]] = {}
    for name in sorted(tables, key=_in_model_order):
        table, group = tables[name], groups[tables[name]]
        if name in attending:
            shape, roles = (
                attending[name].as_bytes() if is_packed else attending[name].as_values(shared.block)
            )
            described[name] = shape | {"window": window_of(group, is_packed)}
            arrays[name] = [LayerArrays(**roles, table=table)]
        else:
            states = split_states(config, name, group.kv_cache_specs[name], tensors[name])
            described[name] = {"kind": "recurrent", "states": [shape for shape, _ in states]}
            arrays[name] = [LayerArrays(view, table=table) for _, view in states]

    stages = ranks.gather_stages(described)
    numbers = {name: number for number, name in enumerate(name for stage in stages for name in stage)}
    by_layer = {
        numbers[name] if name in attending else state_layer(numbers[name], index): one
        for name, layer in arrays.items()
        for index, one in enumerate(layer)
    }
    return Geometry(_describe_model(config, shared, stages), by_layer, is_packed)
