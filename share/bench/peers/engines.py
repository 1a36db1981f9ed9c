"""The two peers behind one interface. Each is imported only in the processes of its ranks."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from .pages import Runs

# Starts a prepared transfer, and gives the call that waits for it.
Job = Callable[[], Callable[[], None]]

MOST_QUEUED = 1024  # Mooncake fails a batch that overflows its queue


class Engine(Protocol):
    def __init__(self, name: str) -> None: ...
    def register(self, base: int, size: int) -> None: ...
    def address(self) -> Any: ...
    def connect(self, address: Any) -> str: ...
    def prepare(self, peer: str, pushes: bool, runs: Runs) -> Job: ...
    def serve_until(self, is_over: Callable[[], bool]) -> None:
        """For a rank that the other end reads or writes. With nothing to do, it need not wait."""


class Nixl:
    """Its progress thread spins, which with more ranks than cores costs most of its speed. Its default
    error handling would rule out shared memory."""

    def __init__(self, name: str) -> None:
        import nixl

        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})

    def register(self, base: int, size: int) -> None:
        self.agent.register_memory([(base, size, 0, "")], "DRAM")

    def address(self) -> Any:
        return self.agent.get_agent_metadata()

    def connect(self, address: Any) -> str:
        return str(self.agent.add_remote_agent(address).decode())

    def prepare(self, peer: str, pushes: bool, runs: Runs) -> Job:
        ends = (runs.source, runs.target) if pushes else (runs.target, runs.source)
        lists = [np.stack([at, runs.lengths, 0 * at], axis=1).astype(np.uint64) for at in ends]
        local, remote = (self.agent.get_xfer_descs(descriptors, "DRAM") for descriptors in lists)
        handle = self.agent.initialize_xfer("WRITE" if pushes else "READ", local, remote, peer)

        def wait() -> None:
            while (state := self.agent.check_xfer_state(handle)) == "PROC":
                os.sched_yield()
            if state != "DONE":
                raise RuntimeError(f"a transfer has ended as {state}")

        def start() -> Callable[[], None]:
            self.agent.transfer(handle)
            return wait

        return start

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        while os.environ["UCX_TLS"] == "tcp" and not is_over():
            self.agent.get_new_notifs()
            os.sched_yield()


class Mooncake:
    def __init__(self, name: str) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        os.nice(19)  # this thread spins while it waits, and should leave the cores to those that do the work

    @staticmethod
    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"a call has failed with {status}")

    def register(self, base: int, size: int) -> None:
        self.check(self.engine.register_memory(base, size))

    def address(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, address: Any) -> str:
        return str(address)

    def prepare(self, peer: str, pushes: bool, runs: Runs) -> Job:
        ends = (runs.source, runs.target) if pushes else (runs.target, runs.source)
        lists = [numbers.tolist() for numbers in (*ends, runs.lengths)]
        first, *rest = (
            [numbers[at : at + MOST_QUEUED] for numbers in lists]
            for at in range(0, len(runs.lengths), MOST_QUEUED)
        )
        submit = self.engine.batch_transfer_async_write if pushes else self.engine.batch_transfer_async_read

        def wait(batch: int) -> None:
            self.check(self.engine.get_batch_transfer_status([batch]) if batch else -1)

        def finish(batch: int) -> None:
            wait(batch)
            for later in rest:
                wait(submit(peer, *later))

        return lambda: partial(finish, submit(peer, *first))

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        """It has threads for that."""


@dataclass(frozen=True)
class Peer:
    """Mooncake's build has no transport for one host, so its TCP stands for both lanes."""

    name: str
    engine: type[Engine]
    lanes: tuple[str, ...]
    settings: tuple[dict[str, str], ...]  # of the environment; each is tried


QUIET = {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR", "UCX_NET_DEVICES": "lo"}
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "512K", "UCX_TCP_RX_SEG_SIZE": "520K"}
LARGE_SLICES = {"MC_FORCE_TCP": "1", "MC_TCP_SLICE_SIZE": "262144"}

PEERS = (
    Peer("NIXL", Nixl, ("host",), ({"UCX_TLS": "sm,self"},)),
    Peer("NIXL", Nixl, ("tcp",), ({"UCX_TLS": "tcp"}, {"UCX_TLS": "tcp"} | LARGE_SEGMENTS)),
    Peer(
        "Mooncake", Mooncake, ("host", "tcp"), (LARGE_SLICES, LARGE_SLICES | {"MC_TCP_LANES_PER_PEER": "1"})
    ),
)
