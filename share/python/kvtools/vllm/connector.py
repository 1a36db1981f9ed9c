"""vLLM's connector interface, on the scheduler's half and the workers'."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from .messages import Handshake, Orders
from .paging import check_support
from .scheduler import SchedulerSide
from .settings import Settings
from .worker import WorkerSide

if TYPE_CHECKING:
    import torch
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class KvToolsConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    _cache_hit_source = CacheHitSource.P2P

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        check_support(vllm_config, kv_cache_config)
        self._side: SchedulerSide | WorkerSide
        if role == KVConnectorRole.SCHEDULER:
            self._side = self._scheduler = SchedulerSide(vllm_config, kv_cache_config, settings)
        else:
            self._side = self._worker = WorkerSide(vllm_config, kv_cache_config, settings)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        settings = Settings.read(kv_transfer_config.kv_connector_extra_config)
        return KVCacheAccess.LEGACY_IPC if settings.legacy_ipc else KVCacheAccess.IN_PROCESS

    def shutdown(self) -> None:
        self._side.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        self._scheduler.connect(metadata[0, 0])

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.count_missing(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """None, since vLLM would skip zeroing their blocks, and a load writes only the tokens that exist."""
        return ()

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.load(request, blocks, num_external_tokens, self._kv_cache_manager)

    def build_connector_meta(self, scheduler_output: object) -> Orders:
        return self._scheduler.take_orders()

    def has_pending_push_work(self) -> bool:
        """Keeps the engine stepping: the workers may end a request before its transfer's event is taken."""
        return self._scheduler.is_receiving

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        parameters = self._scheduler.finish(request, block_ids)
        return parameters is not None, parameters

    # In each worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.close()

    def restore_kv_caches(self) -> None:
        self._worker.serve()

    def get_handshake_metadata(self) -> Handshake | None:
        return self._worker.handshake

    def start_load_kv(self, forward_context: object, **_: object) -> None:
        self._worker.follow(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    # Transfers run between a request's passes and never within one, so CUDA graphs stay whole.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **_: object) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
