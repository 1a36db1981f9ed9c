"""One rank of a peer: a process that maps the pool's own pages, and moves them when it is told to."""

import mmap
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import kvtools as kv

from .engines import QUIET, Engine, Job
from .pages import TOKEN, Numbers, Pages, Runs, runs_between

SLOTS = 2
SLOT_BYTES = 8 << 20
MOST_SOURCES = 2


@dataclass(frozen=True)
class Way:
    """Staged, whole pages pass through slots at the receiver, from where PyTorch lays them out."""

    pushes: bool
    staged_mib: int  # in a slot; 0 for straight from page to page

    def __str__(self) -> str:
        verb = "write" if self.pushes else "read"
        return f"{verb} {self.staged_mib} MiB at a time, then PyTorch" if self.staged_mib else verb


@dataclass(frozen=True)
class End:
    """What a rank tells the others of itself."""

    address: Any
    pages: Pages
    staging: int


@dataclass(frozen=True)
class Route:
    way: Way
    source: End
    source_table: Numbers
    target: End
    target_table: Numbers
    index: int  # among the target's routes
    signals: Connection  # to the other end, which says that a slot is full, or free again

    @property
    def pages_in_slot(self) -> int:
        return max(1, (self.way.staged_mib << 20) // self.source.pages.strides[0])

    def slot(self, chunk: int) -> Pages:
        base = self.target.staging + (self.index * SLOTS + chunk % SLOTS) * SLOT_BYTES
        return self.source.pages.like(base, self.pages_in_slot)

    @property
    def chunks(self) -> range:
        return range(-(-len(self.source_table) // self.pages_in_slot))

    def blocks_of(self, chunk: int) -> range:
        return range(len(self.source_table))[chunk * self.pages_in_slot :][: self.pages_in_slot]

    def runs_to_slot(self, chunk: int) -> Runs:
        pages = self.source_table[self.blocks_of(chunk)]
        return runs_between(self.source.pages, pages, self.slot(chunk), np.arange(len(pages)))

    def copies_from_slot(self, chunk: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        source, target = self.source.pages, self.target.pages
        slot, pages = self.slot(chunk).tensor(), target.tensor()[:, :, :, target.heads_from(source)]
        copies = []
        for place, block in enumerate(self.blocks_of(chunk)):
            page, first = divmod(block * source.shape[TOKEN], target.shape[TOKEN])
            copies.append(
                (pages[self.target_table[page], :, :, :, first : first + source.shape[TOKEN]], slot[place])
            )
        return copies


class Rank:
    def __init__(self, orders: Connection, engine: type[Engine], pool: str, rank: int) -> None:
        self.orders = orders
        self.pool = kv.AttachedPool(pool, rank=rank)
        torch.set_num_threads(
            max(1, len(os.sched_getaffinity(0)) // self.pool.layout.ranks)
        )  # as kv-serve does
        self.engine = engine(f"{pool}-{rank}")
        self.staging = mmap.mmap(-1, MOST_SOURCES * SLOTS * SLOT_BYTES, mmap.MAP_PRIVATE)
        self.staging.madvise(mmap.MADV_HUGEPAGE)
        pages, staging = Pages.of(self.pool), np.frombuffer(self.staging, np.uint8).ctypes.data
        self.engine.register(pages.base, pages.bytes)
        self.engine.register(staging, len(self.staging))
        self.end = End(self.engine.address(), pages, staging)
        self.names: dict[Any, str] = {}
        self.steps: list[Callable[[], object]] = []

    def introduce(self) -> End:
        return self.end

    def await_message(self, connection: Connection) -> None:
        self.engine.serve_until(connection.poll)
        connection.recv_bytes()

    def job(self, route: Route, runs: Runs) -> Job:
        address = (route.target if route.way.pushes else route.source).address
        if address not in self.names:
            self.names[address] = self.engine.connect(address)
        return self.engine.prepare(self.names[address], route.way.pushes, runs)

    def plan_direct(self, routes: list[Route]) -> None:
        jobs = [
            self.job(r, runs_between(r.source.pages, r.source_table, r.target.pages, r.target_table))
            for r in routes
        ]
        self.steps.append(lambda: [wait() for wait in [start() for start in jobs]])

    def plan_pulled_chunk(self, routes: list[Route], chunk: int) -> None:
        jobs = [self.job(route, route.runs_to_slot(chunk)) for route in routes]
        copies = [copy for route in routes for copy in route.copies_from_slot(chunk)]
        self.steps.append(lambda: [wait() for wait in [start() for start in jobs]])
        self.steps.append(lambda: [pages.copy_(slot) for pages, slot in copies])

    def plan_pushed_chunk(self, route: Route, chunk: int) -> None:
        job = self.job(route, route.runs_to_slot(chunk))
        if chunk >= SLOTS:
            self.steps.append(route.signals.recv_bytes)
        self.steps += [lambda: job()(), lambda: route.signals.send_bytes(b"full")]

    def plan_arriving_chunk(self, route: Route, chunk: int) -> None:
        copies = route.copies_from_slot(chunk)
        self.steps.append(lambda: self.await_message(route.signals))
        self.steps.append(lambda: [pages.copy_(slot) for pages, slot in copies])
        if chunk + SLOTS in route.chunks:
            self.steps.append(lambda: route.signals.send_bytes(b"free"))

    def plan(self, sends: bool, routes: list[Route]) -> None:
        """Does beforehand all that can be: the descriptor lists, the requests, and PyTorch's views."""
        self.steps, way = [], routes[0].way
        if not way.staged_mib and sends == way.pushes:
            self.plan_direct(routes)
        for chunk in routes[0].chunks if way.staged_mib else ():
            if way.pushes and sends:
                self.plan_pushed_chunk(routes[0], chunk)
            elif way.pushes:
                for route in routes:
                    self.plan_arriving_chunk(route, chunk)
            elif not sends:
                self.plan_pulled_chunk(routes, chunk)

    def run(self) -> None:
        """Reports when its own work began and ended, and then serves the others until they have ended too."""
        began = time.monotonic()
        for step in self.steps:
            step()
        self.orders.send((began, time.monotonic()) if self.steps else None)
        self.await_message(self.orders)


def serve(orders: Connection, engine: type[Engine], settings: dict[str, str], pool: str, number: int) -> None:
    os.environ.update(QUIET | settings)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        rank = Rank(orders, engine, pool, number)
        while True:
            method, *arguments = orders.recv()
            orders.send(getattr(rank, method)(*arguments))
    except Exception as error:
        orders.send(RuntimeError(f"{type(error).__name__}: {error}"))
        signal.pause()  # an end with orders unread would lose that answer
