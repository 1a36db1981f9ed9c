"""One process prefills, the tools move the cache, and another decodes as a single process would have."""

import json
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor

import engine
import pytest
import torch
from tiny_models import MAIN, assert_same, generate, prompt
from transformers import AutoTokenizer

import kvtools as kv

TEXT = (
    "A prefill server reads the whole prompt at once, and a decode server then writes one token at a time. "
)
ROUTES = {
    "shm": "kv-send prefill prompt | kv-recv decode --transport shm",
    "ucx": "kv-send prefill prompt | kv-recv decode --transport ucx",
    "archive": "kv-send prefill prompt -o prompt.tar.zst >/dev/null && kv-recv decode -i prompt.tar.zst",
    "resharded": """
        kv-serve --name split --layout split.json --device cpu --tokens 512 --daemon >/dev/null
        trap 'kv-ctl split stop >/dev/null' EXIT
        kv-send prefill prompt | kv-recv split >/dev/null && kv-send split prompt | kv-recv decode""",
}


@pytest.fixture(scope="module", autouse=True)
def runtime_folder():
    """One for the module, as the engines are."""
    with tempfile.TemporaryDirectory(prefix="kv-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KV_RUNTIME_DIR", folder)
        yield folder


@pytest.fixture(scope="module")
def engines(runtime_folder):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as prefill, ProcessPoolExecutor(1, spawn) as decode:
        pids = [process.submit(os.getpid) for process in (prefill, decode)]
        assert len({os.getpid(), *(pid.result() for pid in pids)}) == 3
        yield prefill, decode


@pytest.fixture(scope="module", params=["real", *MAIN])
def prefilled(request, engines):
    """The prompt, what a single process makes of it, and the prefill pool's layout."""
    name, ids = request.param, prompt(1, 45)
    if name == "real":
        name = request.getfixturevalue("real_model")
        ids = AutoTokenizer.from_pretrained(name)(TEXT * 6 + "In short,", return_tensors="pt").input_ids
    prefill, decode = engines
    source = prefill.submit(engine.start, name, "prefill", tokens_per_block=16)
    others = [
        decode.submit(engine.start, name, "decode", tokens_per_block=7, order="vllm"),
        prefill.submit(engine.prefill, ids[:, :-1].tolist()),
    ]
    with torch.no_grad():
        expected = generate(engine.load(name, "eager"), ids, attention_mask=torch.ones_like(ids))
    for future in others:
        future.result()
    yield ids, expected, source.result()
    for process in engines:
        process.submit(engine.stop).result()


@pytest.mark.parametrize("route", ROUTES)
def test_decoding_after_a_handoff(engines, prefilled, route, tmp_path):
    ids, expected, layout = prefilled
    with kv.Client("decode") as client:
        if route == "ucx" and "ucx" not in client.describe()["pool"]["transports"]:
            pytest.skip("this build or host has no UCX")
        client.clear()
    tp = 3 if layout.layers[0].get("kv_heads") == 3 else 2
    (tmp_path / "split.json").write_text(json.dumps(kv.Layout(base=layout, tp=tp, pp=2).describe()))
    received = json.loads(
        subprocess.check_output(["bash", "-eo", "pipefail", "-c", ROUTES[route]], cwd=tmp_path)
    )
    assert route not in ("shm", "ucx") or received["transfer"]["transport"] == route

    for attention in ("eager", "kvtools"):
        found = [
            torch.from_numpy(part)
            for part in engines[1].submit(engine.decode, ids.tolist(), attention).result()
        ]
        print(f"{attention}: the logits differ by {(found[1] - expected[1]).abs().max():.1e}")
        assert_same(found, expected)
