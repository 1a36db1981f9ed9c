"""vLLM's groups of blocks as libkv's block tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

    from .messages import Handshake


def check_support(config: VllmConfig, cache: KVCacheConfig) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("kv-tools does not take vLLM's context parallelism")
    if config.kv_transfer_config.enable_kv_checksum:  # those cover tokens that stay behind, and so fail loads
        raise UnsupportedError("kv-tools does not take enable_kv_checksum")
    if not cache.kv_cache_groups:
        raise UnsupportedError("this model has no KV cache for kv-tools to move")
    for group in cache.kv_cache_groups:
        manager = group.manager_cls
        if manager not in (FullAttentionManager, SlidingWindowManager, MambaManager):
            raise UnsupportedError(
                f"kv-tools does not know which tokens vLLM's {manager.__name__} keeps; "
                "try --disable-hybrid-kv-cache-manager"
            )
        if group.host_resident or not group.enable_kv_transfer or group.prefix_replay_tokens:
            raise UnsupportedError(
                f"kv-tools does not take a {manager.__name__} whose cache is on the host, private or replayed"
            )


def is_recurrent(group: KVCacheGroup) -> bool:
    return group.manager_cls is MambaManager


def round_up(tokens: int, block: int) -> int:
    return -(-tokens // block) * block


def window_of(group: KVCacheGroup, is_packed: bool) -> int:
    """The tokens that vLLM keeps for the next one to see; or whole blocks that always cover them."""
    reach: int = group.sliding_window_reach
    return round_up(reach + group.block_size - 1, group.block_size) if reach and is_packed else reach


class Paging:
    """For the scheduler, which knows the pool by its handshake."""

    def __init__(self, cache: KVCacheConfig, handshake: Handshake) -> None:
        self._groups = cache.kv_cache_groups
        self._block: int = handshake.pool["cache"]["tokens_per_block"]
        self._is_packed = handshake.is_packed

    def length(self, tokens: int) -> int:
        """Of the sequence that carries them."""
        return round_up(tokens, self._block) if self._is_packed else tokens

    def tables(self, block_ids: Sequence[list[int]]) -> list[list[int]]:
        return [self._table(group, blocks) for group, blocks in zip(self._groups, block_ids, strict=True)]

    def _table(self, group: KVCacheGroup, blocks: list[int]) -> list[int]:
        if is_recurrent(group):  # earlier states come before the present one, and scratch for drafts after it
            present = max(len(blocks) - 1 - group.manager_config.params.num_speculative_blocks, 0)
            return blocks[present : present + 1]
        parts = group.block_size // self._block
        return blocks if parts == 1 else [block * parts + part for block in blocks for part in range(parts)]

    def keep_partial_blocks_uncached(self, manager: KVCacheManager, request_id: str, tokens: int) -> None:
        """A window begins within a block. Another request must not find that, and read its earlier tokens."""
        for group, blocks in zip(self._groups, manager.coordinator.single_type_managers, strict=True):
            if window := window_of(group, self._is_packed):
                first_whole = round_up(self.length(tokens) - window, group.block_size) // group.block_size
                if first_whole > blocks.num_cached_block.get(request_id, 0):
                    blocks.num_cached_block[request_id] = first_whole
