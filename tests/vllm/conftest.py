"""Keeps vLLM on this host and on its CPU. All of this must come before vLLM's first import."""

import os

import pytest

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # importing takes far longer than any test
}

import host_platform  # noqa: E402, F401
from instance import Instance  # noqa: E402


@pytest.fixture
def start(tmp_path):
    """Starts vLLM instances, which end with the test."""
    instances = []

    def start_one(name, role, model="llama", **options):
        instances.append(Instance(tmp_path, name, role, model, **options))
        instances[-1].await_start()
        return instances[-1]

    yield start_one
    for instance in instances:
        instance.stop()
