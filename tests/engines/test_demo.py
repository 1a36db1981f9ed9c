"""The example behind ./setup demo-llm."""

import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "share/examples/demo_llm.py"


def test_the_demo_continues_the_prompt(real_model):
    command = [sys.executable, DEMO, real_model, "--tokens", "256", "--new-tokens", "8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert re.search(r"kv-send prefill prompt \| kv-recv decode\n[\d.]+ MiB by shm", result.stdout)
    assert re.search(
        r"(?s)continues:\n\s+\w.*Time to first token.*recomputing.*the same tokens", result.stdout
    )
