"""A layer's recurrent states, between the tensors of transformers and the sections of kv-layout(7)."""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from ..errors import MismatchError, UnsupportedError
from .geometry import TORCH_DTYPES

FAMILIES = (
    ("conv",),
    ("conv", "ssm"),
    ("conv_x", "conv_b", "conv_c", "ssm"),
    ("conv_q", "conv_k", "conv_v", "recurrent"),
)


class States:
    """The sections are a list of [batch, heads, rows, dim], in the layout's order."""

    def __init__(self, index: int, states: list[dict[str, Any]], convolutions: int) -> None:
        self._index = index
        self.names = tuple(state["name"] for state in states)
        self._shapes = [(state.get("heads", 1), state.get("rows", 1), state["dim"]) for state in states]
        self._dtypes = [TORCH_DTYPES[state["dtype"]] for state in states]
        self._channels = [
            heads * rows for heads, rows, _ in self._shapes[: sum("conv" in n for n in self.names)]
        ]
        if self.names not in FAMILIES or convolutions not in (1, len(self._channels)):
            raise UnsupportedError(
                f"layer {index} has states that are not supported: {', '.join(self.names)}"
            )
        self._convolutions = convolutions

    def allocate(self, batch: int, device: torch.device | str) -> list[torch.Tensor]:
        pairs = zip(self._shapes, self._dtypes, strict=True)
        return [torch.empty((batch, *shape), dtype=dtype, device=device) for shape, dtype in pairs]

    def _recurrent_shape(self) -> tuple[int, ...]:
        heads, rows, dim = self._shapes[-1]
        return (heads * rows, dim) if self.names == ("conv", "ssm") else (heads, rows, dim)

    def put(self, layer: LinearAttentionLayer, sections: list[torch.Tensor], dtype: torch.dtype) -> None:
        """Into a layer that holds nothing yet. Convolutions get the model's `dtype`."""
        parts = [section.flatten(1, 2).to(dtype) for section in sections[: len(self._channels)]]
        for index, inputs in enumerate(parts if self._convolutions > 1 else [torch.cat(parts, dim=1)]):
            layer.conv_states[index], layer.conv_kernel_size[index] = inputs, inputs.shape[-1]
            layer.is_conv_states_initialized[index] = layer.has_previous_state[index] = True
        if len(sections) > len(parts):
            layer.recurrent_states[0] = sections[-1].view(-1, *self._recurrent_shape())
            layer.is_recurrent_states_initialized[0] = True
        layer.dtype, layer.device = dtype, sections[0].device

    def take(self, layer: LinearAttentionLayer) -> list[torch.Tensor]:
        width = self._shapes[0][2]
        widths = self._channels if self._convolutions > 1 else [sum(self._channels)]
        inputs = [
            self._checked("convolution", layer.conv_states[i], (n, width)) for i, n in enumerate(widths)
        ]
        sections = inputs if self._convolutions > 1 else list(inputs[0].split(self._channels, dim=1))
        if len(self.names) > len(sections):
            sections.append(self._checked("recurrent", layer.recurrent_states[0], self._recurrent_shape()))
        parts = zip(sections, self._shapes, self._dtypes, strict=True)
        return [section.reshape(-1, *shape).to(dtype).contiguous() for section, shape, dtype in parts]

    def _checked(self, kind: str, state: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
        if state is None or state.shape[1:] != shape:
            found = "missing" if state is None else list(state.shape[1:])
            raise MismatchError(
                f"the {kind} state of layer {self._index} is {found}, and must be {list(shape)}"
            )
        return state
