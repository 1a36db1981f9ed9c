"""Processes that exchange small things, such as the ranks of a pool. See kv-group(7)."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from typing import TypeAlias

from . import _c
from ._c import NULL, Path, Pointer, Struct, ffi, lib
from ._handle import Handle
from .errors import InvalidError

# Takes this rank's bytes, and returns those of all ranks, joined in rank order.
Allgather: TypeAlias = Callable[[bytes], bytes]


@ffi.def_extern(error=lib.KV_PEER_LOST)  # type: ignore[untyped-decorator]
def allgather_in_python(context: Pointer, mine: Pointer, count: int, everyone: Pointer) -> int:
    allgather, ranks = ffi.from_handle(context)
    try:
        ffi.buffer(everyone, count * ranks)[:] = allgather(ffi.buffer(mine, count)[:])
    except Exception:
        logging.getLogger("kvtools").exception("a group's allgather has failed")
        return int(lib.KV_PEER_LOST)
    return int(lib.KV_OK)


class Group(Handle):
    """Every rank makes the same calls in the same order. After a failure, it can only be closed."""

    def __init__(
        self,
        rank: int = 0,
        ranks: int = 0,
        *,
        leader: str | None = None,
        key_file: Path | None = None,
        timeout: float | None = None,
        allgather: Allgather | None = None,
    ) -> None:
        """Returns once all have joined. Without `ranks`, it asks mpirun's, srun's or torchrun's variables."""
        if allgather is not None and not ranks:
            raise InvalidError("allgather needs rank and ranks")
        context = None if allgather is None else ffi.new_handle((allgather, ranks))
        options = Struct(
            "kv_group_options",
            rank=rank,
            ranks=ranks,
            leader=leader,
            key_file=key_file,
            timeout=timeout,
            allgather=None if allgather is None else lib.allgather_in_python,
            context=context,
        )
        self._hold(_c.result("kv_group *", lib.kv_group_create, options), context)

    def _hold(self, pointer: Pointer, context: Pointer) -> None:
        self._own(pointer, lambda group, _=context: lib.kv_group_free(group), exclusive=True)  # type: ignore[misc]
        self._context = context
        self.rank: int = lib.kv_group_rank(pointer)
        self.size: int = lib.kv_group_size(pointer)

    def split(self, colour: int, key: int = 0) -> Group | None:
        """The ranks of the same colour, ordered by key. A negative colour gives None."""
        with self._use as group:
            numbers = _c.array("colour and key", "int64_t", (colour, key))
            pointer = _c.result("kv_group *", lib.kv_group_split, group, *numbers)
        if pointer == NULL:
            return None
        part = Group.__new__(Group)
        part._hold(pointer, self._context)
        return part

    def allgather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes, which may differ in length."""
        given, sizes = ffi.from_buffer(mine), ffi.new("size_t[]", self.size)
        with self._use as group:
            gathered = _c.result("void *", lib.kv_group_allgatherv, group, given, len(given), sizes)
        with ffi.gc(gathered, lib.free):
            joined = ffi.buffer(gathered, sum(sizes))
            return [joined[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
