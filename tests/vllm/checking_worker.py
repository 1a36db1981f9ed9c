"""A worker with vLLM's own layers, cache tensors and connector calls, but no weights.

Its forward pass checks every cached value that the pass would read, and writes those of the new tokens.
"""

from collections import Counter
from dataclasses import dataclass

import known_values
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import (
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.kv_connector import get_kv_connector
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


@dataclass
class Progress:
    history: list
    tables: list


class CheckingWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.requests, self.computed = {}, Counter()

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(self.model_config.dtype):
            self.model = initialize_model(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return 64 << 20

    def initialize_from_config(self, cache):
        ensure_kv_transfer_initialized(self.vllm_config, cache)
        kernel_block = self.vllm_config.additional_config.get("kernel_block")
        self.tensors = allocate_kv_cache(
            cache,
            self.device,
            self.cache_config.get_resolved_kv_cache_layout(),
            kernel_block and [kernel_block] * len(cache.kv_cache_groups),
            allocate=lambda size: torch.full((size,), 0x7F, dtype=torch.int8),
        )
        self.groups = [
            [self.pages_of(name, group) for name in group.layer_names] for group in cache.kv_cache_groups
        ]
        self.connector = get_kv_connector(self.vllm_config, self.tensors)

    def pages_of(self, name, group):
        if isinstance(group.kv_cache_specs[name], MambaSpec):
            return known_values.StatePages(name, group, self.tensors[name])
        heads = 1 if self.model_config.use_mla else self.model_config.get_total_num_kv_heads()
        module = self.compilation_config.static_forward_context[name]
        return known_values.AttentionPages(name, module, group, self.tensors[name], heads)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_kv_connector_handshake_metadata(self):
        place = (get_pp_group().rank_in_group, get_tp_group().rank_in_group)
        return {place: get_kv_transfer_group().get_handshake_metadata()}

    def follow(self, step):
        """Returns how many tokens each scheduled request has."""
        assert not step.kv_cache_block_copies
        for id in step.finished_req_ids:
            self.requests.pop(id, None)
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = Progress([], [list(table) for table in new.block_ids])
            known_values.extend_history(self.requests[new.req_id].history, new.prefill_token_ids)
        old = step.scheduled_cached_reqs
        for id, tables in zip(old.req_ids, old.new_block_ids, strict=True):
            for table, more in zip(self.requests[id].tables, tables or (), strict=False):
                table += more
        computed = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        return computed | dict(zip(old.req_ids, old.num_computed_tokens, strict=True))

    def forward(self, id, computed, count):
        request = self.requests[id]
        self.computed[id] += count
        for table, layers in zip(request.tables, self.groups, strict=True):
            for pages in layers:
                pages.advance(table, request.history, computed, computed + count)
        if computed + count < len(request.history):
            return []
        sampled = [known_values.next_token(request.history)]
        known_values.extend_history(request.history, sampled)
        return sampled

    def execute_model(self, step):
        computed = self.follow(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        sampled = [self.forward(id, computed[id], count) for id, count in step.num_scheduled_tokens.items()]
        self.output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)
        self.output.kv_connector_output = self.connector.post_forward(step.finished_req_ids)
        return None

    def sample_tokens(self, grammar):
        return self.output

    def count_computed(self, id):
        return self.computed[id]

    def sleep_and_wake(self):
        get_kv_transfer_group().unregister_kv_caches()
        get_kv_transfer_group().restore_kv_caches()

    def shutdown(self):
        ensure_kv_transfer_shutdown()
