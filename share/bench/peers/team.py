"""A peer's ranks at both ends. Between its turns they are stopped, so that none of their threads can spin."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import rank
from .engines import Engine
from .pools import Pools
from .rank import End, Route, Way

PATIENCE = 120

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([rank.__name__])


class Team:
    def __init__(self, engine: type[Engine], settings: dict[str, str], pools: Pools) -> None:
        self.pools, self.settings = pools, settings
        self.orders, self.processes = [], []
        for side in (pools.source, pools.target):
            for number in range(len(side.ranks)):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=rank.serve, args=(theirs, engine, settings, side.name, number), daemon=True
                )
                process.start()
                theirs.close()
                self.orders.append(ours)
                self.processes.append(process)
        self.ends: list[End] = []

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def answers(self) -> list[Any]:
        answers = []
        for orders in self.orders:
            if not orders.poll(PATIENCE):
                raise RuntimeError(f"a rank has not answered for {PATIENCE} seconds")
            answers.append(orders.recv())
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def tell_all(self, *message: object) -> list[Any]:
        for orders in self.orders:
            orders.send(message)
        return self.answers()

    def signal_all(self, number: int) -> None:
        for process in self.processes:
            if process.pid:
                os.kill(process.pid, number)

    @contextmanager
    def awake(self) -> Iterator[None]:
        self.signal_all(signal.SIGCONT)
        try:
            yield
        except BaseException:
            self.close()
            raise
        self.signal_all(signal.SIGSTOP)

    def plan(self, way: Way, share: float) -> None:
        """For the first `share` of the blocks."""
        sources, targets = len(self.pools.source.ranks), len(self.pools.target.ranks)
        tables = self.pools.source.tables() + self.pools.target.tables()
        tables = [table[: round(len(table) * share)] for table in tables]
        routes: list[list[Route]] = [[] for _ in self.orders]
        for source in range(sources):
            target = sources + source * targets // sources
            ends = (self.ends[source], tables[source], self.ends[target], tables[target], len(routes[target]))
            for number, signals in zip((source, target), context.Pipe(), strict=True):
                routes[number].append(Route(way, *ends, signals))
        for number, orders in enumerate(self.orders):
            orders.send(("plan", number < sources, routes[number]))
        self.answers()

    def transfer(self, way: Way, share: float = 1) -> float:
        """The seconds from when the first rank begins until the last has ended."""
        with self.awake():
            self.ends = self.ends or self.tell_all("introduce")
            self.plan(way, share)
            self.pools.empty_caches()
            spans = [span for span in self.tell_all("run") if span]
            self.tell_all("the others have ended")
        return float(max(end for _, end in spans) - min(start for start, _ in spans))
