"""Layouts: a model's cache geometry, its split over ranks and its order in memory. See kv-layout(7)."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from . import _c, descriptors
from ._c import NULL, Path, Pointer, Struct, ffi, lib
from .descriptors import Descriptor
from .errors import InvalidError
from .tensors import Dtype, dtype_code

if TYPE_CHECKING:
    from typing_extensions import Unpack

PerLayer: TypeAlias = int | Iterable[int] | None  # one value for all layers, or one for each
Model: TypeAlias = Path | Mapping[str, Any]  # a preset's name, or a config.json: its path, folder or contents

_KEYS = {"rotated": lib.KV_KEYS_ROTATED, "raw": lib.KV_KEYS_RAW}
_SWITCHES = {None: None, True: lib.KV_ON, False: lib.KV_OFF}


class Capacity(TypedDict, total=False):
    """The size of a pool, as in kv_capacity."""

    tokens: int
    bytes: int
    rank_bytes: int
    staging_bytes: int
    staging_tokens: int
    encoder_tokens: int
    sequences: int
    step_tokens: int
    history: int
    host_tokens: int
    host_bytes: int


def cross_layer(layer: int) -> int:
    """Where a call takes a layer, this names its cross-attention cache."""
    return int(lib.KV_CROSS(_c.unsigned("layer", layer, 16)))


def state_layer(layer: int, index: int) -> int:
    """Where a call takes a layer, this names one of its recurrent states, in the layout's order."""
    return int(lib.KV_STATE(_c.unsigned("layer", layer, 16), _c.unsigned("index", index, 15)))


def _layer_name(layer: int) -> str:
    states = lib.KV_STATE(0, 0)
    if layer >= states:
        index, number = divmod(layer - states, lib.KV_STATE(0, 1) - states)
        return f"state {index} of layer {number}"
    crosses = lib.KV_CROSS(0)
    return f"layer {layer - crosses}'s cross-attention" if layer >= crosses else f"layer {layer}"


def presets() -> list[str]:
    return [
        _c.from_text(name) for name in itertools.takewhile(bool, map(lib.kv_preset_name, itertools.count()))
    ]


@contextlib.contextmanager
def _model_path(model: Model | None) -> Iterator[Path | None]:
    if not isinstance(model, Mapping):
        yield model
        return
    with tempfile.NamedTemporaryFile("w", suffix="-config.json") as file:
        try:
            json.dump(dict(model), file)
        except (TypeError, ValueError) as error:
            raise InvalidError(f"model must be a dict of JSON's values: {error}") from None
        file.flush()
        yield file.name


def _pointer_of(name: str, layout: Layout) -> Pointer:
    if not isinstance(layout, Layout):
        raise InvalidError(f"{name} is a {type(layout).__name__}, and must be a Layout")
    return layout._pointer


class Layout:
    """It never changes, needs no closing, and can be pickled. Keywords override `model`, and that `base`."""

    def __init__(
        self,
        model: Model | None = None,
        *,
        base: Layout | None = None,
        model_id: str | None = None,
        layers: int | None = None,
        kv_heads: PerLayer = None,
        head_dim: PerLayer = None,
        value_dim: PerLayer = None,
        window: PerLayer = None,
        mla: bool | None = None,
        indexer_dim: PerLayer = None,
        indexer_quant_block: PerLayer = None,
        keys: Literal["rotated", "raw"] | None = None,
        tp: int | None = None,
        pp: int | None = None,
        layers_per_pp: Iterable[int] | None = None,
        cp: int | None = None,
        cp_interleave: int | None = None,
        attention_dp: bool | None = None,
        dp_size: int | None = None,
        dp_rank: int | None = None,
        tokens_per_block: int | None = None,
        order: str | None = None,
        dtype: Dtype | None = None,
        state_dtype: Dtype | None = None,
        block_reuse: bool | None = None,
    ) -> None:
        fields = {name: value for name, value in locals().items() if name not in ("self", "model")}
        fields.update(
            base=NULL if base is None else _pointer_of("base", base),
            keys=None if keys is None else _c.choice("keys", keys, _KEYS),
            dtype=dtype_code("dtype", dtype),
            state_dtype=dtype_code("state_dtype", state_dtype),
            mla=_SWITCHES[mla],
            attention_dp=_SWITCHES[attention_dp],
            block_reuse=_SWITCHES[block_reuse],
        )
        with _model_path(model) as path:
            options = Struct("kv_layout_options", model=path, **fields)
            self._own(_c.result("kv_layout *", lib.kv_layout_create, options))

    @classmethod
    def from_descriptor(cls, descriptor: Mapping[str, Any]) -> Layout:
        layout = cls.__new__(cls)
        parsed = descriptors._to_c("descriptor", descriptor)
        layout._own(_c.result("kv_layout *", lib.kv_layout_from_descriptor, parsed))
        return layout

    @classmethod
    def _copy_of(cls, pointer: Pointer) -> Layout:
        return cls.from_descriptor(descriptors._ask(lib.kv_layout_describe, pointer, NULL))

    def _own(self, pointer: Pointer) -> None:
        self._pointer = ffi.gc(pointer, lib.kv_layout_free)
        self._cache: dict[str, Any] = self.describe()["cache"]

    def describe(self, **capacity: Unpack[Capacity]) -> Descriptor:
        """Given a capacity, `sizes` also says what such a pool takes."""
        size = Struct("kv_capacity", **capacity) if capacity else NULL
        return descriptors._ask(lib.kv_layout_describe, self._pointer, size)

    @property
    def ranks(self) -> int:
        return int(lib.kv_layout_ranks(self._pointer))

    @property
    def bytes_per_token(self) -> int:
        return int(lib.kv_layout_bytes_per_token(self._pointer))

    @property
    def dtype(self) -> Dtype:
        dtype: Dtype = self._cache["dtype"]
        return dtype

    @property
    def tokens_per_block(self) -> int:
        return int(self._cache["tokens_per_block"])

    @property
    def parallel(self) -> dict[str, Any]:
        """The descriptor's `cache.parallel`."""
        return copy.deepcopy(dict(self._cache["parallel"]))

    @property
    def layers(self) -> list[dict[str, Any]]:
        """For each of the model's layers, its run in the descriptor's `cache.layers`, without the count."""
        return [
            {name: copy.deepcopy(value) for name, value in run.items() if name != "count"}
            for run in self._cache["layers"]
            for _ in range(run["count"])
        ]

    def check_transfer(self, destination: Layout, *, lossy: bool = False) -> None:
        """MismatchError or LossyError, unless a cache can move there."""
        other = _pointer_of("destination", destination)
        _c.run(lib.kv_layout_check_transfer, self._pointer, other, _c.flags(allow_lossy=lossy))

    def plan(self, destination: Layout, tokens: int) -> Descriptor:
        """Which rank sends how many bytes to which."""
        other = _pointer_of("destination", destination)
        return descriptors._ask(lib.kv_plan_describe, self._pointer, other, _c.unsigned("tokens", tokens))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._cache == other._cache

    def __hash__(self) -> int:
        return hash(json.dumps(self._cache, sort_keys=True))

    def __reduce__(self) -> tuple[object, ...]:
        return Layout.from_descriptor, (self.describe(),)

    def __repr__(self) -> str:
        return f"<Layout {json.dumps(self._cache)}>"
