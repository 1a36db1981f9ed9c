"""Renews the leases of requests that wait their turn, and gives back the offers that they no longer need."""

import logging
import threading
import time

from ..client import Client
from ..errors import Error
from .handoff import Handoff

LOGGER = logging.getLogger("vllm.kvtools")
RENEWALS_PER_LEASE = 3
SHORTEST_INTERVAL = 0.1
TIMEOUT = 5.0  # a request that fails is made good by the next renewal, or by the lease's end


class Leases:
    """No call waits. Each sender has a thread while there is work for it, so a dead one delays no other."""

    def __init__(self, key_file: str | None) -> None:
        self._key_file = key_file
        self._changed = threading.Condition()
        # By sender and offer: when to renew it, or None to withdraw it.
        self._errands: dict[str, dict[str, tuple[Handoff, float | None]]] = {}

    def keep(self, handoff: Handoff) -> None:
        self._plan(handoff, time.monotonic() + _interval(handoff))

    def withdraw(self, handoff: Handoff) -> None:
        self._plan(handoff, None)

    def forget(self, handoff: Handoff) -> None:
        with self._changed:
            self._errands.get(handoff.sender, {}).pop(handoff.offer, None)

    def _plan(self, handoff: Handoff, due: float | None) -> None:
        with self._changed:
            if handoff.sender not in self._errands:
                self._errands[handoff.sender] = {}
                threading.Thread(
                    target=self._run, args=(handoff.sender,), name="kvtools leases", daemon=True
                ).start()
            self._errands[handoff.sender][handoff.offer] = (handoff, due)
            self._changed.notify_all()

    def _await_errands(self, sender: str) -> list[tuple[Handoff, float | None]]:
        """Empty once there will be no more."""
        with self._changed:
            while errands := self._errands[sender]:
                now = time.monotonic()
                pause = min(due or now for _, due in errands.values()) - now
                if pause > 0:
                    self._changed.wait(pause)
                    continue
                ripe = [(handoff, due) for handoff, due in errands.values() if (due or now) <= now]
                for handoff, due in ripe:
                    del errands[handoff.offer]
                    if due is not None:
                        errands[handoff.offer] = (handoff, now + _interval(handoff))
                return ripe
            del self._errands[sender]
            return []

    def _run(self, sender: str) -> None:
        while errands := self._await_errands(sender):
            try:
                with Client(errands[0][0].ticket, key_file=self._key_file, timeout=TIMEOUT) as client:
                    for handoff, due in errands:
                        _tell(client, handoff, is_wanted=due is not None)
            except Error as error:
                LOGGER.debug("cannot reach a prefill instance about its leases: %s", error)


def _interval(handoff: Handoff) -> float:
    return max(handoff.lease / RENEWALS_PER_LEASE, SHORTEST_INTERVAL)


def _tell(client: Client, handoff: Handoff, is_wanted: bool) -> None:
    try:
        if is_wanted:
            client.renew(handoff.ticket, handoff.lease)
        else:
            client.withdraw(handoff.ticket)
    except Error as error:
        if error.temporary:
            raise
        LOGGER.debug("the offer %s has ended already: %s", handoff.offer, error)
