"""The rows of a padded batch, each a sequence of a pool that holds only its real tokens."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Iterable

import torch

from ..errors import Error, InvalidError, NotFoundError
from ..pool import Pool
from ..sequence import Sequence, SequenceOptions
from .geometry import check_sequence, stream_of


def _remove_all(sequences: set[Sequence]) -> None:
    while sequences:
        sequence = sequences.pop()
        with contextlib.suppress(Error):  # the pool may be closed, or a client may have taken it
            sequence.remove(stream=stream_of(sequence.pool))


def _new_id() -> str:
    return f"transformers-{uuid.uuid4().hex}"


class Batch:
    """It removes the sequences that it has named itself, and never the caller's."""

    def __init__(self, pool: Pool, ids: Iterable[str], options: SequenceOptions) -> None:
        self.pool = pool
        self.windows = [layer.get("window", 0) for layer in pool.layout.layers]
        self._options = options
        self._own: set[Sequence] = set()
        weakref.finalize(self, _remove_all, self._own)
        self.sequences = [self._find_or_create(id) for id in ids]
        lengths = torch.tensor([check_sequence(sequence) for sequence in self.sequences], dtype=torch.long)
        columns = max(lengths.tolist(), default=0)
        self.is_real = torch.arange(columns) >= columns - lengths[:, None]  # [rows, columns], on the host

    def _find_or_create(self, id: str) -> Sequence:
        try:
            return self.pool[id]
        except NotFoundError:
            return self.pool.create(id, **self._options)

    @property
    def columns(self) -> int:
        return int(self.is_real.shape[1])

    def lengths(self) -> list[int]:
        """Raises if anyone else has changed one."""
        lengths: list[int] = self.is_real.sum(1).tolist()
        for sequence, length in zip(self.sequences, lengths, strict=True):
            if sequence.tokens != length:
                raise InvalidError(
                    f"the sequence {sequence.id!r} has {sequence.tokens} tokens, and the cache left it with "
                    f"{length}; make a new PoolCache"
                )
        return lengths

    def require_rows(self, rows: int) -> None:
        if not self.sequences:
            created = []
            for _ in range(rows):
                created.append(self.pool.create(_new_id(), **self._options))
                self._own.add(created[-1])
            self.sequences, self.is_real = created, torch.zeros((rows, 0), dtype=torch.bool)
        if rows != len(self.sequences):
            raise InvalidError(
                f"the input has {rows} rows, and the cache {len(self.sequences)}; "
                "for beams or several samples, call its batch_repeat_interleave() first"
            )

    def _fork(self, parent: Sequence, tokens: int | None = None) -> Sequence:
        child = parent.fork(_new_id(), tokens)
        self._own.add(child)
        return child

    def _remove_unused(self) -> None:
        unused = self._own - set(self.sequences)
        self._own -= unused
        _remove_all(unused)

    def select(self, rows: list[int]) -> None:
        """A row that is chosen again becomes a fork."""
        is_real, chosen = self.is_real[rows], []
        try:
            for row in rows:
                sequence = self.sequences[row]
                chosen.append(self._fork(sequence) if sequence in chosen else sequence)
            self.sequences, self.is_real = chosen, is_real
        finally:
            self._remove_unused()

    def fork(self) -> Batch:
        twin = Batch(self.pool, (), self._options)
        twin.sequences, twin.is_real = (
            [twin._fork(sequence) for sequence in self.sequences],
            self.is_real.clone(),
        )
        return twin

    def drop_columns(self, count: int) -> None:
        kept = self.is_real[:, : max(self.columns - count, 0)]
        changes = list(zip(self.sequences, self.lengths(), kept.sum(1).tolist(), strict=True))
        try:
            for sequence, _, tokens in changes:
                self._fork(sequence, tokens)  # fails just where a pop would, before any row has changed
        finally:
            self._remove_unused()
        for sequence, length, tokens in changes:
            sequence.pop(length - tokens, stream=stream_of(self.pool))
        self.is_real = kept

    def release(self) -> None:
        self.select([])
        self.is_real = torch.zeros((0, 0), dtype=torch.bool)
