"""Sends and receives that an engine starts, and that then run without it. See kv-transceiver(3)."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _c, descriptors
from ._c import Path, Struct, check, lib
from ._handle import Handle, use_if_given, wait_in_slices
from .descriptors import Descriptor
from .errors import Error, _error_for
from .group import Group
from .transfers import OfferOptions, ReceiveOptions, options_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


class EventKind(enum.IntFlag):
    """Each transfer ends in exactly one SENT or RECEIVED, whether or not it succeeds."""

    OFFERED = lib.KV_OFFERED
    SENT = lib.KV_SENT
    RECEIVED = lib.KV_RECEIVED
    ANY = lib.KV_ANY_EVENT


@dataclass(frozen=True)
class Event:
    transfer: int
    kind: EventKind
    id: str  # of the sequence in this pool
    descriptor: Descriptor | None  # the ticket, or a receive's result
    error: Error | None  # why the transfer has failed


class Transceiver(Handle):
    """Any thread may call at any time. Closing cancels whatever has not ended."""

    def __init__(
        self,
        pool: str,
        *,
        key_file: Path | None = None,
        timeout: float | None = None,
        concurrency: int | None = None,
        group: Group | None = None,
    ) -> None:
        """`pool` is a name or "HOST:PORT". With a group, all ranks make the same calls."""
        with use_if_given("group", group, Group) as ranks:
            options = Struct(
                "kv_transceiver_options",
                key_file=key_file,
                timeout=timeout,
                concurrency=concurrency,
                group=ranks,
            )
            self._create(
                "kv_transceiver",
                (lib.kv_transceiver_open, _c.text("pool", pool), options),
                lib.kv_transceiver_close,
                group,
            )
        self._group = group

    def fileno(self) -> int:
        """Readable while there is an event. With a group, events come only by waiting."""
        with self._use as transceiver:
            return int(lib.kv_transceiver_fd(transceiver))

    def send(self, id: str, **options: Unpack[OfferOptions]) -> int:
        """Returns the transfer's number. Its ticket, and any failure, come as events."""
        arguments = (_c.text("id", id), options_for("kv_offer_options", options))
        with self._use as transceiver:
            return int(_c.result("kv_transfer", lib.kv_transceiver_send, transceiver, *arguments))

    def receive(self, ticket: Mapping[str, Any], **options: Unpack[ReceiveOptions]) -> int:
        """Returns the transfer's number."""
        arguments = (descriptors._to_c("ticket", ticket), options_for("kv_receive_options", options))
        with self._use as transceiver:
            return int(_c.result("kv_transfer", lib.kv_transceiver_receive, transceiver, *arguments))

    def receive_sync(self, ticket: Mapping[str, Any], **options: Unpack[ReceiveOptions]) -> Descriptor:
        """Waits for the receive, which leaves no event. Ctrl-C waits for it too."""
        arguments = (descriptors._to_c("ticket", ticket), options_for("kv_receive_options", options))
        with self._use as transceiver, use_if_given("group", self._group, Group):
            return descriptors._ask(lib.kv_transceiver_receive_sync, transceiver, *arguments)

    def wait(self, kinds: EventKind = EventKind.ANY, count: int = 1, timeout: float = 60) -> None:
        """Until `count` events of these kinds can be taken, or no more can come; else TimedOutError."""
        wish = (_c.unsigned("kinds", kinds, 32), _c.unsigned("count", count))
        if self._group is None:
            wait_in_slices(
                self._use, lambda own, seconds: lib.kv_transceiver_wait(own, *wish, seconds), timeout
            )
            return
        # The call is collective, and ranks would not agree on the number of slices.
        with self._use as transceiver, self._group._use:
            check(lib.kv_transceiver_wait(transceiver, *wish, timeout))

    def next(self, kinds: EventKind = EventKind.ANY) -> Event | None:
        """Takes the oldest event of these kinds, without waiting."""
        event = _c.sized("kv_event")
        with self._use as transceiver:
            status = lib.kv_transceiver_next(transceiver, _c.unsigned("kinds", kinds, 32), event)
            if status == lib.KV_NOT_FOUND:
                return None
            check(status)
        return Event(
            event.transfer,
            EventKind(event.kind),
            _c.from_text(event.id),
            descriptors._take(event.descriptor) if event.descriptor else None,
            _error_for(event.status, event.error) if event.status else None,
        )

    def events(self, kinds: EventKind = EventKind.ANY) -> Iterator[Event]:
        """Takes all that there are, without waiting."""
        while (event := self.next(kinds)) is not None:
            yield event

    def pending(self, kinds: EventKind = EventKind.ANY) -> int:
        """How many events of these kinds have yet to come."""
        with self._use as transceiver:
            return int(lib.kv_transceiver_pending(transceiver, _c.unsigned("kinds", kinds, 32)))

    def cancel(self, transfer: int) -> None:
        with self._use as transceiver:
            check(lib.kv_transceiver_cancel(transceiver, _c.unsigned("transfer", transfer)))

    def renew(self, transfer: int, lease: float) -> None:
        """Makes a send's lease last at least this many seconds from now."""
        with self._use as transceiver:
            check(lib.kv_transceiver_renew(transceiver, _c.unsigned("transfer", transfer), lease))
