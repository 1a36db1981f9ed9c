"""A rank's pages as addresses and tensors, which is how an engine would hand them to a peer."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

import kvtools as kv

Numbers: TypeAlias = NDArray[np.int64]
WORD = 8  # PyTorch copies rows fastest as words of this many bytes
LAYER, ROLE, HEAD, TOKEN = range(1, 5)


@dataclass(frozen=True)
class Runs:
    source: Numbers
    target: Numbers
    lengths: Numbers

    def merged(self) -> Runs:
        follows = np.ones(len(self.lengths), dtype=bool)
        for addresses in (self.source, self.target):
            follows[1:] &= addresses[1:] == (addresses + self.lengths)[:-1]
        follows[0] = False
        starts = np.flatnonzero(~follows)
        return Runs(self.source[starts], self.target[starts], np.add.reduceat(self.lengths, starts))


@dataclass(frozen=True)
class Pages:
    """The axes are page, layer, K or V, head, token and byte."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first_head: int

    @classmethod
    def of(cls, pool: kv.Pool) -> Pages:
        keys = pool.plane(0)
        try:
            roles, role_stride = 2, pool.plane(0, kv.Role.VALUE).address - keys.address
        except kv.NotFoundError:
            roles, role_stride = 1, 0
        pages, tokens, heads, dim = keys.shape
        page_stride, token_stride, head_stride, width = keys.strides
        layer_stride = pool.plane(1).address - keys.address
        shape = (pages, len(pool.layout.layers), roles, heads, tokens, dim * width)
        strides = (page_stride, layer_stride, role_stride, head_stride, token_stride, 1)
        return cls(keys.address, shape, strides, keys.first_head)

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape))

    def like(self, base: int, count: int) -> Pages:
        """So many pages of the same form, elsewhere."""
        return replace(self, base=base, shape=(count, *self.shape[1:]))

    def tensor(self) -> torch.Tensor:
        words = torch.frombuffer((ctypes.c_char * self.bytes).from_address(self.base), dtype=torch.int64)
        strides = [stride // WORD for stride in self.strides[:-1]]
        return words.as_strided((*self.shape[:-1], self.shape[-1] // WORD), (*strides, 1))

    def heads_from(self, source: Pages) -> slice:
        """Where a source's heads go."""
        first = source.first_head - self.first_head
        return slice(first, first + source.shape[HEAD])

    def starts(self, table: Numbers, heads: slice) -> Numbers:
        """The address of each head's tokens in these pages."""
        indices = (
            table,
            np.arange(self.shape[LAYER]),
            np.arange(self.shape[ROLE]),
            np.arange(self.shape[HEAD])[heads],
        )
        offsets = sum(index * stride for index, stride in zip(np.ix_(*indices), self.strides, strict=False))
        return np.ravel(self.base + offsets)


def runs_between(source: Pages, source_table: Numbers, target: Pages, target_table: Numbers) -> Runs:
    """For pages of one block size, which keep a head's tokens together."""
    sources = source.starts(source_table, slice(None))
    lengths = np.full_like(sources, source.shape[TOKEN] * source.shape[-1])
    return Runs(sources, target.starts(target_table, target.heads_from(source)), lengths).merged()
