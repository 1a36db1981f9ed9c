"""Serving a pool, from libkv's own threads, to the tools and to other pools."""

import logging
import select
import socket
import threading
from typing import Literal

from . import _c, descriptors
from ._c import Path, Pointer, Struct, ffi, lib
from ._handle import CLOSING_SECONDS, Handle, use, use_if_given, wait_in_slices
from .descriptors import Descriptor
from .errors import TimedOutError
from .group import Group
from .lora import LoraCache
from .pool import Pool

LOGGER = logging.getLogger("kvtools.server")
LEVELS = {
    lib.KV_LOG_ERROR: logging.ERROR,
    lib.KV_LOG_WARNING: logging.WARNING,
    lib.KV_LOG_INFO: logging.INFO,
    lib.KV_LOG_DEBUG: logging.DEBUG,
}
LONGEST_LINE = 65536


def _relay(reader: socket.socket, name: str) -> None:
    with reader:
        while packet := reader.recv(LONGEST_LINE):
            LOGGER.log(LEVELS[packet[0]], "%s: %s", name, packet[1:].decode(errors="replace"))


class _Log:
    """Has a server with those options pass its lines to LOGGER, at the level that it has now."""

    def __init__(self, name: str, options: Pointer) -> None:
        reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._fd = writer.detach()  # a socket object could be collected before the server
        self._thread = threading.Thread(target=_relay, args=(reader, name), name="kvtools log", daemon=True)
        self._thread.start()
        wanted = [level for level, pythons in LEVELS.items() if LOGGER.isEnabledFor(pythons)]
        options.log = ffi.addressof(lib, "log_to_socket")
        options.log_context = ffi.cast("void *", self._fd)
        options.log_level = max(wanted, default=lib.KV_LOG_ERROR)

    def free_after(self, server: Pointer) -> None:
        lib.kv_server_free(server)
        with socket.socket(fileno=self._fd) as writer:
            writer.shutdown(socket.SHUT_WR)  # closing would not do while a forked child has it too
        # A daemon thread that is still writing to standard error at exit aborts the interpreter.
        if threading.current_thread() is not self._thread:
            self._thread.join(CLOSING_SECONDS)


class Server(Handle):
    """Serves until it is closed or collected. Every rank starts one, and that returns once all have."""

    def __init__(
        self,
        pool: Pool,
        name: str,
        *,
        listen: str | None = None,
        advertise: str | None = None,
        addresses: Literal["socket", "agent", "mpi"] | None = None,
        key_file: Path | None = None,
        transports: str | None = None,
        timeout: float | None = None,
        drain_timeout: float | None = None,
        group: Group | None = None,
        job: Group | None = None,
        lora: LoraCache | None = None,
    ) -> None:
        """The keywords are the fields of kv_server_options."""
        fields = dict(locals())
        del fields["self"], fields["pool"]
        with (
            use("pool", pool, Pool) as served,
            use_if_given("group", group, Group) as fields["group"],
            use_if_given("job", job, Group) as fields["job"],
            use_if_given("lora", lora, LoraCache) as fields["lora"],
        ):
            options = Struct("kv_server_options", **fields)
            log = _Log(name, options.pointer)
            self._create("kv_server", (lib.kv_server_start, served, options), log.free_after, pool, lora)
        self.name = name
        self._turn = threading.RLock()

    def describe(self) -> Descriptor:
        """The whole pool, as it was when the ranks had joined."""
        with self._use as server, self._turn:
            return descriptors._ask(lib.kv_server_describe, server)

    def fileno(self) -> int:
        """Readable once the server has been asked to stop, or has lost a rank or its GPU."""
        with self._use as server:
            return int(lib.kv_server_stop_fd(server))

    def wait(self, timeout: float = float("inf")) -> bool:
        """Whether fileno() has become readable in that time."""
        poller = select.poll()
        poller.register(self.fileno(), select.POLLIN)
        try:
            wait_in_slices(
                self._use, lambda _, seconds: 0 if poller.poll(seconds * 1000) else lib.KV_TIMEOUT, timeout
            )
        except TimedOutError:
            return False
        return True

    def request_stop(self) -> None:
        with self._use as server:
            lib.kv_server_request_stop(server)

    def request_drain(self) -> None:
        """Refuses new transfers, and asks itself to stop once those under way have ended."""
        with self._use as server:
            lib.kv_server_request_drain(server)

    def stop(self) -> None:
        """As close(), but it raises if the pool had lost a rank or its GPU."""
        try:
            with self._use as server, self._turn:
                _c.run(lib.kv_server_stop, server)
        finally:
            self.close()
