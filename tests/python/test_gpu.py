"""CUDA tensors and streams, on the stand-in GPU of the build that the tools are from."""

import shutil
from pathlib import Path

import pytest
from support import run_script


def test_device_tensors_and_streams():
    runner = Path(shutil.which("kv-serve")).parents[1] / "tests/fake-gpu/run"
    if not runner.exists():
        pytest.skip("this build has no CUDA back end, and so no stand-in GPU")
    run_script("import on_gpu; on_gpu.main()", runner)
