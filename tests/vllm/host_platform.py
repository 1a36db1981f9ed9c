"""Lets vLLM plan for a GPU's attention back ends on a CPU. Their kernels are never called."""

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform


class HostPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "checking_worker.CheckingWorker"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return selected_backend.get_path()

    @classmethod
    def get_device_communicator_cls(cls):
        return Platform.get_device_communicator_cls()

    @classmethod
    def import_kernels(cls):
        pass


vllm.platforms._current_platform = HostPlatform()
