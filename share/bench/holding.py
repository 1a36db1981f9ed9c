#!/usr/bin/env python3
"""What it costs not to own a pool: transfers between adopted pools, and steps in an attached one.

Prints a JSON line for each case, with the median of its rounds and that of a baseline in the same run.
kv-serve and kv-ctl must be on the PATH.
"""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import kvtools as kv

LAYERS, HEADS, DIM, BLOCK, TOKENS = 32, 8, 128, 16, 4096  # 512 MiB of Llama-3.1-8B
ROUNDS, SEQUENCES, STEPS = 7, 8, 500


def report(case: str, work: Callable[[], object], baseline_name: str, baseline: Callable[[], object]) -> None:
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS):
        for times, run in zip(seconds, (work, baseline), strict=True):
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
    ours, theirs = map(statistics.median, seconds)
    print(json.dumps({"case": case, "seconds": ours, "baseline": baseline_name, "ratio": theirs / ours}))


def adopt(memory: Any) -> kv.AdoptedPool:
    layout = kv.Layout(layers=LAYERS, kv_heads=HEADS, head_dim=DIM, dtype="f16", tokens_per_block=BLOCK)
    arrays = [kv.LayerArrays(layer[..., :DIM], layer[..., DIM:]) for layer in memory.view(np.float16)]
    return kv.AdoptedPool(layout, dict(enumerate(arrays)))


def time_adopted() -> None:
    """In vLLM's default layout, with shuffled blocks."""
    random, blocks = np.random.default_rng(1), TOKENS // BLOCK
    source = random.integers(1 << 16, size=(LAYERS, blocks, BLOCK, HEADS, 2 * DIM), dtype=np.uint16)
    target, spare = np.ones_like(source), np.ones_like(source)
    sent, received = random.permutation(blocks), random.permutation(blocks)
    names = [f"holding-{os.getpid()}-{side}" for side in "ab"]
    with adopt(source) as a, adopt(target) as b, kv.Server(a, names[0]), kv.Server(b, names[1]):
        sender, receiver = map(kv.Client, names)

        def transfer() -> None:
            sequence = b.bind("s", TOKENS, [received])
            receiver.receive(sender.offer_blocks("s", TOKENS, [sent]), into=True)
            sequence.remove()
            a.wait_released("s")
            b.wait_released("s")

        report("adopted", transfer, "a copy by one core", lambda: np.copyto(spare, source))
    if not np.array_equal(target[:, received], source[:, sent]):
        raise SystemExit("the transfer has delivered wrong values")


def decode_in(pool: kv.Pool) -> None:
    sequences = [pool.create(f"s{i}") for i in range(SEQUENCES)]
    ids, lengths = [sequence.id for sequence in sequences], [1] * SEQUENCES
    with kv.Step(pool, own_kernels=True) as step:
        for _ in range(STEPS):
            with step.begin(ids, lengths):
                pass
    for sequence in sequences:
        sequence.remove()


def time_attached() -> None:
    name = f"holding-{os.getpid()}"
    geometry = f"--layers 2 --kv-heads {HEADS} --head-dim {DIM} --block {BLOCK} --tokens 65536 --device cpu"
    subprocess.run(
        ["kv-serve", "--name", name, *geometry.split(), "--daemon"], check=True, capture_output=True
    )
    try:
        with kv.AttachedPool(name) as attached, kv.Pool(attached.layout, device="cpu", tokens=65536) as own:
            report("attached", lambda: decode_in(attached), "a pool of its own", lambda: decode_in(own))
    finally:
        subprocess.run(["kv-ctl", name, "stop"], check=True, capture_output=True)


if __name__ == "__main__":
    time_adopted()
    time_attached()
