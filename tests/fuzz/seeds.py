#!/usr/bin/env python3
"""Writes a folder of first inputs for each fuzz target, most of them made by the tools on PATH.

Usage: seeds.py FOLDER
"""

import base64
import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSION_1 = ROOT / "tests/tools/v1"
DATA = Path(os.environ.get("KV_TEST_DATA", "/nonexistent"))
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "num_key_value_heads": 2, **SIZES}
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ".*_proj"}
CONVERSATIONS = 10


def run(command):
    return subprocess.run(["sh", "-ec", command], check=True, stdout=subprocess.PIPE).stdout


def text(tree):
    return json.dumps(tree).encode()


def members(files):
    return b"\n".join(b"@@ %s\n%s" % (name.encode(), contents) for name, contents in files.items())


def header_of(safetensors):
    """Without the offsets, which the targets fill in, and the digest, which zeros would fail."""
    header = json.loads(safetensors[8 : 8 + struct.unpack_from("<Q", safetensors)[0]])
    for entry in header.values():
        entry.pop("data_offsets", None)
        entry.pop("digest", None)
    return text(header)


def whole_safetensors(header):
    end = 0
    for entry in header.values():
        first, end = end, end + 4 * entry["shape"][0] * entry["shape"][1]
        entry["data_offsets"] = [first, end]
    return struct.pack("<Q", len(text(header))) + text(header) + b"<" * end


def unpacked(path):
    with tarfile.open(path) as archive:
        files = {
            Path(entry.name).name + "/" * i: archive.extractfile(entry).read()
            for i, entry in enumerate(archive)
        }
    return members(
        {name: header_of(data) if ".safetensors" in name else data for name, data in files.items()}
    )


def lora_header(*modules):
    header = {}
    for path, inputs, outputs in modules:
        header[f"base_model.model.{path}.lora_A.weight"] = {"dtype": "F32", "shape": [2, inputs]}
        header[f"base_model.model.{path}.lora_B.weight"] = {"dtype": "F32", "shape": [outputs, 2]}
    return header


def plain_adapter():
    header = lora_header(("model.layers.1.self_attn.k_proj", 16, 8))
    return {"adapter_config.json": text(CONFIG), "adapter_model.safetensors": whole_safetensors(header)}


def from_pools():
    """Gives descriptors of all kinds, and leaves the files that the tools write."""
    Path("config.json").write_bytes(text(LLAMA))
    for name, contents in plain_adapter().items():
        Path(name).write_bytes(contents)
    serve = "kv-serve --daemon --device cpu --model . --tokens 64 --block 4 --staging 2MiB --name"
    return run(f"""
        trap 'kv-ctl a stop; kv-ctl b stop' EXIT
        {serve} a --tp 2 --lora-size 1MiB --block-reuse --listen 127.0.0.1:0
        {serve} b --pp 2 --dtype fp8_e4m3
        kv-ctl a fill s --tokens 5; kv-ctl a fork s t; kv-ctl a window t --size 4 --sinks 1
        kv-send a s | tee ticket; kv-inspect a; kv-recv b --lossy <ticket
        kv-send a s -o a.safetensors; kv-send b s -o b.safetensors; kv-send a t -o rank.safetensors --rank 1
        kv-ctl a save pool.tar; kv-send b s -o s.tar.zst; kv-send b s -o s.tar.xz
        lora-load a . --task x; lora-load a --list; lora-load a --task x -o task.safetensors
        kv-inspect --plan a b; kv-inspect --compare a b; kv-inspect --diff a/s b/s || :; kv-inspect pool.tar
    """).splitlines()


def descriptors():
    lines = from_pools() + [run(f"kv-inspect --model {name}") for name in ("deepseek-v3.2", "t5-small")]
    yield from lines
    yield (VERSION_1 / "descriptor.json").read_bytes()
    yield b"[%s,\n%s]" % (lines[0], lines[1])
    yield lines[-1].decode().encode("utf-16")
    yield from (
        b'{"kv": 1, "comm": {"kind": %s}}' % rest
        for rest in (b'"mpi", "peers": [0]', b'"agent", "peers": [{"name": "a", "address": "AA=="}]')
    )


def exchanges():
    for path in (*Path().glob("[abr]*.safetensors"), VERSION_1 / "exchange.safetensors"):
        yield header_of(path.read_bytes())
        yield path.read_bytes()
    tensor = {"dtype": "F16", "shape": [1, 2, 3, 4]}
    yield text({f"layers.{layer}.{role}": tensor for layer in (0, 1) for role in ("key", "value")})
    yield from (path.read_bytes() for path in (*Path().glob("s.tar.*"), VERSION_1 / "pool.tar.gz"))


def packed(files):
    with tarfile.open("adapter.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for name in files:
            archive.add(name)
    yield Path("adapter.tar").read_bytes()
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, contents in files.items():
            archive.writestr(f"folder/{name}", contents)
    yield zipped.getvalue()


def adapters():
    layer = "model.layers.1."
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"^model.*(q|k)_proj": 8}, "use_rslora": True}
    query = lora_header((layer + "self_attn.q_proj", 16, 16))
    magnitudes = {
        f"base_model.model.{layer}self_attn.q_proj.lora_magnitude_vector": {"dtype": "F32", "shape": [16]}
    }
    experts = [(f"{layer}block_sparse_moe.experts.{expert}.w1", 16, 24) for expert in (0, 1)]
    for config, header in (
        (patterns, query),
        ({"use_dora": True}, query | magnitudes),
        ({}, lora_header((layer + "self_attn.qkv_proj", 16, 32), (layer + "mlp.gate_up_proj", 16, 48))),
        ({}, lora_header(*experts)),
        ({"fan_in_fan_out": True}, lora_header(("transformer.h.0.attn.c_attn", 16, 48))),
    ):
        yield members(
            {"adapter_config.json": text(CONFIG | config), "adapter_model.safetensors": text(header)}
        )

    shard = "adapter_model-00001-of-00001.safetensors"
    index = text({"weight_map": dict.fromkeys(query, shard)})
    yield members(
        {
            "adapter_config.json": text(CONFIG),
            "adapter_model.safetensors.index.json": index,
            shard: text(query),
        }
    )
    yield members({"task.safetensors": header_of(Path("task.safetensors").read_bytes())})
    yield from packed(plain_adapter())
    for path in sorted(DATA.glob("adapter-configs/*.json")):
        yield members({"adapter_config.json": path.read_bytes(), "adapter_model.safetensors": text(query)})


def npy(descr, columns, values):
    header = b"{'descr': '%s', 'fortran_order': False, 'shape': (1, 1, %d), }\n" % (descr, columns)
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + values


def arrays():
    for module, is_dora, count in ((2, 0, 48), (5, 1, 104), (5, 0, 128), (13, 0, 160)):
        config = npy(b"<i4", 4, struct.pack("<4i", module, 1, 2, is_dora))
        yield members({"config": config, "weights": npy(b"<f2", count + 2, b"\0<" * count + bytes(4))})


def states():
    comm = struct.pack("<?iQQi", True, 0, 1, 1, 5)
    cache = struct.pack(
        "<?Q2i5i?2iQ2i?i??2i",
        True,
        2,
        2,
        2,
        128,
        32,
        4,
        1,
        1,
        False,
        0,
        4,
        1,
        2,
        7,
        False,
        2,
        False,
        False,
        0,
        128,
    )
    encoded = base64.b64encode(comm + cache)
    body = text({"choices": [{"disaggregated_params": {"encoded_opaque_state": encoded.decode()}}]})
    yield from (
        comm + cache,
        encoded,
        body,
        body.decode().encode("utf-16"),
        b"data: %s\n\ndata: [DONE]\n\n" % body,
    )
    yield b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)


def settings():
    yield struct.pack("<IIqQQ", 8, 1, 10**9, 0, 6)
    yield from (
        b"1.5GiB",
        b"5%",
        b"8module-layers",
        b"1,2, 3",
        b"[::1]:7000",
        b"shm,tls",
        b"lbnhk",
        b"0f" * 16,
    )
    yield b"TORCHELASTIC_RUN_ID=a\nRANK=0\nWORLD_SIZE=2\nLOCAL_WORLD_SIZE=1\nMASTER_ADDR=h\nMASTER_PORT=1"
    yield b"OMPI_COMM_WORLD_RANK=0\nOMPI_COMM_WORLD_SIZE=1\nOMPI_COMM_WORLD_LOCAL_SIZE=1\nPMIX_NAMESPACE=1"
    yield b"PMI_RANK=0\nPMI_SIZE=1\nMPI_LOCALNRANKS=1\nPMI_FD=2"
    yield (
        b"SLURM_PROCID=0\nSLURM_JOB_ID=1\nSLURM_STEP_ID=0\nSLURM_STEP_NUM_TASKS=2\nSLURM_STEP_NUM_NODES=2\n"
        b"SLURM_STEP_NODELIST=rack[2-3]n[08,11],spare"
    )


def conversations():
    for choice in (hybrid + number for hybrid in (0, 0x80) for number in range(CONVERSATIONS)):
        yield bytes([choice])
        yield struct.pack("<BBBHQ", choice, 1, 1, 1, 1)


def all_seeds():
    configs = (*ROOT.glob("share/models/*.json"), *DATA.glob("model-configs/*.json"))
    return {
        "descriptor": list(descriptors()),
        "archive": map(unpacked, ("pool.tar", VERSION_1 / "sequence.tar", VERSION_1 / "pool.tar.gz")),
        "config": (path.read_bytes() for path in sorted(configs)),
        "exchange": exchanges(),
        "npy": arrays(),
        "peft": adapters(),
        "settings": settings(),
        "trace": [
            b'{"input_length": 9, "hash_ids": [1, "b", 3.0]}\r\n\n{"input_length": 4, "hash_ids": [%d]}'
            % 2**63
        ],
        "trtllm": states(),
        "wire": conversations(),
    }


def main():
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["KV_RUNTIME_DIR"] = scratch
        for target, seeds in all_seeds().items():
            (folder / target).mkdir(parents=True, exist_ok=True)
            for number, seed in enumerate(seeds):
                (folder / target / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
