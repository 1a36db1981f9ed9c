"""A worker's half: it serves its rank of the pool, and says when libkv has let go of a request's blocks."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from ..adopt import AdoptedPool
from ..errors import Error, TimedOutError
from ..group import Group
from ..sequence import Sequence
from ..server import Server
from . import ranks
from .geometry import survey
from .messages import Handshake, Load, Orders

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

    from .settings import Settings

LOGGER = logging.getLogger("vllm.kvtools")


class WorkerSide:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        self._config, self._cache, self._settings = config, cache, settings
        self.handshake: Handshake | None = None
        # All of these are by request id.
        self._offered: dict[str, str] = {}
        self._arriving: dict[str, Sequence] = {}
        self._ended: dict[str, tuple[str | None, bool]] = {}  # the sequence if any, and whether it has failed

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        self.close()
        self._geometry = survey(self._config, self._cache, tensors)
        self.serve()

    def serve(self) -> None:
        """All ranks call this together."""
        if self.handshake is not None:
            return
        geometry, settings = self._geometry, self._settings
        self._pool = AdoptedPool(
            geometry.layout,
            geometry.arrays,
            rank=ranks.own(),
            fixed_scales=True,  # which only an 8-bit pool heeds
            legacy_ipc=settings.legacy_ipc,
            threads=settings.threads,
            staging_bytes=settings.staging_bytes,
        )
        with Group(ranks.own(), geometry.layout.ranks, allgather=ranks.gather_bytes) as group:
            self._server = Server(
                self._pool,
                self._pool_name(),
                group=group,
                listen=settings.listen,
                advertise=settings.advertise,
                key_file=settings.key_file,
                transports=settings.transports,
            )
        self.handshake = Handshake(self._server.describe(), geometry.is_packed)
        if ranks.own() == 0:
            LOGGER.info("the KV cache is the pool %s", self._server.name)

    def _pool_name(self) -> str:
        parallel = self._config.parallel_config
        name = self._settings.name or f"vllm-{self._config.kv_transfer_config.engine_id[:8]}"
        return f"{name}-dp{parallel.data_parallel_index}" if parallel.data_parallel_index else name

    def close(self) -> None:
        if self.handshake is not None:
            self.handshake = None
            self._pool.close()

    def follow(self, orders: Orders) -> None:
        self._offered |= orders.offers
        for request_id, load in orders.loads.items():
            if load is None or not self._bind(request_id, load):
                self._ended[request_id] = (None, True)
        for request_id in orders.failures & self._arriving.keys():
            self._end(request_id, has_failed=True)

    def _bind(self, request_id: str, load: Load) -> bool:
        # vLLM may have queued the zeroing of these blocks.
        stream = None if self._pool.gpu is None else torch.cuda.current_stream()
        try:
            self._arriving[request_id] = self._pool.bind(load.id, load.tokens, load.tables, stream=stream)
        except Error as error:
            LOGGER.warning("request %s cannot be loaded: %s", request_id, error)
        return request_id in self._arriving

    def _end(self, request_id: str, has_failed: bool) -> None:
        sequence = self._arriving.pop(request_id)
        self._ended[request_id] = (sequence.id, has_failed)
        try:
            sequence.remove()
        except Error as error:  # an operator has removed it
            LOGGER.debug("%s", error)

    def _look_at(self, request_id: str) -> None:
        try:
            has_failed = self._arriving[request_id].wait_receive(0) is not None
        except TimedOutError:
            return
        except Error:
            has_failed = True
        self._end(request_id, has_failed)

    def _is_released(self, id: str | None) -> bool:
        return id is None or self._pool.closed or self._pool.is_released(id)

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for request_id in list(self._arriving):
            self._look_at(request_id)
        for request_id, (id, has_failed) in list(self._ended.items()):
            if self._is_released(id):
                del self._ended[request_id]
                results.finished_recving.add(request_id)
                if has_failed:
                    results.failed_recving.add(request_id)
        for request_id, id in list(self._offered.items()):
            if self._is_released(id):
                del self._offered[request_id]
                results.finished_sending.add(request_id)
        return results
