"""vLLM's engine core, with its scheduler and its worker processes, in a process that a test can steer."""

import importlib
import json
import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.request import Request

import kvtools as kv

PATIENCE = 60
COMMON = dict(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=2048,
)
MODELS = {
    "llama": dict(model_type="llama", architectures=["LlamaForCausalLM"]),
    "windows": dict(
        model_type="gemma3_text",
        architectures=["Gemma3ForCausalLM"],
        sliding_window=40,
        layer_types=["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    ),
    "two block sizes": dict(
        model_type="gemma4_text",
        architectures=["Gemma4ForCausalLM"],
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"] * 2,
        global_head_dim=64,
        hidden_size_per_layer_input=0,
    ),
    "mla": dict(
        model_type="deepseek_v3",
        architectures=["DeepseekV3ForCausalLM"],
        num_key_value_heads=4,
        head_dim=64,
        first_k_dense_replace=4,
        q_lora_rank=32,
    ),
    "recurrent": dict(
        model_type="qwen3_next",
        architectures=["Qwen3NextForCausalLM"],
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        num_experts=2,
        num_experts_per_tok=1,
    ),
}

# Once, before any worker is forked.
for module in ("transformers", "gemma3", "deepseek_v2", "qwen3_next"):
    importlib.import_module(f"vllm.model_executor.models.{module}")
importlib.import_module("checking_worker")


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    reason: str | None = None
    parameters: dict | None = None


class Engine:
    """The public methods are the instance's."""

    def __init__(self, checksums=False, **arguments):
        config = EngineArgs(**arguments).create_engine_config()
        config.kv_transfer_config.enable_kv_checksum = checksums  # only now, since vLLM wants a GPU for it
        self.core = EngineCore(config, MultiprocExecutor, False)
        self.answers = {}
        self.is_held = False

    def _step(self):
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        for output in (one for batch in (outputs or {}).values() for one in batch.outputs):
            answer = self.answers[output.request_id]
            answer.tokens += output.new_token_ids
            answer.reason = None if output.finish_reason is None else str(output.finish_reason)
            answer.parameters = json.loads(json.dumps(output.kv_transfer_params))
        return executed

    def _serve(self, pipe):
        while True:
            if pipe.poll(0 if not self.is_held and self._step() else 0.001):
                method, arguments = pipe.recv()
                pipe.send((None, getattr(self, method)(*arguments)))

    def add(self, id, prompt, count, parameters=None, options=None):
        sampling = SamplingParams(
            max_tokens=count, ignore_eos=True, extra_args={"kv_transfer_params": parameters}
        )
        self.answers[id] = Answer()
        self.core.add_request(
            Request(id, prompt, sampling, None, block_hasher=self.core.request_block_hasher, **options or {})
        )

    def abort(self, id):
        self.core.abort_requests([id])

    def hold(self, is_held):
        self.is_held = is_held

    def step(self, count):
        for _ in range(count):
            self._step()

    def peek(self, id):
        return self.answers[id]

    def status(self, id):
        request = self.core.scheduler.requests.get(id)
        return request and request.status.name

    def prompt_length(self, id):
        return self.core.scheduler.requests[id].num_prompt_tokens

    def block_sizes(self):
        return {group.block_size for group in self.core.scheduler.kv_cache_config.kv_cache_groups}

    def computed(self, id):
        return max(self.core.collective_rpc("count_computed", args=(id,)))

    def blocks_used(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # one is the null block

    def remembered(self):
        """Whatever the scheduler or the connector's half in it still has of requests."""
        side = self.core.scheduler.connector._scheduler
        kept = {name: value for name, value in vars(side).items() if isinstance(value, dict | set) and value}
        return [*self.core.scheduler.requests, *kept]

    def sleep_and_wake(self):
        self.core.collective_rpc("sleep_and_wake")
        self.core._set_kv_connector_handshake_metadata()

    def wake_up(self):
        self.core.wake_up()

    def shutdown(self):
        self.is_held = True
        self.core.shutdown()


def _run(pipe, arguments, environment):
    os.setpgid(0, 0)
    os.environ |= environment
    try:
        engine = Engine(**arguments)
        pipe.send((None, None))
        engine._serve(pipe)
    except BaseException:
        pipe.send((traceback.format_exc(), None))
        signal.pause()


def prompt_of(length, first=0):
    """Prompts with different first tokens share no block."""
    return [first, *(token * 7 % 250 for token in range(1, length))]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it has not happened"
        time.sleep(0.005)
    return result


class Instance:
    def __init__(
        self, folder, name, role, model, *, environment=None, settings=None, policy="fail", **options
    ):
        self.name = name
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(COMMON | MODELS[model]))
        arguments = dict(
            model=str(folder / name),
            served_model_name=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="bfloat16",
            attention_backend="TRITON_MLA" if model == "mla" else "TRITON_ATTN",
            block_size=16,
            num_gpu_blocks_override=256,
            max_model_len=512,
            max_num_batched_tokens=128,
            max_num_seqs=16,
            distributed_executor_backend="mp",
            kv_transfer_config=dict(
                kv_connector="KvToolsConnector",
                kv_connector_module_path="kvtools.vllm",
                kv_role=role,
                kv_load_failure_policy=policy,
                kv_connector_extra_config=dict(name=name, threads=1) | (settings or {}),
            ),
        )
        self.pipe, far_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_run, args=(far_end, arguments | options, environment or {})
        )
        self.process.start()

    def await_start(self):
        self._reply()

    def _reply(self):
        assert self.pipe.poll(PATIENCE), f"{self.name} does not answer"
        failure, result = self.pipe.recv()
        if failure:
            raise RuntimeError(f"{self.name} has failed: {failure}")
        return result

    def __getattr__(self, method):
        def call(*arguments):
            self.pipe.send((method, arguments))
            return self._reply()

        return call

    def answer(self, id):
        eventually(lambda: self.peek(id).reason)
        return self.peek(id)

    def prefill(self, id, prompt):
        """As a proxy does. Returns what that passes on."""
        self.add(id, prompt, 1, {"do_remote_decode": True})
        return self.answer(id).parameters

    def pool(self):
        with kv.Client(self.name) as client:
            return client.describe()["pool"]

    def await_empty(self):
        eventually(lambda: not self.remembered() and not self.blocks_used())
        pool = self.pool()
        assert (pool["pages_used"], pool["sequences"], pool["transfers"]) == (0, [], [])

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self.process.join()
