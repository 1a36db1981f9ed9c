"""Processes that exchange small things, such as the ranks of a pool. See kv-group(7)."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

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


def _free_group(context: Pointer, group: Pointer) -> None:
    """Has the callback's context only so that it lasts as long as the group."""
    lib.kv_group_free(group)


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
        self._hold((lib.kv_group_create, options), context)

    def _hold(self, call: tuple[Any, ...], context: Pointer) -> bool:
        """Whether the call has made a group."""
        pointer = self._create("kv_group", call, functools.partial(_free_group, context), exclusive=True)
        self._context = context
        if pointer == NULL:
            return False
        self.rank: int = lib.kv_group_rank(pointer)
        self.size: int = lib.kv_group_size(pointer)
        return True

    def split(self, colour: int, key: int = 0) -> Group | None:
        """The ranks of the same colour, ordered by key. A negative colour gives None."""
        part, numbers = Group.__new__(Group), _c.array("colour and key", "int64_t", (colour, key))
        with self._use as group:
            return part if part._hold((lib.kv_group_split, group, *numbers), self._context) else None

    def allgather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes, which may differ in length."""
        given, sizes = ffi.from_buffer(mine), ffi.new("size_t[]", self.size)
        with self._use as group:
            gathered = _c.result("void *", lib.kv_group_allgatherv, group, given, len(given), sizes)
        with ffi.gc(gathered, lib.free):
            joined = ffi.buffer(gathered, sum(sizes))
            return [joined[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
