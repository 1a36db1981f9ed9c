"""One rank's paged memory, held in this process. Any thread may call at any time."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from . import _c
from ._c import Pointer, Struct, ffi, lib
from ._handle import Handle, use_if_given
from .errors import NotFoundError
from .group import Group
from .layout import Capacity, Layout, _pointer_of
from .rows import DTYPE_NAMES, LayerShape, Role
from .sequence import Sequence, SequenceOptions, _most_tokens, _options
from .tensors import ELEMENTS, Stream, TensorLike, device_name, stream_pointer
from .views import View

if TYPE_CHECKING:
    from typing_extensions import Unpack

SEQUENCE_LOCKS = 64


@dataclass(frozen=True)
class PoolInfo:
    sequences: int
    tokens: int
    is_empty: bool
    pages_total: int
    pages_used: int


@dataclass(frozen=True)
class ReuseInfo:
    """As kv_reuse_info."""

    grain: int
    cached_pages: int
    host_pages: int
    host_pages_used: int
    host_cached_pages: int
    sought_tokens: int
    reused_tokens: int
    evicted_pages: int
    pages_to_host: int
    pages_from_host: int


@dataclass(frozen=True)
class Prefix:
    tokens: int
    host_blocks: int  # unless 0, a claimed sequence can be used only after its wait()


class Plane(View):
    """One array of a layer: [pages, tokens of a page, the rank's heads, dim]."""

    first_head: int


class Pool(Handle):
    def __init__(
        self,
        layout: Layout,
        *,
        device: str = "auto",
        rank: int = 0,
        threads: int | None = None,
        multiprocessors: int | None = None,
        eviction: Literal["adaptive", "lru"] | None = None,
        **capacity: Unpack[Capacity],
    ) -> None:
        """Allocates the rank's memory. `device` is "cpu", "cuda", "cuda:" and a list, or "auto"."""
        options = Struct(
            "kv_pool_options",
            capacity=Struct("kv_capacity", **capacity) if capacity else None,
            device=device,
            rank=rank,
            threads=threads,
            multiprocessors=multiprocessors,
            eviction=eviction,
        )
        call = (lib.kv_pool_create, _pointer_of("layout", layout), options)
        self._survey(self._create("kv_pool", call, lib.kv_pool_destroy), layout, rank)

    def _survey(self, pointer: Pointer, layout: Layout, rank: int) -> None:
        self._layout, self._rank = layout, rank
        gpu = _c.filled("kv_memory_info", lib.kv_pool_get_memory, pointer).gpu
        self._gpu: int | None = None if gpu < 0 else gpu
        self._shapes: dict[int, LayerShape] = {}
        self._sequence_locks = [threading.RLock() for _ in range(SEQUENCE_LOCKS)]

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def gpu(self) -> int | None:
        """The CUDA ordinal, or None for host memory."""
        return self._gpu

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return device_name(self._gpu)

    def _shape_of(self, layer: int) -> LayerShape:
        layer = _c.unsigned("layer", layer, 32)
        if layer not in self._shapes:
            self._shapes[layer] = LayerShape(self, layer)
        return self._shapes[layer]

    def info(self) -> PoolInfo:
        pages = ffi.new("uint64_t[2]")
        with self._use as pool:
            _c.run(lib.kv_pool_get_usage, pool, pages, pages + 1)
            info = _c.filled("kv_pool_info", lib.kv_pool_get_info, pool)
        return _c.record(PoolInfo, info, pages_total=pages[0], pages_used=pages[1])

    def free_pages(self, layer: int) -> tuple[int, int]:
        """How many are free, and how many there are, of the pages that the layer shares with its like."""
        pages = ffi.new("uint64_t[2]")
        with self._use as pool:
            _c.run(lib.kv_pool_get_free_pages, pool, _c.unsigned("layer", layer, 32), pages, pages + 1)
        return pages[0], pages[1]

    def _page_count(self, layer: int, role: Role) -> int:
        return self.free_pages(layer)[1] + self._shape_of(layer).is_state  # the initial state's comes last

    def plane(self, layer: int, role: Role = Role.KEY) -> Plane:
        """NotFoundError if the rank does not hold the layer, or that has no such array."""
        pages = self._page_count(_c.unsigned("layer", layer, 32), role)
        with self._use as pool:
            info = _c.filled(
                "kv_plane_info", lib.kv_pool_get_plane, pool, layer, _c.unsigned("role", role, 8)
            )
            dtype = DTYPE_NAMES[info.dtype]
            shape = (pages, info.page_tokens, info.heads, info.dim)
            strides = (info.page_stride, info.token_stride, info.head_stride, ELEMENTS[dtype][1] // 8)
            plane = Plane(self, int(ffi.cast("uintptr_t", info.base)), shape, strides, dtype, self._gpu)
        plane.first_head = info.first_head
        return plane

    def create(self, id: str, tokens: int = 0, **options: Unpack[SequenceOptions]) -> Sequence:
        """A sequence with pages for `tokens`, which the caller then writes; or an empty one for steps."""
        sequence = Sequence(self, id)
        sequence._change(lib.kv_seq_create, _c.unsigned("tokens", tokens), _options(options))
        return sequence

    def __getitem__(self, id: str) -> Sequence:
        """NotFoundError if there is none."""
        sequence = Sequence(self, id)
        sequence.info()
        return sequence

    def __contains__(self, id: str) -> bool:
        try:
            self[id]
        except NotFoundError:
            return False
        return True

    __iter__ = None  # a Client lists the sequences

    def clear(self, *, stream: Stream = None) -> None:
        """Removes every sequence and cached block."""
        with self._use as pool:
            _c.run(lib.kv_pool_clear, pool, stream_pointer(stream))

    def set_initial_state(self, state: int, values: TensorLike, *, stream: Stream = None) -> None:
        """What a sequence without tokens has, as [heads, rows, dim], in place of zeros."""
        tensor = self._shape_of(state).borrow_states(values, (), stream)
        with self._use as pool:
            _c.run(lib.kv_pool_set_initial_state, pool, state, tensor.pointer, stream_pointer(stream))

    def match_prefix(self, *, most_tokens: int | None = None, **options: Unpack[SequenceOptions]) -> Prefix:
        """The longest prefix of `token_ids` that this rank has cached. See kv-reuse(7)."""
        with self._use as pool:
            found = _c.filled(
                "kv_prefix", lib.kv_prefix_match, pool, _options(options), _most_tokens(most_tokens)
            )
        return _c.record(Prefix, found)

    def claim_prefix(
        self,
        id: str,
        *,
        most_tokens: int | None = None,
        group: Group | None = None,
        stream: Stream = None,
        **options: Unpack[SequenceOptions],
    ) -> tuple[Sequence, Prefix]:
        """Creates a sequence that has that prefix; with a group, the longest that all of its ranks have."""
        sequence, found = Sequence(self, id), _c.sized("kv_prefix")
        arguments = (_options(options), _most_tokens(most_tokens), found, stream_pointer(stream))
        with use_if_given("group", group, Group) as ranks:
            claim = functools.partial(lib.kv_prefix_claim_together, ranks) if ranks else lib.kv_prefix_claim
            sequence._change(claim, *arguments)
        return sequence, _c.record(Prefix, found)

    def forget_prefixes(self) -> None:
        """For when the weights have changed."""
        with self._use as pool:
            _c.run(lib.kv_prefix_forget_all, pool)

    def reuse_info(self) -> ReuseInfo:
        with self._use as pool:
            return _c.record(ReuseInfo, _c.filled("kv_reuse_info", lib.kv_pool_get_reuse_info, pool))
