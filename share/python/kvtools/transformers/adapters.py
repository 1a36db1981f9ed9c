"""Adds adapters to a model's linear layers, straight from the pages of a LoraCache."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..adapter import LoraModel
from ..errors import DisabledError, InvalidError, NotFoundError, UnsupportedError
from ..layout import Layout
from ..lora import LoraBatch, LoraCache
from .geometry import config_of, refuse_gradients, stream_of

ATTENDS = r"(self_attn|self_attention|attention|attn|mixer)\."
FEEDS = r"((mlp|feed_forward|mixer)\.)?"
SHARED = r"(\w+\.)?shared_(experts?|mlp)\."
MIXES = r"(mixer|mamba|linear_attn|conv)\."

# The names within a layer that a module of kv-adapter(5) may have. The first that a layer has is taken.
LINEARS = {
    "attn_qkv": [ATTENDS + "(qkv_proj|query_key_value|c_attn)"],
    "attn_q": [ATTENDS + "q_proj"],
    "attn_k": [ATTENDS + "k_proj"],
    "attn_v": [ATTENDS + "v_proj"],
    "attn_dense": [ATTENDS + "(o_proj|out_proj|dense|c_proj)"],
    "attn_q_a": [ATTENDS + "q_a_proj"],
    "attn_q_b": [ATTENDS + "q_b_proj"],
    "attn_kv_a": [ATTENDS + "kv_a_proj_with_mqa"],
    "attn_kv_b": [ATTENDS + "kv_b_proj"],
    "mlp_h_to_4h": [FEEDS + "(gate_proj|w1)", FEEDS + "(up_proj|c_fc|dense_h_to_4h|fc1|fc_in)"],
    "mlp_gate": [FEEDS + "(up_proj|w3)"],
    "mlp_gate_up": [FEEDS + "gate_up_proj"],
    "mlp_4h_to_h": [FEEDS + "(down_proj|w2|c_proj|dense_4h_to_h|fc2|fc_out)"],
    "shared_expert_h_to_4h": [SHARED + "gate_proj", SHARED + "up_proj"],
    "shared_expert_gate": [SHARED + "up_proj"],
    "shared_expert_4h_to_h": [SHARED + "down_proj"],
    "mamba_in_proj": [MIXES + "in_proj(_qkvz?)?"],
    "mamba_out_proj": [MIXES + "out_proj"],
    "mamba_x_proj": [MIXES + "x_proj"],
    **{f"delta_net_{part}": [f"{MIXES}in_proj_{part}"] for part in ("z", "b", "a", "ba")},
}


def lora_model_of(model: PreTrainedModel, layout: Layout, **options: Any) -> LoraModel:
    """The model's linear layers, for a LoraCache. The keywords are those of LoraModel."""
    return LoraModel(layout, config_of(model), **options)


def _find_linear(linears: dict[str, torch.nn.Module], layer: int, module: str) -> torch.nn.Module:
    for pattern in LINEARS.get(module, ()):
        found = [
            linear for name, linear in linears.items() if re.fullmatch(rf"\w+\.{layer}\.{pattern}", name)
        ]
        if len(found) == 1:
            return found[0]
    raise UnsupportedError(
        f"an adapter changes {module}, and layer {layer} has no known linear layer for that"
    )


class PagedAdapters:
    """Until it is closed, the model's calls have the tasks' adapters. It is a context manager."""

    def __init__(self, model: PreTrainedModel, cache: LoraCache, tasks: str | Iterable[str | None]) -> None:
        """One task is for all rows. A list has a task, or None, for each row; a row's beams share it."""
        if cache.model is None:
            raise DisabledError("the LoraCache has no model")
        if cache.pool.layout.ranks != 1:
            raise UnsupportedError(f"the pool has {cache.pool.layout.ranks} ranks, and must have one")
        self._cache = cache
        self._batch: LoraBatch | None = None
        self._room = self._rows = 0
        self._hooked: set[tuple[int, str]] = set()
        self._applied: set[tuple[int, str]] = set()
        names = [tasks] if isinstance(tasks, str) else list(tasks)
        with contextlib.ExitStack() as self._undo:
            self._requests = [None if task is None else self._add_request(task) for task in names]
            self._ensure(len(names))
            described = cache.describe()["lora"]["tasks"]
            modules = {module for task in described if task["id"] in names for module in task["modules"]}
            self._hook(model.get_decoder(), cache.model, modules)
            self._undo = self._undo.pop_all()

    def _add_request(self, task: str) -> int:
        request = secrets.randbits(63)
        self._cache.add_request(request, task)
        self._undo.callback(self._finish_request, request)
        return request

    def _finish_request(self, request: int) -> None:
        if not self._cache.closed:
            self._cache.mark(request, "done", stream=stream_of(self._cache.pool))

    def _hook(self, decoder: torch.nn.Module, base: LoraModel, modules: set[str]) -> None:
        linears = {
            name: part for name, part in decoder.named_modules() if isinstance(part, torch.nn.Linear | Conv1D)
        }
        for layer in range(len(self._cache.pool.layout.layers)):
            for module in sorted(modules):
                try:
                    base.module(layer, module)
                except NotFoundError:
                    continue
                apply = functools.partial(self._apply, layer, module)
                self._undo.enter_context(_find_linear(linears, layer, module).register_forward_hook(apply))
                self._hooked.add((layer, module))
        self._undo.enter_context(decoder.register_forward_pre_hook(self._before_call, with_kwargs=True))
        self._undo.enter_context(decoder.register_forward_hook(self._after_call))

    def _ensure(self, rows: int) -> LoraBatch:
        if self._batch is None or rows > self._room:
            self._room = max(2 * rows, 256)
            self._batch = LoraBatch(self._cache, requests=len(self._requests), rows=self._room)
        if rows != self._rows:
            entries = [(request, rows // len(self._requests)) for request in self._requests]
            self._rows = 0
            self._batch.ensure(entries, stream=stream_of(self._cache.pool))
            self._rows = rows
        return self._batch

    def _before_call(self, decoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for inputs in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
            if inputs is not None and len(inputs) % len(self._requests):
                raise InvalidError(
                    f"the input has {len(inputs)} rows, and there are {len(self._requests)} tasks"
                )
        self._rows = 0
        self._applied.clear()

    def _apply(
        self,
        layer: int,
        module: str,
        linear: torch.nn.Module,
        args: tuple[torch.Tensor, ...],
        output: torch.Tensor,
    ) -> torch.Tensor:
        refuse_gradients(output)
        x, y = args[0].reshape(-1, args[0].shape[-1]).contiguous(), output.contiguous()
        self._ensure(len(x)).apply(layer, module, x, y.view(len(x), -1), stream=stream_of(self._cache.pool))
        self._applied.add((layer, module))
        return y

    def _after_call(self, *_: object) -> None:
        for layer, module in sorted(self._hooked - self._applied):
            raise UnsupportedError(
                f"the model does not call {module} of layer {layer}, so that has no adapter"
            )

    def close(self) -> None:
        self._undo.close()
        self._batch = None

    def __enter__(self) -> PagedAdapters:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
