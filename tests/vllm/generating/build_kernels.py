"""Compiles vLLM's CPU kernels, from its source package, into FOLDER. The wheel on PyPI has only CUDA's.

They are built for AVX2 and without oneDNN, which vLLM's own build would fetch from GitHub.
Usage: build_kernels.py FOLDER
"""

import os
import re
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from torch.utils import cpp_extension

SOURCES = """activation block_table cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu fp8_quant
    input_batch layernorm mamba_cpu mla_decode pos_encoding sampling_kernels sgl-kernels/fla spec_decode_utils
    topk_topp_exact torch_bindings utils"""
FLAGS = "-std=c++20 -O1 -w -fopenmp -mavx2 -mf16c -mfma -DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2"
ONEDNN_CONDITION = r"#if defined\(__AVX512F__\) \|\| defined\(__AVX2__\) \|\| +\\\n.*\\\n.*__s390x__\)"


def unpack(folder, release):
    download = ["download", "--no-deps", "--no-binary", "vllm", "--no-build-isolation", f"vllm=={release}"]
    environment = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": release}
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, env=environment, check=True)
    with tarfile.open(folder / f"vllm-{release}.tar.gz") as archive:
        archive.extractall(folder, [one for one in archive if "/csrc/" in one.name], filter="data")
    return folder / f"vllm-{release}/csrc"


def build(folder, release):
    sources = unpack(folder, release)
    subprocess.run([sys.executable, "generate_cpu_attn_dispatch.py"], cwd=sources / "cpu", check=True)
    bindings = sources / "cpu/torch_bindings.cpp"
    text, count = re.subn(ONEDNN_CONDITION, "#if 0", bindings.read_text())
    assert count == 1, "vLLM has changed how it binds oneDNN"
    bindings.write_text(text)
    cpp_extension.load(
        "_C_AVX2",
        [str(sources / f"cpu/{name}.cpp") for name in SOURCES.split()],
        extra_cflags=FLAGS.split(),
        extra_ldflags=["-fopenmp", "-lnuma"],
        extra_include_paths=[str(sources)],
        build_directory=str(folder),
        is_python_module=False,
    )
    (folder / release).touch()


if __name__ == "__main__":
    folder, release = Path(sys.argv[1]), version("vllm")
    if not (folder / release).exists():
        folder.mkdir(exist_ok=True)
        os.environ.setdefault("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        build(folder, release)
