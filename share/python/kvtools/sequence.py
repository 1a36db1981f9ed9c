"""A sequence of a pool, between its steps. See kv-sequences(3)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from . import _c
from ._c import NULL, Struct, ffi, lib
from ._handle import wait_in_slices
from .errors import Error, InvalidError, _error_for
from .rows import OtherRoles, Rows
from .tensors import Stream, TensorLike, stream_pointer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .pool import Pool

DIGEST_BYTES = ffi.sizeof(ffi.new("kv_extra_key *").digest)

BlockTables: TypeAlias = Iterable[
    Iterable[int]
]  # for each table, a rank's blocks from the sequence's first on


class SequenceOptions(TypedDict, total=False):
    """As in kv_seq_options."""

    salt: str
    adapter: str  # its hash
    first_position: int
    generation: int
    dp_rank: int
    encoder_tokens: int
    window: int
    sinks: int
    token_ids: Iterable[int]
    extra_keys: Mapping[int, bytes]  # by token, a digest of 32 bytes, such as that of an image


@dataclass(frozen=True)
class SequenceInfo:
    """As kv_seq_info."""

    tokens: int
    evicted: int
    window: int
    sinks: int
    encoder_tokens: int
    tree_nodes: int
    token_ids: int
    is_paused: bool


@dataclass(frozen=True)
class Pages:
    """A layer's block table, with the fields of kv_pages_info."""

    pages: list[int]
    tokens: int
    first_token: int
    first_block: int
    sink_blocks: int


def _token_ids(token_ids: Iterable[int] | None, extra_keys: Mapping[int, bytes] | None) -> Struct:
    ids = _c.array("token_ids", "int32_t", () if token_ids is None else token_ids)
    pairs = sorted((extra_keys or {}).items())
    if any(len(digest) != DIGEST_BYTES for _, digest in pairs):
        raise InvalidError(f"each of extra_keys must have {DIGEST_BYTES} bytes")
    keys = _c.array("extra_keys", "kv_extra_key", [(token, list(digest)) for token, digest in pairs])
    return Struct("kv_token_ids", ids=ids, count=len(ids), keys=keys, key_count=len(keys))


def _options(options: Mapping[str, Any]) -> Struct:
    fields = dict(options)
    ids, keys = fields.pop("token_ids", None), fields.pop("extra_keys", None)
    known = None if ids is None and keys is None else _token_ids(ids, keys)
    return Struct("kv_seq_options", token_ids=known, **fields)


def _blocks(tokens: int, tables: BlockTables) -> Struct:
    if not isinstance(tables, Iterable):
        raise InvalidError(f"tables is {tables!r}, and must be a list of lists of blocks")
    numbers = [_c.array("each of tables", "uint32_t", () if table is None else table) for table in tables]
    listed = _c.array("tables", "kv_block_table", [(table, len(table)) for table in numbers])
    blocks = Struct("kv_seq_blocks", tokens=_c.unsigned("tokens", tokens), tables=listed, count=len(listed))
    blocks.keep(numbers)
    return blocks


def _most_tokens(tokens: int | None) -> int:
    return int(lib.KV_ALL_TOKENS) if tokens is None else _c.unsigned("tokens", tokens)


class Sequence:
    """Only a name in a pool: the sequence stays until it is removed, whatever becomes of this object.

    Arrays are [tokens, the rank's heads, dim], in any dtype of libkv's and any order of the first two axes.
    A state's rows stand where tokens do. Under context parallelism the arrays have only the rank's tokens,
    and `tokens` says how many of the sequence's those cover.
    """

    def __init__(self, pool: Pool, id: str) -> None:
        self.pool = pool
        self.id = id
        self._id = _c.text("id", id)
        self._turn = pool._sequence_locks[hash(id) % len(pool._sequence_locks)]

    def __repr__(self) -> str:
        return f"<Sequence {self.id!r}>"

    def _change(self, call: Callable[..., int], *arguments: object) -> None:
        """libkv leaves it to its caller that changes of one sequence do not overlap."""
        with self.pool._use as pool, self._turn:
            _c.run(call, pool, self._id, *arguments)

    def info(self) -> SequenceInfo:
        with self.pool._use as pool:
            return _c.record(SequenceInfo, _c.filled("kv_seq_info", lib.kv_seq_get_info, pool, self._id))

    @property
    def tokens(self) -> int:
        """Without those of an open pass or an uncommitted tree."""
        return self.info().tokens

    def pages(self, layer: int) -> Pages:
        layer, info, room = _c.unsigned("layer", layer, 32), _c.sized("kv_pages_info"), 0
        with self.pool._use as pool:
            while True:
                pages = ffi.new("uint32_t[]", room)
                _c.run(lib.kv_seq_get_pages, pool, self._id, layer, pages, room, info)
                if info.count <= room:
                    return _c.record(Pages, info, pages=ffi.unpack(pages, info.count))
                room = info.count

    def runs(self, layer: int, first_token: int = 0) -> list[range]:
        """The places of the retained tokens, where place p is at p % block in page p // block."""
        where = (self._id, _c.unsigned("layer", layer, 32), _c.unsigned("first_token", first_token))
        runs, room = NULL, 0
        with self.pool._use as pool:
            while (count := _c.result("size_t", lib.kv_seq_get_runs, pool, *where, runs, room)) > room:
                runs, room = ffi.new("kv_slot_run[]", count), count
        return [range(runs[i].first, runs[i].first + runs[i].count) for i in range(count)]

    def publish(self, *, stream: Stream = None) -> None:
        """Says that the pages are written. Clients can now see the sequence, and send it."""
        self._change(lib.kv_seq_publish, stream_pointer(stream))

    def remove(self, *, stream: Stream = None) -> None:
        self._change(lib.kv_seq_remove, stream_pointer(stream))

    def fork(self, child: str, tokens: int | None = None, *, generation: int = 0) -> Sequence:
        """A sequence that shares the first `tokens`, by default all. It takes no page."""
        fork = Sequence(self.pool, child)
        self._change(lib.kv_seq_fork, fork._id, _most_tokens(tokens), _c.unsigned("generation", generation))
        return fork

    def pop(self, tokens: int, *, stream: Stream = None) -> None:
        self._change(lib.kv_seq_pop, _c.unsigned("tokens", tokens), stream_pointer(stream))

    def extend(self, tokens: int, *, encoder_tokens: int = 0, stream: Stream = None) -> None:
        """Reserves more tokens, which the caller or a receive then writes."""
        counts = (_c.unsigned("tokens", tokens), _c.unsigned("encoder_tokens", encoder_tokens))
        self._change(lib.kv_seq_extend, *counts, stream_pointer(stream))

    def set_window(self, size: int, sinks: int = 0, *, stream: Stream = None) -> None:
        counts = (_c.unsigned("size", size), _c.unsigned("sinks", sinks))
        self._change(lib.kv_seq_set_window, *counts, stream_pointer(stream))

    def add_token_ids(
        self, first_token: int, token_ids: Iterable[int], extra_keys: Mapping[int, bytes] | None = None
    ) -> None:
        first = _c.unsigned("first_token", first_token)
        self._change(lib.kv_seq_add_token_ids, first, _token_ids(token_ids, extra_keys))

    def pause(self, *, stream: Stream = None) -> None:
        """Starts to move it to the pool's host tier."""
        self._change(lib.kv_seq_pause, stream_pointer(stream))

    def resume(self) -> None:
        self._change(lib.kv_seq_resume)

    def wait(self, timeout: float = 60) -> None:
        """Until none of its pages is on its way between the tiers."""
        wait_in_slices(
            self.pool._use, lambda pool, seconds: lib.kv_seq_wait(pool, self._id, seconds), timeout
        )

    def wait_layer(self, layer: int, tokens: int = 0, timeout: float = 60) -> None:
        """Until a receive has brought the layer up to `tokens`, or for 0 all of it."""
        goal = (self._id, _c.unsigned("layer", layer, 32), _c.unsigned("tokens", tokens))
        wait_in_slices(
            self.pool._use, lambda pool, seconds: lib.kv_seq_wait_layer(pool, *goal, seconds), timeout
        )

    def wait_receive(self, timeout: float = 60) -> Error | None:
        """Until the receive into it has ended on all ranks. Returns why that has failed, or else None."""
        outcome = ffi.new("kv_status *")
        wait_in_slices(
            self.pool._use,
            lambda pool, seconds: lib.kv_seq_wait_receive(pool, self._id, seconds, outcome),
            timeout,
        )
        return _error_for(outcome[0], lib.kv_last_error()) if outcome[0] else None

    def mark(self, layer: int, tokens: int, *, stream: Stream = None) -> None:
        """Says that the caller has written the layer's first `tokens` through its planes."""
        written = (_c.unsigned("layer", layer, 32), _c.unsigned("tokens", tokens))
        self._change(lib.kv_seq_mark, *written, stream_pointer(stream))

    def append(
        self,
        layer: int,
        key: TensorLike,
        value: TensorLike | None = None,
        *,
        tokens: int | None = None,
        stream: Stream = None,
        **others: Unpack[OtherRoles],
    ) -> None:
        """Writes and marks the layer's next reserved tokens.

        Under context parallelism, the arrays need room for the most that a rank can be dealt of `tokens`.
        """
        rows = self.pool._shape_of(layer).borrow(key, value, others, stream)
        self._cover(rows, layer, None, tokens)
        self._change(lib.kv_seq_append, layer, rows.pointer, stream_pointer(stream))

    def write(
        self,
        layer: int,
        key: TensorLike,
        value: TensorLike | None = None,
        *,
        first_token: int = 0,
        tokens: int | None = None,
        stream: Stream = None,
        **others: Unpack[OtherRoles],
    ) -> None:
        """Replaces tokens. Forks and offers stay as they were."""
        rows = self.pool._shape_of(layer).borrow(key, value, others, stream)
        self._cover(rows, layer, _c.unsigned("first_token", first_token), tokens)
        self._change(lib.kv_seq_write, layer, first_token, rows.pointer, stream_pointer(stream))

    def read(
        self,
        layer: int,
        key: TensorLike,
        value: TensorLike | None = None,
        *,
        first_token: int = 0,
        tokens: int | None = None,
        stream: Stream = None,
        **others: Unpack[OtherRoles],
    ) -> None:
        """Fills the arrays."""
        rows = self.pool._shape_of(layer).borrow(key, value, others, stream, is_written=True)
        self._cover(rows, layer, _c.unsigned("first_token", first_token), tokens)
        self._change(lib.kv_seq_read, layer, first_token, rows.pointer, stream_pointer(stream))

    def _cover(self, rows: Rows, layer: int, first_token: int | None, tokens: int | None) -> None:
        """Has the rows stand for `tokens` of the sequence, if they are long enough for the rank's share."""
        cache = self.pool.layout._cache
        hands = 1 if self.pool._shape_of(layer).is_state else cache["parallel"]["cp"]
        if tokens is None:
            if hands > 1:
                raise InvalidError(
                    "under context parallelism, give the sequence's `tokens` that the rows cover"
                )
            return
        tokens = _c.unsigned("tokens", tokens)
        run = cache["parallel"].get("cp_interleave") or cache["tokens_per_block"]
        own_start = self.pool.rank // cache["parallel"]["tp"] % hands * run

        def dealt_before(token: int) -> int:
            rounds, rest = divmod(token, hands * run)
            return int(rounds * run + min(max(rest - own_start, 0), run))

        first = own_start if first_token is None else first_token
        needed = dealt_before(first + tokens) - dealt_before(first)
        if rows.tokens < needed:
            raise InvalidError(f"key has {rows.tokens} tokens, and needs {needed}")
        rows.pointer.tokens = tokens
