"""A layer's arrays, checked against the pool's planes, as the kv_layer_rows that libkv copies to or from."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from . import _c
from ._c import Pointer, ffi, lib
from .errors import InvalidError, NotFoundError
from .tensors import FLOATS, KV_DTYPES, Stream, Tensor, TensorLike, borrow_on

if TYPE_CHECKING:
    from .pool import Pool

DTYPE_NAMES = {code: name for name, code in KV_DTYPES.items()}
_ROWS_BYTES = ffi.sizeof("kv_layer_rows")


class Role(enum.IntEnum):
    """The arrays of a layer. KEY is also an MLA layer's latent, and a recurrent state."""

    KEY = lib.KV_KEY
    VALUE = lib.KV_VALUE
    INDEXER = lib.KV_INDEXER
    KEY_SCALE = lib.KV_KEY_SCALE
    VALUE_SCALE = lib.KV_VALUE_SCALE
    INDEXER_SCALE = lib.KV_INDEXER_SCALE


class OtherRoles(TypedDict, total=False):
    """Scales go with 8-bit arrays, and are f32."""

    indexer: TensorLike
    key_scale: TensorLike
    value_scale: TensorLike
    indexer_scale: TensorLike


ROLES = {role.name.lower(): int(role) for role in Role}


class Row(NamedTuple):
    dim: int
    dtype: str


class LayerShape:
    """What a rank holds of one layer, as its planes and its layout tell."""

    def __init__(self, pool: Pool, layer: int) -> None:
        self._gpu = pool.gpu
        self._layer = layer
        with pool._use as pointer:
            keys = _c.filled("kv_plane_info", lib.kv_pool_get_plane, pointer, layer, lib.KV_KEY)
            self._stored = {"key": Row(keys.dim, DTYPE_NAMES[keys.dtype])}
            for name in ("value", "indexer", "indexer_scale"):
                try:
                    plane = _c.filled("kv_plane_info", lib.kv_pool_get_plane, pointer, layer, ROLES[name])
                except NotFoundError:
                    continue
                self._stored[name] = Row(plane.dim, DTYPE_NAMES[plane.dtype])
        self.heads: int = keys.heads
        self.is_state: bool = layer >= lib.KV_STATE(0, 0)
        self.state_shape: tuple[int, ...] = (keys.heads, keys.page_tokens, keys.dim)
        self.dtype = self._stored["key"].dtype
        self._is_indexer_quantised = "indexer" in self._stored and bool(
            pool.layout.layers[layer].get("indexer_quant_block")
        )
        self._dtypes = (self.dtype,) if self.is_state else tuple(KV_DTYPES)
        self._needs = {dtype: self._rows_in(dtype) for dtype in self._dtypes}

    def _rows_in(self, dtype: str) -> dict[str, Row]:
        """The arrays of a caller whose keys have that dtype."""
        rows: dict[str, Row] = {}
        for name in ("key", "value", "indexer"):
            if name == "indexer" and self._is_indexer_quantised:
                rows.update(indexer=self._stored[name], indexer_scale=self._stored["indexer_scale"])
            elif name in self._stored:
                rows[name] = Row(self._stored[name].dim, dtype)
                if dtype not in FLOATS:
                    rows[f"{name}_scale"] = Row(1, "f32")
        return rows

    def borrow(
        self,
        key: TensorLike,
        value: TensorLike | None,
        others: Mapping[str, object],
        stream: Stream,
        is_written: bool = False,
    ) -> Rows:
        keys = borrow_on(self._gpu, "key", key, stream)
        keys.check(("tokens", self.heads, self._stored["key"].dim), self._dtypes, is_written=is_written)
        needs = self._needs[keys.geometry.dtype]
        given = {name: array for name, array in {"value": value, **others}.items() if array is not None}
        if len(given) + 1 != len(needs) or not given.keys() <= needs.keys():
            raise InvalidError(
                f"with {keys.geometry.dtype} keys this layer takes {', '.join(needs)}, "
                f"and was given {', '.join(['key', *given])}"
            )
        tensors = [keys]
        for name, array in given.items():
            tensor = borrow_on(self._gpu, name, array, stream)  # type: ignore[arg-type]
            tensor.check(("tokens", self.heads, needs[name].dim), (needs[name].dtype,), is_written=is_written)
            if tensor.geometry.shape[0] != keys.geometry.shape[0]:
                raise InvalidError(
                    f"{name} has {tensor.geometry.shape[0]} tokens, and key {keys.geometry.shape[0]}"
                )
            tensors.append(tensor)
        if is_written:
            for one, other in itertools.combinations(tensors, 2):
                other.check_apart_from(one)
        return Rows(tensors)

    def borrow_states(
        self, values: TensorLike, leading: tuple[str, ...], stream: Stream, is_written: bool = False
    ) -> Tensor:
        """[heads, rows, dim], after the `leading` axes."""
        if not self.is_state:
            raise InvalidError(f"state is {self._layer}, and must come from state_layer()")
        tensor = borrow_on(self._gpu, "values", values, stream)
        return tensor.check(leading + self.state_shape, self._dtypes, compact_axes=3, is_written=is_written)


class Rows:
    """Keeps the memory that `pointer` tells of."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._arrays = ffi.new("kv_array[]", len(ROLES))
        for tensor in tensors:
            token_stride, head_stride, _ = tensor.geometry.strides
            self._arrays[ROLES[tensor.name]] = (tensor.pointer, head_stride, token_stride)
        keys = tensors[0].geometry
        self.tokens = keys.shape[0]
        fields = (_ROWS_BYTES, self.tokens, self._arrays, len(ROLES), KV_DTYPES[keys.dtype])
        self.pointer: Pointer = ffi.new("kv_layer_rows *", fields)
