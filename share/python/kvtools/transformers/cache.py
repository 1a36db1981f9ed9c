"""A transformers Cache whose rows are sequences of a pool.

A Cache is told neither of padding, nor where a call of the model begins and ends. Hooks on the decoder are.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from transformers import Cache, PreTrainedModel

from ..errors import InvalidError, UnsupportedError
from ..pool import Pool
from ..sequence import Sequence, SequenceOptions
from ..step import Step
from . import forward
from .attention import ATTENTION
from .batch import Batch
from .forward import Forward, find_real_tokens
from .geometry import check_layout
from .layers import StateLayer, make_layer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PoolCache(Cache):  # type: ignore[misc, unused-ignore]
    """Pass it as `cache` to the model, or to generate(). A call that raises leaves it as it was."""

    def __init__(
        self,
        pool: Pool,
        model: PreTrainedModel,
        ids: str | Iterable[str] = (),
        **options: Unpack[SequenceOptions],
    ) -> None:
        """`ids` names a sequence for each row, which is continued if it exists, and outlives the cache.

        Without them, the first call makes sequences that go with the cache. `options` are for new sequences.
        """
        self._types = check_layout(pool.layout, model)
        if options.get("window") or options.get("first_position"):
            raise UnsupportedError(
                "transformers has no sequences with a window or a first_position of their own"
            )
        names = [ids] if isinstance(ids, str) else list(ids)
        if len(set(names)) < len(names):
            raise InvalidError("ids names a sequence twice; fork it")
        self._decoder = model.get_decoder()
        self._config = model.config.get_text_config(decoder=True)
        self._take(Batch(pool, names, options))
        if _before_call not in self._decoder._forward_pre_hooks.values():
            self._decoder.register_forward_pre_hook(_before_call, with_kwargs=True)
            self._decoder.register_forward_hook(_after_call, with_kwargs=True, always_call=True)

    def _take(self, batch: Batch) -> None:
        self._batch = batch
        self._step: Step | None = None
        self._room = {"requests": 0, "tokens": 0, "window": 0}
        self._call: Forward | None = None
        layers = enumerate(zip(batch.pool.layout.layers, self._types, strict=True))
        super().__init__(
            layers=[make_layer(batch, i, geometry, settings) for i, (geometry, (_, settings)) in layers]
        )
        self._state_layers = [layer for layer in self.layers if isinstance(layer, StateLayer)]

    @property
    def sequences(self) -> list[Sequence]:
        """That of each row, without its padding. Publish one to send it."""
        return list(self._batch.sequences)

    @property
    def attention_mask(self) -> torch.Tensor:
        """Of the cached columns. Sequences that were found with different lengths are padded on the left."""
        return self._batch.is_real.to(self._batch.pool.device, torch.long)

    @property
    def batch_size(self) -> int:
        return len(self._batch.sequences) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._batch.columns

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._leave_call()
        if self._batch.sequences:
            self._batch.select(torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.sequences)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """Takes a negative count. Windows and states go back only as far as the pool's `history`."""
        if tokens_to_remove > 0:
            raise InvalidError(f"crop was given {tokens_to_remove}, and takes the negative number to remove")
        self._leave_call()
        if tokens_to_remove:
            self._batch.drop_columns(-int(tokens_to_remove))

    def activate_past_recording(self, **kwargs: Any) -> None:
        if self._state_layers:
            raise UnsupportedError("assisted decoding is not supported for a model with recurrent states")

    def reset(self) -> None:
        """Lets go of all rows, and frees the pages of those that `ids` did not name."""
        self._leave_call()
        self._batch.release()

    def __deepcopy__(self, memo: dict[int, object]) -> PoolCache:
        """Its rows are forks, which take no pages."""
        self._leave_call()
        twin = copy.copy(self)
        twin._take(self._batch.fork())
        return twin

    def _step_for(self, **needs: int) -> Step:
        if self._step is None or any(need > self._room[name] for name, need in needs.items()):
            self._room = {
                name: max(self._room[name], 1 << (need - 1).bit_length()) for name, need in needs.items()
            }
            room = self._room
            self._step = Step(
                self._batch.pool,
                attention=True,
                requests=room["requests"],
                tokens=room["tokens"],
                window=room["window"],
            )
        return self._step

    def _enter_call(self, inputs: torch.Tensor, mask: Any) -> None:
        self._leave_call()  # Ctrl-C passes by the hook that would have
        rows, columns = inputs.shape[:2]
        self._batch.require_rows(rows)
        is_real = find_real_tokens(self._batch, mask, columns, attends=not all(self.is_linear))
        step = self._step_for(requests=rows, tokens=rows * columns, window=self._batch.columns + columns)
        self._call = Forward(
            self._batch, step, is_real, reads_pages=self._config._attn_implementation == ATTENTION
        )
        forward.current.set(self._call)
        if self._call.reads_pages and any(kind == "chunked_attention" for kind, _ in self._types):
            raise UnsupportedError("libkv's attention has no chunked_attention; use the model's own")
        if self._call.reads_pages and any(self.is_sliding) and self._call.has_holes():
            raise UnsupportedError(
                "libkv's windows do not count padding between tokens; use the model's attention"
            )
        for layer in self._state_layers:
            layer.fetch(self._call, self._decoder.dtype)

    def _end_call(self) -> None:
        if self._call is not None:
            for layer in self._state_layers:
                layer.store(self._call)
            self._call.end()

    def _leave_call(self) -> None:
        if forward.current.get() is self._call:
            forward.current.set(None)
        self._call = None
        for layer in self._state_layers:
            layer.forget()
        if self._step is not None and self._step.is_open:
            self._step.abort()


def _cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PoolCache | None:
    return next((value for value in (*kwargs.values(), *args) if isinstance(value, PoolCache)), None)


def _before_call(decoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    forward.current.set(None)
    cache = _cache_among(args, kwargs)
    if cache is None:
        return
    if decoder is not cache._decoder:
        raise InvalidError("the PoolCache was made for another model")
    given = kwargs | (inspect.signature(decoder.forward).bind_partial(*args).arguments if args else {})
    inputs = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
    if given.get("output_attentions") and cache._config._attn_implementation == ATTENTION:
        raise UnsupportedError("libkv's attention has no output_attentions; use the model's own")
    if inputs is not None:
        cache._enter_call(inputs, given.get("attention_mask"))


def _after_call(decoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """After an exception, PyTorch gives None as the output."""
    cache = _cache_among(args, kwargs)
    if cache is not None:
        try:
            if output is not None:
                cache._end_call()
        finally:
            cache._leave_call()
