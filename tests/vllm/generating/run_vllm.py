"""The vllm command, with the kernels of build_kernels.py and the model runner that vLLM has for other CPUs.

On x86 it would need a Triton for CPUs, which has no package. Spawned workers import this file too.
"""

import os
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class PlatformWithoutTriton(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.environ["KV_TEST_VLLM_KERNELS"] + "/_C_AVX2.so")


vllm.platforms._current_platform = PlatformWithoutTriton()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
