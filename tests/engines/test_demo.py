"""The examples: that of ./setup demo-llm, and that of the manual."""

import re
import subprocess
import sys
from pathlib import Path

from support import example_in

import kvtools as kv

DEMO = Path(__file__).parents[2] / "share/examples/demo_llm.py"


def test_the_demo_continues_the_prompt(real_model):
    command = [sys.executable, DEMO, real_model, "--tokens", "256", "--new-tokens", "8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert re.search(r"kv-send prefill prompt \| kv-recv decode\n[\d.]+ MiB by shm", result.stdout)
    assert re.search(
        r"(?s)continues:\n\s+\w.*Time to first token.*recomputing.*the same tokens", result.stdout
    )


def test_the_manuals_example(real_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.sub(r'(?m)^name = ".*"$', f"name = {real_model!r}", example_in("kv-transformers.7")), names)
    assert kv.describe_file("req-7.safetensors")["seq"]["tokens"] == names["ids"].shape[1] - 1
