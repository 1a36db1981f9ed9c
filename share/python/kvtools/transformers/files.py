"""Between a DynamicCache and the exchange file of kv-exchange(5)."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import DynamicCache, PreTrainedModel

from ..client import Client
from ..descriptors import describe_file
from ..errors import InvalidError, MismatchError, UnsupportedError
from ..layout import state_layer
from ..pool import Pool
from ..sequence import Sequence
from ..server import Server
from .geometry import ATTENDING, check_layout, check_sequence, layout_of
from .states import States


def _attended_rows(index: int, layer: Any, geometry: dict[str, Any], tokens: int) -> dict[str, torch.Tensor]:
    """[batch, heads, tokens, dim] by the file's names, without left padding."""
    if geometry["kind"] == "mla":
        arrays = {"latent": torch.cat([layer.keys, layer.values], dim=-1)}
    else:
        arrays = {"key": layer.keys, "value": layer.values}
    for name, array in arrays.items():
        dim = geometry.get("value_dim", geometry["head_dim"]) if name == "value" else geometry["head_dim"]
        if (array.shape[1], array.shape[3]) != (geometry["kv_heads"], dim):
            needed = f"[batch, {geometry['kv_heads']}, tokens, {dim}]"
            raise MismatchError(f"the {name} of layer {index} is {list(array.shape)}, and must be {needed}")
    return {name: array[:, :, -tokens:] for name, array in arrays.items()}


def _collect(cache: DynamicCache, model: PreTrainedModel, tokens: int) -> dict[str, torch.Tensor]:
    layout = layout_of(model)
    tensors = {}
    for index, (geometry, (_, settings)) in enumerate(
        zip(layout.layers, check_layout(layout, model), strict=True)
    ):
        if geometry["kind"] in ATTENDING:
            rows = _attended_rows(index, cache.layers[index], geometry, tokens)
            tensors.update({f"layers.{index}.{name}": array for name, array in rows.items()})
        if "states" in geometry:
            states = States(index, geometry["states"], settings.get("number_of_states", 1))
            sections = zip(states.names, states.take(cache.layers[index]), strict=True)
            tensors.update({f"layers.{index}.state.{name}": section for name, section in sections})
    return tensors


def save_cache(
    cache: DynamicCache,
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    *,
    row: int | None = None,
    padding: int = 0,
    token_ids: Iterable[int] | None = None,
    model_id: str | None = None,
    adapter: str | None = None,
) -> None:
    """Writes one `row` of the batch, without its first `padding` columns. The file appears when complete."""
    if not isinstance(cache, DynamicCache):
        raise InvalidError(f"cache is a {type(cache).__name__}; a pool's sequence goes by Client.export_file")
    tokens = int(cache.get_seq_length()) - padding
    if padding < 0 or tokens <= 0:
        raise InvalidError(f"the cache has {tokens + padding} columns, and padding is {padding}")
    batched = _collect(cache, model, tokens)
    rows = len(next(iter(batched.values())))
    if row not in range(rows) and (row is not None or rows > 1):
        raise InvalidError(f"row is {row}, and must choose one of the cache's {rows}")
    tensors = {name: tensor[row or 0].detach().cpu().contiguous().clone() for name, tensor in batched.items()}
    if token_ids is not None:
        tensors["tokens"] = torch.tensor([int(id) for id in token_ids])
        if len(tensors["tokens"]) != tokens:
            raise InvalidError(f"token_ids has {len(tensors['tokens'])} ids, and the row has {tokens} tokens")

    layers = json.dumps(layout_of(model).describe()["cache"]["layers"])
    metadata = {"kv": "1", "tokens": str(tokens), "keys": "rotated", "layers": layers}
    metadata |= {name: value for name, value in (("model_id", model_id), ("adapter", adapter)) if value}
    unfinished = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        safetensors.torch.save_file(tensors, unfinished, metadata)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _fill_rows(
    layer: Any, sequence: Sequence, index: int, geometry: dict[str, Any], model: PreTrainedModel
) -> None:
    tokens = sequence.tokens
    kept = min(tokens, geometry["window"] - 1) if geometry["window"] else tokens
    dims = [geometry["head_dim"], geometry.get("value_dim", geometry["head_dim"])][
        : 1 + (geometry["kind"] != "mla")
    ]
    arrays = [torch.empty((1, geometry["kv_heads"], kept, dim), dtype=model.dtype) for dim in dims]
    sequence.read(index, *(array[0].transpose(0, 1) for array in arrays), first_token=tokens - kept)
    if geometry["kind"] == "mla":
        arrays = list(
            arrays[0].tensor_split([model.config.get_text_config(decoder=True).kv_lora_rank], dim=-1)
        )
    layer.update(*(array.to(model.device) for array in arrays))
    if geometry["window"]:
        layer.cumulative_length = tokens


def _fill_states(
    layer: Any, sequence: Sequence, index: int, geometry: dict[str, Any], model: PreTrainedModel
) -> None:
    states = States(index, geometry["states"], layer.number_of_states)
    sections = states.allocate(1, "cpu")
    for number, section in enumerate(sections):
        sequence.read(state_layer(index, number), section[0].transpose(0, 1))
    states.put(layer, [section.to(model.device) for section in sections], model.dtype)
    layer.cumulative_length_linear = torch.tensor(sequence.tokens, device=model.device)


def load_cache(
    path: str | os.PathLike[str], model: PreTrainedModel, *, lossy: bool = False, model_id: str | None = None
) -> DynamicCache:
    """Reads an exchange file, or an archive of one sequence. `lossy` allows narrowing to the model's dtype.

    It goes through a pool of its own, so that libkv checks the digest and the geometry, and applies scales.
    """
    layout = layout_of(model, model_id=model_id)
    check_layout(layout, model)
    about = describe_file(path).get("seq")
    if about is None:
        raise InvalidError(f"{path} holds a whole pool, and a cache takes one sequence")
    if about.get("first_position"):
        raise UnsupportedError(f"{path} starts at the position {about['first_position']}, and a cache at 0")

    cache, name = DynamicCache(config=model.config), f"load-{uuid.uuid4().hex[:16]}"
    with Pool(layout, device="cpu", tokens=max(about["tokens"], 1), sequences=1) as pool:
        with Server(pool, name), Client(name) as client:
            sequence = pool[client.import_file(path, lossy=lossy)["seq"]["id"]]
        if not check_sequence(sequence):
            return cache
        for index, geometry in enumerate(layout.layers):
            if geometry["kind"] in ATTENDING:
                _fill_rows(cache.layers[index], sequence, index, geometry, model)
            if "states" in geometry:
                _fill_states(cache.layers[index], sequence, index, geometry, model)
    return cache
