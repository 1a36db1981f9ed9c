"""One call of a model as one pass of a Step. The batch's real tokens are packed, row after row."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

from ..errors import InvalidError, UnsupportedError
from ..step import Step
from .batch import Batch
from .geometry import refuse_gradients, stream_of

current: contextvars.ContextVar[Forward | None] = contextvars.ContextVar("kvtools_forward", default=None)


def find_real_tokens(batch: Batch, mask: Any, columns: int, attends: bool) -> torch.Tensor:
    """Of the call's own columns. Any mask but one of [batch, all columns] is left to the model."""
    rows = len(batch.sequences)
    if mask is not None and (not isinstance(mask, torch.Tensor) or mask.ndim != 2):
        return torch.ones((rows, columns), dtype=torch.bool)
    shape = (rows, batch.columns + columns)
    is_real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.to("cpu", torch.bool)
    if is_real.shape != shape:
        raise InvalidError(
            f"attention_mask has the shape {list(is_real.shape)}, and needs {list(shape)} "
            f"for {batch.columns} cached columns and {columns} new ones"
        )
    if attends and not torch.equal(is_real[:, : batch.columns], batch.is_real):
        raise InvalidError("attention_mask must begin with the cache's own attention_mask")
    return is_real[:, batch.columns :]


class Forward:
    def __init__(self, batch: Batch, step: Step, is_real: torch.Tensor, reads_pages: bool) -> None:
        self.batch, self.step, self.reads_pages = batch, step, reads_pages
        self.stream = stream_of(batch.pool)
        self._is_real = is_real
        self._past_lengths = batch.lengths()
        lengths = is_real.sum(1).tolist()
        self.rows = [row for row, length in enumerate(lengths) if length]
        self._places = None if is_real.all() else is_real.flatten().nonzero()[:, 0].to(batch.pool.device)

        # For libkv's attention: what the cache has given the model, by which the layer is known again.
        self.given: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.attended: set[int] = set()
        self.masked_windows: set[int] = set()  # of the masks that the model has asked for; 0 for none
        if not self.rows:
            raise InvalidError("attention_mask leaves this call no token")
        step.begin([batch.sequences[row].id for row in self.rows], filter(None, lengths), stream=self.stream)

    def has_holes(self) -> bool:
        """Whether there is padding between any row's tokens."""
        is_real = torch.cat([self.batch.is_real, self._is_real], dim=1)
        starts = is_real[:, 0].long() + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
        return bool((starts > 1).any())

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        """From [batch, heads, columns, dim] to [tokens, heads, dim]."""
        refuse_gradients(states)
        if states.ndim != 4 or (states.shape[0], states.shape[2]) != self._is_real.shape:
            rows, columns = self._is_real.shape
            raise InvalidError(
                f"the model gave {list(states.shape)}, and not [{rows}, heads, {columns}, dim]"
            )
        packed = states.transpose(1, 2).flatten(0, 1)
        packed = packed if self._places is None else packed.index_select(0, self._places)
        return packed if packed.stride(-1) == 1 and all(packed.stride()) else packed.contiguous()

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, dim] to [batch, columns, heads, dim], with zeros for padding."""
        if self._places is not None:
            padded = packed.new_zeros((self._is_real.numel(), *packed.shape[1:]))
            packed = padded.index_copy_(0, self._places, packed)
        return packed.view(*self._is_real.shape, *packed.shape[1:])

    def gather(self, layer: int, first_column: int, new: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies of the layer's arrays from that column on, with the `new` ones at their ends."""
        is_real = self.batch.is_real[:, first_column:]
        past = is_real.shape[1]
        if not past:
            return new
        whole = [
            states.new_empty((*states.shape[:2], past + states.shape[2], states.shape[3])) for states in new
        ]
        for target, states in zip(whole, new, strict=True):
            target[:, :, past:] = states
        for row, count in enumerate(is_real.sum(1).tolist()):
            targets = [target[row, :, :past].transpose(0, 1) for target in whole]
            arrays = targets if count == past else [t.new_empty((count, *t.shape[1:])) for t in targets]
            first = self._past_lengths[row] - count
            self.batch.sequences[row].read(layer, *arrays, first_token=first, stream=self.stream)
            for target, array in zip(targets, arrays, strict=True):
                if array is not target:
                    target.zero_()[is_real[row]] = array
        return whole

    def end(self) -> None:
        if self.reads_pages and self.given.keys() - self.attended:
            layer = min(self.given.keys() - self.attended)
            raise UnsupportedError(
                f"layer {layer} does not attend through attn_implementation; use the default"
            )
        self.step.end()
        self.batch.is_real = torch.cat([self.batch.is_real, self._is_real], dim=1)
