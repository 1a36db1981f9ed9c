"""What libkv and transformers each take a model's cache to be, and whether they agree."""

import json
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from ..errors import MismatchError, UnsupportedError
from ..layout import Layout
from ..pool import Pool
from ..sequence import Sequence
from ..tensors import Dtype, Stream

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ATTENDING = ("attention", "mla")
LAYER_TYPES = (
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "conv",
    "linear_attention",
    "hybrid",
    "hybrid_sliding",
    "dummy",
)


def config_of(model: PreTrainedModel | PreTrainedConfig) -> dict[str, Any]:
    """Its config.json, with the dtype that the weights have now."""
    is_config = isinstance(model, PreTrainedConfig)
    config: dict[str, Any] = json.loads((model if is_config else model.config).to_json_string(use_diff=False))
    if not is_config:
        if model.dtype not in TORCH_DTYPES.values():
            raise UnsupportedError(f"the model is {model.dtype}, and must be float32, float16 or bfloat16")
        for part in (config, config.get("text_config") or {}):
            part["dtype"] = str(model.dtype).removeprefix("torch.")
    return config


def layout_of(model: PreTrainedModel | PreTrainedConfig, **changes: Any) -> Layout:
    """The layout of the model's cache. The keywords are those of Layout, such as `order` and `dtype`."""
    return Layout(config_of(model), keys="rotated", **changes)


def _shapes_in(layer: dict[str, Any]) -> dict[str, Any]:
    states = [
        {name: value for name, value in state.items() if name != "dtype"} for state in layer.get("states", ())
    ]
    return layer | ({"states": states} if states else {})


def check_layout(layout: Layout, model: PreTrainedModel) -> list[tuple[str, dict[str, Any]]]:
    """Returns transformers' type and settings for each layer."""
    if layout.ranks != 1:
        raise UnsupportedError(f"the pool has {layout.ranks} ranks, and the whole model must be on one")
    if layout.describe()["cache"].get("keys") == "raw":
        raise MismatchError("the pool's keys are raw, and transformers caches rotated ones")
    if model.config.is_encoder_decoder:
        raise UnsupportedError("the model is an encoder-decoder, and only decoders are supported")
    found, needed = layout.layers, layout_of(model).layers
    types = list(zip(*get_layer_types_and_kwargs(model.config.get_text_config(decoder=True)), strict=True))
    if not len(found) == len(needed) == len(types):
        raise MismatchError(f"the pool has {len(found)} layers, and the model {len(types)}")
    for index, (layer, own, (kind, settings)) in enumerate(zip(found, needed, types, strict=True)):
        if kind not in LAYER_TYPES or "indexer_dim" in own or "cross" in own:
            raise UnsupportedError(f"layer {index} is of a type that is not supported: {kind}, {own}")
        if _shapes_in(layer) != _shapes_in(own):
            raise MismatchError(f"layer {index} is {layer} in the pool, and {own} in the model")
        window = settings.get("sliding_window") or 0
        if layer["kind"] in ATTENDING and layer["window"] != window:
            raise MismatchError(
                f"layer {index} has a window of {layer['window']}, and in transformers {window}"
            )
    return types


def check_sequence(sequence: Sequence) -> int:
    """Returns its length."""
    info = sequence.info()
    if info.window or info.evicted:
        raise UnsupportedError(
            f"the sequence {sequence.id!r} has a window of its own, which transformers lacks"
        )
    return info.tokens


def stream_of(pool: Pool) -> Stream:
    return None if pool.gpu is None else int(torch.cuda.current_stream(pool.gpu).cuda_stream)


def refuse_gradients(*tensors: torch.Tensor) -> None:
    if any(tensor.requires_grad for tensor in tensors):
        raise UnsupportedError("gradients do not flow through a pool; run the model under torch.no_grad()")
