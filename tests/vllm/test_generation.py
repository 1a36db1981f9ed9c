"""A real model behind vllm serve and the example proxy, beside a single instance."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import tool

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = "--dtype float32 --enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 400M"
OPTIONS += " --gpu-memory-utilization 0.1"
TEXT = (ROOT / "LICENSE").read_text()
PATIENCE = 600

pytestmark = pytest.mark.skipif(
    "KV_TEST_VLLM_KERNELS" not in os.environ,
    reason="./setup test-vllm builds vLLM's CPU kernels only for AVX2",
)


class Service:
    def __init__(self, stack, *command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
        self.process = subprocess.Popen(
            [sys.executable, *command, *address], env=environment, process_group=0
        )
        stack.callback(self.kill)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def post(self, path, body):
        request = urllib.request.Request(
            f"{self.url}/v1/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=PATIENCE
        ) as reply:
            return reply.read().decode()

    def await_start(self):
        deadline = time.monotonic() + PATIENCE
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.2)

    def complete(self, prompt):
        body = dict(prompt=prompt, temperature=0, max_tokens=24, return_token_ids=True)
        return json.loads(self.post("completions", body))["choices"][0]["token_ids"]

    def chat(self, question):
        body = dict(messages=[dict(role="user", content=question)], temperature=0, max_tokens=24, stream=True)
        events = [
            line[6:] for line in self.post("chat/completions", body).splitlines() if line[:7] == "data: {"
        ]
        return "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)


def serve(stack, *options, **transfer):
    if transfer:
        ours = dict(kv_connector="KvToolsConnector", kv_connector_module_path="kvtools.vllm")
        options += ("--kv-transfer-config", json.dumps(ours | transfer))
    return Service(
        stack, ROOT / "tests/vllm/generating/run_vllm.py", "serve", MODEL, *OPTIONS.split(), *options
    )


def test_greedy_tokens_are_those_of_a_single_instance():
    with ExitStack() as stack:
        single = serve(stack)
        prefill = serve(
            stack, "-pp", "2", kv_role="kv_producer", kv_connector_extra_config={"name": "prefill"}
        )
        decode = serve(stack, kv_role="kv_consumer", kv_connector_extra_config={"name": "decode"})
        proxy = Service(
            stack, ROOT / "share/examples/vllm_proxy.py", "--prefill", prefill.url, "--decode", decode.url
        )
        for service in (single, prefill, decode, proxy):
            service.await_start()

        for prompt in (TEXT[500:1200], TEXT[1500:4500], TEXT[1500:5500]):
            assert proxy.complete(prompt) == single.complete(prompt)
        assert proxy.chat(TEXT[6000:7000]) == single.chat(TEXT[6000:7000]) != ""
        sender, receiver = (tool("kv-inspect", name)["pool"] for name in ("prefill", "decode"))
        assert (sender["counters"]["sent"], receiver["counters"]["received"]) == (4, 4)
        assert sender["pages_used"] == receiver["pages_used"] == 0

        for body in ([], {"prompt": TEXT * 2}):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                proxy.post("completions", body)
        prefill.kill()
        with pytest.raises(urllib.error.HTTPError, match="502"):
            proxy.complete(TEXT[:100])
