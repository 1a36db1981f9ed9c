"""The scheduler's half: it offers finished prefills, and starts and cancels loads."""

from __future__ import annotations

import itertools
import logging
import re
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.v1.request import RequestStatus

from ..client import Client, list_pools
from ..errors import CancelledError, Error, UnsupportedError
from ..transceiver import Transceiver
from .handoff import Handoff
from .leases import Leases
from .messages import Handshake, Load, Orders
from .paging import Paging, is_recurrent

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

    from ..descriptors import Descriptor
    from .settings import Settings

LOGGER = logging.getLogger("vllm.kvtools")
COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
LONGEST_ID = 200  # of libkv's 255 bytes
OFFERS_REMEMBERED = 1024  # the requests that share a ticket come together
LATER_SAMPLE = re.compile(r"[1-9]\d*_")  # how vLLM begins their ids


@dataclass
class _Wish:
    """A decode request that has not been given blocks yet."""

    tokens: int
    handoff: Handoff | None  # None if it is unusable; the load then fails, as kv_load_failure_policy has it
    cached: int = 0


def _asks(request: Request, flag: str) -> bool:
    return isinstance(request.kv_transfer_params, dict) and bool(request.kv_transfer_params.get(flag))


def _is_near(pool: Descriptor) -> bool:
    if pool["name"] not in list_pools():
        return False
    with Client(pool["name"]) as client:
        return bool(client.describe()["pool"]["instance"] == pool["instance"])


def _address(pool: Descriptor) -> str:
    """Under Ray, the scheduler need not be on rank 0's host."""
    leader = pool["comm"]["peers"][0]
    if "host" not in leader or _is_near(pool["pool"]):
        return str(pool["pool"]["name"])
    return (
        f"[{leader['host']}]:{leader['port']}"
        if ":" in leader["host"]
        else f"{leader['host']}:{leader['port']}"
    )


class SchedulerSide:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        self._config, self._cache, self._settings = config, cache, settings
        # Decode computes at least the last token, to sample from it. Windows and states cannot go back for
        # that, and a drafter's last tokens are not final, so then prefill stops short too.
        self._left_to_decode: int = max(1, config.num_reprefillable_tokens)
        self._stops_short = bool(config.num_reprefillable_tokens) or any(
            is_recurrent(group) or group.sliding_window_reach for group in cache.kv_cache_groups
        )
        self._prefills: dict[str, int] = {}  # the tokens to offer
        self._wishes: dict[str, _Wish] = {}
        self._transfers: dict[str, int] = {}
        self._under_way: dict[int, tuple[str, Handoff]] = {}
        self._taken: deque[str] = deque(maxlen=OFFERS_REMEMBERED)
        self._leases = Leases(settings.key_file)
        self._orders = Orders()
        self._serials = itertools.count(1)
        self._links: tuple[Client, Transceiver] | tuple[()] = ()
        self._instance: str | None = None  # of the pool that they reach

    def connect(self, handshake: Handshake) -> None:
        """At the start, and at each call to wake up, even if the instance has not slept."""
        if self._instance == handshake.pool["pool"]["instance"]:
            return
        self._disconnect()
        options: dict[str, Any] = {"key_file": self._settings.key_file, "timeout": self._settings.timeout}
        address = _address(handshake.pool)
        self._links = self._client, self._transceiver = (
            Client(address, **options),
            Transceiver(address, **options),
        )
        self._paging = Paging(self._cache, handshake)
        self._instance = handshake.pool["pool"]["instance"]

    def _disconnect(self) -> None:
        for link in self._links:
            link.close()
        for transfer in list(self._under_way):
            self._end(transfer, has_failed=True)

    def close(self) -> None:
        self._disconnect()
        for request_id in list(self._wishes):
            self._drop_wish(request_id)

    def _name(self, request: Request) -> str:
        """Users choose request ids, and may repeat them."""
        return f"{ascii(request.request_id)[1:-1][:LONGEST_ID]}#{next(self._serials)}"

    def admit(self, request: Request) -> None:
        transfer = self._config.kv_transfer_config
        if _asks(request, "do_remote_prefill") and transfer.is_kv_consumer:
            self._admit_decode(request)
        elif _asks(request, "do_remote_decode") and transfer.is_kv_producer:
            self._admit_prefill(request)

    def _admit_prefill(self, request: Request) -> None:
        tokens = request.num_prompt_tokens - self._left_to_decode
        if tokens <= 0 or request.skip_reading_external_kv or request.resumable:
            return
        if self._stops_short and _cuts_media(request, tokens):
            return
        self._prefills[request.request_id] = tokens
        if self._stops_short:
            _shorten(request, tokens)
            request.truncate_block_hashes(self._cache.hash_block_size, self._config.num_hash_lookahead_tokens)

    def _admit_decode(self, request: Request) -> None:
        """A ticket serves once, but vLLM gives it to all samples and to all prompts of a batch."""
        if LATER_SAMPLE.match(request.request_id):  # another data-parallel engine may have the first
            return
        handoff = None
        try:
            handoff = Handoff.read(request)
            if handoff.offer in self._taken:
                return
            if not request.abort_immediately:  # it has no real prompt, and comes only to end the lease
                handoff.check_against(request)
        except Error as error:
            LOGGER.warning("request %s cannot use its prefill: %s", request.request_id, error)
            self._wishes[request.request_id] = _Wish(request.num_prompt_tokens - 1, None)
            if handoff is not None:
                self._leases.withdraw(handoff)
            return
        self._wishes[request.request_id] = _Wish(handoff.tokens, handoff)
        self._taken.append(handoff.offer)
        self._leases.keep(handoff)

    def count_missing(self, request: Request, cached: int) -> int:
        if (wish := self._wishes.get(request.request_id)) is None:
            return 0
        wish.cached = cached
        return max(wish.tokens - cached, 0)

    def load(self, request: Request, blocks: KVCacheBlocks, tokens: int, manager: KVCacheManager) -> None:
        request_id = request.request_id
        wish = self._wishes.get(request_id)
        if wish is not None and tokens:
            self._orders.loads[request_id] = None
            try:
                if wish.handoff is not None:
                    self._start(request, wish.handoff, blocks.get_block_ids(), wish.cached, tokens)
                    self._paging.keep_partial_blocks_uncached(manager, request_id, wish.tokens)
                    del self._wishes[request_id]
            except Error as error:
                LOGGER.warning("request %s cannot fetch its prefill: %s", request_id, error)
        self._drop_wish(request_id)

    def _start(
        self, request: Request, handoff: Handoff, block_ids: Sequence[list[int]], cached: int, tokens: int
    ) -> None:
        if cached + tokens != handoff.tokens:
            raise UnsupportedError(f"vLLM wants only {cached + tokens} of its {handoff.tokens} tokens")
        load = Load(self._name(request), self._paging.length(handoff.tokens), self._paging.tables(block_ids))
        transfer = self._transceiver.receive(
            handoff.ticket, as_id=load.id, first_token=cached, into=True, await_ranks=True, lossy=True
        )
        self._transfers[request.request_id] = transfer
        self._under_way[transfer] = (request.request_id, handoff)
        self._orders.loads[request.request_id] = load

    def _drop_wish(self, request_id: str) -> None:
        wish = self._wishes.pop(request_id, None)
        if wish is not None and wish.handoff is not None:
            self._leases.withdraw(wish.handoff)

    def _end(self, transfer: int, has_failed: bool) -> None:
        request_id, handoff = self._under_way.pop(transfer)
        # A request that has the id now is another one, if the workers were the first to see this end.
        is_current = self._transfers.get(request_id) == transfer
        if is_current:
            del self._transfers[request_id]
        if not has_failed:
            self._leases.forget(handoff)
            return
        self._leases.withdraw(handoff)
        if is_current:
            self._orders.failures.add(request_id)

    @property
    def is_receiving(self) -> bool:
        return bool(self._under_way)

    def take_orders(self) -> Orders:
        for event in self._transceiver.events() if self.is_receiving else ():
            if event.error is not None and not isinstance(event.error, CancelledError):
                LOGGER.warning("fetching %s has failed: %s", event.id, event.error)
            self._end(event.transfer, has_failed=event.error is not None)
        orders, self._orders = self._orders, Orders()
        return orders

    def finish(self, request: Request, block_ids: Sequence[list[int]]) -> dict[str, Any] | None:
        """Returns the kv_transfer_params of an offer, if it has made one."""
        self._drop_wish(request.request_id)
        if request.request_id in self._transfers:
            self._transceiver.cancel(self._transfers[request.request_id])
        tokens = self._prefills.pop(request.request_id, 0)
        if not tokens or request.status not in COMPLETE:
            return None
        computed = request.num_computed_tokens
        try:
            if computed < tokens or (computed > tokens and self._stops_short):
                raise UnsupportedError(f"vLLM has computed {computed} tokens, and decode needs {tokens}")
            return self._offer(request, tokens, block_ids).parameters(request)
        except Error as error:
            LOGGER.warning(
                "request %s cannot be offered, so decode will compute it: %s", request.request_id, error
            )
            return None

    def _offer(self, request: Request, tokens: int, block_ids: Sequence[list[int]]) -> Handoff:
        name, tables = self._name(request), self._paging.tables(block_ids)
        ticket = self._client.offer_blocks(
            name, self._paging.length(tokens), tables, lease=self._settings.lease
        )
        self._orders.offers[request.request_id] = name
        return Handoff(ticket, tokens)


def _cuts_media(request: Request, tokens: int) -> bool:
    """An image's tokens may see each other, and vLLM expects all of them in the prompt."""
    return any(item.mm_position.offset + item.mm_position.length > tokens for item in request.mm_features)


def _shorten(request: Request, tokens: int) -> None:
    """vLLM has no call for this; its own connectors change these fields too."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
