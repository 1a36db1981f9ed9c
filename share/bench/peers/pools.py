"""The two pools of a case, which kv-serve holds. All contenders use the same pages."""

import ctypes
import os
import random
import subprocess
import time
from contextlib import ExitStack

import numpy as np

import kvtools as kv
from kvtools._c import check, ffi, lib

from .cases import Case, Split
from .pages import Numbers, Pages

SEQUENCE = "prompt"
FEWEST_TOKENS = 2048  # in a pool, so that the pages of a short sequence are scattered too


class Side:
    def __init__(self, stack: ExitStack, name: str, model: str, split: Split, tokens: int) -> None:
        self.name = f"peers-{os.getpid()}-{name}"
        room = max(tokens, FEWEST_TOKENS)
        flags = f"--name {self.name} {model} {split.flags} --tokens {room} --device cpu --listen 127.0.0.1:0"
        subprocess.run(["kv-serve", *flags.split(), "--daemon"], check=True, stdout=subprocess.DEVNULL)
        self.client = stack.enter_context(kv.Client(self.name, timeout=600))
        stack.callback(self.client.stop)
        self.shuffle_pages(room // split.block)
        self.ranks = [stack.enter_context(kv.AttachedPool(self.name, rank=rank)) for rank in range(split.tp)]

    def shuffle_pages(self, count: int) -> None:
        ids = [str(number) for number in range(count)]
        for id in ids:
            self.client.fill(id, 1)
        random.Random(self.name[-6:]).shuffle(ids)
        self.client.remove(*ids)

    def tables(self) -> list[Numbers]:
        tables = [np.array(rank[SEQUENCE].pages(0).pages, dtype=np.int64) for rank in self.ranks]
        if any(np.count_nonzero(abs(np.diff(table)) == 1) > 2 + len(table) / 10 for table in tables):
            raise SystemExit("the pages are not shuffled")
        return tables

    def digest(self) -> str:
        return str(self.client.describe(SEQUENCE)["seq"]["digest"])


class Pools:
    def __init__(self, stack: ExitStack, case: Case, tokens: int) -> None:
        _, model = case.model(tokens)
        self.source = Side(stack, "source", model, case.source, tokens)
        self.target = Side(stack, "target", model, case.target, tokens)
        self.source.client.fill(SEQUENCE, tokens, seed=1)
        self.digest = self.source.digest()
        self.bytes = self.target.client.receive(self.source.client.offer(SEQUENCE))["transfer"]["bytes"]
        self.ballast = np.ones(16 << 20, dtype=np.int64)

    def empty_caches(self) -> None:
        self.ballast.max()

    def spoil(self) -> None:
        """So that no transfer passes for the one before."""
        for rank in self.target.ranks:
            pages = Pages.of(rank)
            ctypes.memset(pages.base, 0, pages.bytes)

    def is_right(self) -> bool:
        """The digest reads one of the ranks that hold the same heads, and the others must equal it."""
        pages, tables = [Pages.of(rank) for rank in self.target.ranks], self.target.tables()
        first = pages[0].tensor()
        replicas = [(p.tensor(), t) for p, t in zip(pages[1:], tables[1:], strict=True) if p.first_head == 0]
        return self.target.digest() == self.digest and all(
            first[ours].equal(replica[theirs])
            for replica, table in replicas
            for ours, theirs in zip(tables[0], table, strict=True)
        )

    def transfer(self, transport: str) -> float:
        """kv-tools' own turn: the seconds from asking for a ticket until the sequence is visible."""
        self.target.client.remove(SEQUENCE)
        while self.target.client.describe()["pool"]["pages_used"]:  # attached ranks let go a moment later
            time.sleep(0.01)

        # As a C program would call, and as the peers do: with nothing left for Python to convert.
        name, ticket = ffi.new("char[]", transport.encode()), ffi.new("kv_descriptor **")
        options = ffi.new(
            "kv_receive_options *", {"size": ffi.sizeof("kv_receive_options"), "transport": name}
        )
        with self.source.client._use as sender, self.target.client._use as receiver:
            self.empty_caches()
            began = time.monotonic()
            check(lib.kv_client_offer(sender, SEQUENCE.encode(), ffi.NULL, ticket))
            check(lib.kv_client_receive(receiver, ticket[0], options, ffi.NULL))
            seconds = time.monotonic() - began
        lib.kv_descriptor_free(ticket[0])
        return seconds
