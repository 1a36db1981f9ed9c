"""libkv's attention as one of transformers' implementations. It reads a PoolCache's pages where they lie."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ..attention import Attention, merge_attention
from ..errors import InvalidError, UnsupportedError
from . import forward
from .forward import Forward

ATTENTION = "kvtools"

# Tensors that models pass along, and that have no bearing on the scores.
HARMLESS = ("position_ids", "cache_position", "token_type_ids", "input_ids", "num_items_in_batch")


def _check_mask(
    mask_function: Callable[..., object],
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> None:
    """No mask is built. transformers clears allow_is_causal_skip whenever it lays anything over its own."""
    if not allow_is_causal_skip or (local_size is None and mask_function is not causal_mask_function):
        raise UnsupportedError("libkv's attention is causal, and the model asks for another mask")
    if (call := forward.current.get()) is not None:
        call.masked_windows.add(local_size or 0)


def _refuse_extras(module: torch.nn.Module, mask: object, dropout: float, others: dict[str, Any]) -> None:
    is_causal = others.get("is_causal")
    extras = {
        "attention_mask of 4 axes": mask is not None,
        "dropout": dropout != 0,
        "bidirectional form": not (getattr(module, "is_causal", True) if is_causal is None else is_causal),
        **{name: isinstance(value, torch.Tensor) for name, value in others.items() if name not in HARMLESS},
    }
    for name, is_asked_for in extras.items():
        if is_asked_for:
            raise UnsupportedError(f"libkv's attention has no {name}; use the model's own")


def _find_layer(call: Forward, module: torch.nn.Module, key: torch.Tensor, value: torch.Tensor) -> int | None:
    """That of another module, where layers share keys and values."""
    for layer in (getattr(module, "layer_idx", None), *call.given):
        given = call.given.get(layer)  # type: ignore[arg-type]
        if given is not None and given[0] is key and given[1] is value:
            return layer
    return None


def _up_projections(
    module: Any, latent: torch.Tensor, key: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """MLA's maps from a latent to each head's key and value, as [heads, dim, latent]."""
    linear = module.kv_b_proj
    if type(linear) is not torch.nn.Linear or linear.bias is not None or linear._forward_hooks:
        raise UnsupportedError(
            "libkv's attention absorbs kv_b_proj, which must be plain and without an adapter"
        )
    weight = linear.weight.detach().view(key.shape[1], -1, latent.shape[-1])
    to_key, to_value = weight.tensor_split([module.qk_nope_head_dim], dim=1)
    return to_key, to_value


def _attend_latents(
    call: Forward,
    attention: Attention,
    module: Any,
    queries: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    """The call's own tokens as the model has expanded them, merged with the earlier ones as latents."""
    to_key, to_value = _up_projections(module, call.given[module.layer_idx][0], key)
    output = queries.new_empty((*queries.shape[:2], value.shape[-1]))
    sums = queries.new_empty((2, *queries.shape[:2]), dtype=torch.float32)
    attention.chunk(queries, call.pack(key), call.pack(value), output, lse=sums[0])
    if call.batch.columns:
        plain, rotary = queries.tensor_split([to_key.shape[1]], dim=-1)
        absorbed = torch.cat([torch.einsum("thd,hdl->thl", plain, to_key), rotary], dim=-1)
        latents = queries.new_empty((*queries.shape[:2], to_key.shape[-1]))
        attention.past(absorbed, latents, lse=sums[1])
        earlier = torch.einsum("thl,hdl->thd", latents, to_value).contiguous()
        merge_attention(call.batch.pool, output, sums[0], earlier, sums[1], stream=call.stream)
    return output


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    call = forward.current.get()
    if call is None or not call.reads_pages:
        raise InvalidError(f'attn_implementation="{ATTENTION}" needs a PoolCache as the `cache` of each call')
    _refuse_extras(module, attention_mask, dropout, others)
    layer, own = _find_layer(call, module, key, value), getattr(module, "layer_idx", None)
    is_mla = (
        layer is None and own in call.given and hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
    )
    layer = own if is_mla else layer
    if layer is None:
        raise UnsupportedError(f"{type(module).__name__} changes the keys or values that its cache gives it")

    window = call.batch.windows[layer]
    if window not in call.masked_windows:
        raise UnsupportedError(f"layer {layer} has a window of {window}, which none of the model's masks has")

    queries = call.pack(query)
    sinks = None if s_aux is None else s_aux.detach().float()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if is_mla and sinks is not None:
        raise UnsupportedError("libkv's attention has no sinks for MLA; use the model's own")
    attention = Attention(call.step, layer, scale=scale, soft_cap=softcap, sink_logits=sinks)
    if is_mla:
        output = _attend_latents(call, attention, module, queries, key, value)
    else:
        output = queries.new_empty((*queries.shape[:2], value.shape[-1]))
        attention.pages(queries, output)
    call.attended.add(layer)
    return call.unpack(output), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _check_mask)
