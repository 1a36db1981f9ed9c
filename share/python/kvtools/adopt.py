"""A pool in tensors that an engine has allocated, and whose blocks it hands out. See kv-adopt(3)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _c
from ._c import Pointer, Struct, ffi, lib
from ._handle import wait_in_slices
from .errors import InvalidError
from .layout import Layout, _layer_name, _pointer_of
from .pool import Pool
from .rows import DTYPE_NAMES, Role
from .sequence import BlockTables, Sequence, SequenceOptions, _blocks, _options
from .tensors import KV_DTYPES, Stream, Tensor, TensorLike, borrow, device_name, stream_pointer

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class LayerArrays:
    """A layer's tensors, each seen as [blocks, tokens of a block, the rank's heads, dim], with any strides.

    Scales are f32, and have a dim of 1. Fixed ones are instead a single value, or [heads].
    """

    key: TensorLike
    value: TensorLike | None = None
    indexer: TensorLike | None = None
    key_scale: TensorLike | None = None
    value_scale: TensorLike | None = None
    indexer_scale: TensorLike | None = None
    table: int = 0  # which of a sequence's block tables the layer follows


@dataclass(frozen=True)
class _Array:
    layer: int
    role: Role
    table: int
    tensor: Tensor
    is_fixed: bool

    def fields(self) -> tuple[object, ...]:
        """Those of a kv_adopted_array."""
        shape, strides = self.tensor.geometry[:2]
        if self.is_fixed:
            blocks, (block_stride, token_stride, head_stride) = 1, (0, 0, sum(strides))
        else:
            blocks, (block_stride, token_stride, head_stride) = shape[0], strides[:3]
        place = (self.tensor.pointer, block_stride, head_stride, token_stride)
        return (ffi.sizeof("kv_adopted_array"), self.layer, self.role, *place, blocks, self.table)

    def check(self, plane: Pointer) -> None:
        """Against what libkv takes the array for, which it cannot see itself."""
        if not self.is_fixed:
            shape = ("blocks", plane.page_tokens, plane.heads, plane.dim)
            self.tensor.check(shape, [DTYPE_NAMES[plane.dtype]])
        elif self.tensor.geometry.shape not in ((), (1,)):
            self.tensor.check((plane.heads,), ["f32"], compact_axes=0)


def _borrow_array(layout: Layout, layer: int, role: Role, given: LayerArrays, fixed_scales: bool) -> _Array:
    name = role.name.lower()
    tensor = borrow(f"{name} of {_layer_name(layer)}", getattr(given, name))
    has_own_scales = role == Role.INDEXER_SCALE and any(
        run.get("indexer_quant_block") for run in layout.layers[layer : layer + 1]
    )
    is_fixed = fixed_scales and role >= Role.KEY_SCALE and not has_own_scales
    if is_fixed:
        tensor.check(("heads",) if tensor.geometry.shape else (), ["f32"], compact_axes=0)
    else:
        is_plain = role in (Role.KEY, Role.VALUE) and layer < lib.KV_STATE(0, 0)
        dtypes = [layout.dtype] if is_plain else ["f32"] if role >= Role.KEY_SCALE else KV_DTYPES
        tensor.check(("blocks", "tokens", "heads", "dim"), dtypes, is_written=True)
    return _Array(layer, role, _c.unsigned("table", given.table), tensor, is_fixed)


def _borrow_all(layout: Layout, layers: Mapping[int, LayerArrays], fixed_scales: bool) -> list[_Array]:
    if not isinstance(layers, Mapping) or not all(isinstance(one, LayerArrays) for one in layers.values()):
        raise InvalidError("layers must be a dict from each layer to its LayerArrays")
    return [
        _borrow_array(layout, _c.unsigned("layer", layer, 32), role, given, fixed_scales)
        for layer, given in layers.items()
        for role in Role
        if getattr(given, role.name.lower()) is not None
    ]


def _common_device(arrays: list[_Array]) -> str:
    devices = [(device_name(array.tensor.geometry.gpu), array.tensor.name) for array in arrays]
    for device, name in devices:
        if device != devices[0][0]:
            raise InvalidError(f"{name} is on the device {device}, and {devices[0][1]} on {devices[0][0]}")
    return devices[0][0] if devices else "cpu"


def _destroy(arrays: list[_Array], pool: Pointer) -> None:
    """Has the arrays only so that they last as long as the pool."""
    lib.kv_pool_destroy(pool)


class AdoptedPool(Pool):
    """It keeps the tensors alive, and is on their device."""

    def __init__(
        self,
        layout: Layout,
        layers: Mapping[int, LayerArrays],
        *,
        rank: int = 0,
        fixed_scales: bool = False,
        legacy_ipc: bool = False,
        threads: int | None = None,
        multiprocessors: int | None = None,
        staging_bytes: int | None = None,
    ) -> None:
        """`layers` has those of the rank, by their number in the model, cross_layer() or state_layer()."""
        model = _pointer_of("layout", layout)
        arrays = _borrow_all(layout, layers, fixed_scales)
        adoption = Struct(
            "kv_adoption",
            flags=_c.flags(fixed_scales=fixed_scales, legacy_ipc=legacy_ipc),
            arrays=_c.array("layers", "kv_adopted_array", [array.fields() for array in arrays]),
            count=len(arrays),
        )
        options = Struct(
            "kv_pool_options",
            capacity=Struct("kv_capacity", staging_bytes=staging_bytes),
            device=_common_device(arrays),
            rank=rank,
            threads=threads,
            multiprocessors=multiprocessors,
        )
        call = (lib.kv_pool_adopt, model, adoption, options)
        pool = self._create("kv_pool", call, functools.partial(_destroy, arrays))
        try:
            for array in arrays:
                array.check(_c.filled("kv_plane_info", lib.kv_pool_get_plane, pool, array.layer, array.role))
        except BaseException:
            self.close()
            raise
        self._survey(pool, layout, rank)
        self._arrays = {(array.layer, array.role): array.tensor.geometry.shape for array in arrays}

    def _page_count(self, layer: int, role: Role) -> int:
        shape = self._arrays.get((layer, role), ())
        return shape[0] if len(shape) == 4 else 1  # all blocks have the same fixed scales

    def bind(
        self,
        id: str,
        tokens: int,
        tables: BlockTables,
        *,
        stream: Stream = None,
        **options: Unpack[SequenceOptions],
    ) -> Sequence:
        """A sequence in the engine's blocks, to publish, or to receive `into` after the work on `stream`."""
        sequence = Sequence(self, id)
        sequence._change(lib.kv_seq_bind, _blocks(tokens, tables), _options(options), stream_pointer(stream))
        return sequence

    def wait_released(self, id: str, timeout: float = 60) -> None:
        """Until the engine may reuse the blocks that were bound or offered under the id."""
        name = _c.text("id", id)
        wait_in_slices(
            self._use, lambda pool, seconds: lib.kv_seq_wait_released(pool, name, seconds), timeout
        )

    def is_released(self, id: str) -> bool:
        with self._use as pool:
            status = lib.kv_seq_wait_released(pool, _c.text("id", id), 0)
            if status != lib.KV_TIMEOUT:
                _c.check(status)
        return bool(status == lib.KV_OK)

    def lend(self, blocks: Iterable[int], table: int = 0) -> None:
        """Makes the blocks free pages, for sequences that are not bound, such as kv-recv brings."""
        self._pass_blocks(lib.kv_pool_lend_blocks, blocks, table)

    def recall(self, blocks: Iterable[int], table: int = 0) -> None:
        """BusyError while any is in use, but no new sequence gets them from now on."""
        self._pass_blocks(lib.kv_pool_recall_blocks, blocks, table)

    def _pass_blocks(self, call: Callable[..., int], blocks: Iterable[int], table: int) -> None:
        numbers = _c.array("blocks", "uint32_t", () if blocks is None else blocks)
        with self._use as pool:
            _c.run(call, pool, _c.unsigned("table", table, 32), numbers, len(numbers))
