#!/usr/bin/env python3
"""Whether time and memory follow the work: at 64 ranks to 72, a million tokens, and 100,000 sequences.

Each case runs at that size and at a smaller one. Its line has both costs, and as `ratio` how much more a unit
of work costs at the full size: 1 is in proportion, and a quadratic cost would give the ratio of the sizes.
The arguments name the parts to run. The tools must be on the PATH.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import kvtools as kv

# The amount of work and its cost, for each case.
Costs = dict[str, tuple[float, float]]

NARROW = "--layers 2 --kv-heads 2 --head-dim 16"


def run(command: str) -> str:
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(work: Callable[[], object], rounds: int = 1) -> float:
    fastest = float("inf")
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        fastest = min(fastest, time.perf_counter() - began)
    return fastest


@contextmanager
def pool(name: str, flags: str) -> Iterator[kv.Client]:
    run(f"kv-serve --name {name} {flags} --device cpu --staging 2MiB --listen 127.0.0.1:0 --daemon")
    with kv.Client(name, timeout=600) as client:
        try:
            yield client
        finally:
            client.stop()


def private_bytes(pids: list[int]) -> int:
    """Without the pages themselves, which are shared memory."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon:"))


def pids_of(*clients: kv.Client) -> list[int]:
    return [pid for client in clients for pid in client.describe()["pool"]["pids"]]


def transfer(source: kv.Client, target: kv.Client, id: str, transport: str) -> float:
    """The faster of two, after one that connects and verifies."""

    def once(verify: bool = False) -> None:
        target.receive(source.offer(id), as_id="copy", transport=transport, verify=verify)
        target.remove("copy")

    once(verify=True)
    return seconds(once, 2)


def measure_ranks(share: int) -> Costs:
    """The work is the routes: the pairs of ranks that have something to exchange."""
    costs: Costs = {}
    for axis, kind in (("pp", "stages"), ("cp", "context")):
        splits: list[dict[str, Any]] = [{"tp": 8 // share, axis: count} for count in (8, 9)]
        source, target = (kv.Layout(model="llama-3.1-70b", **split) for split in splits)
        plan = partial(source.plan, target, 1 << 20)
        routes = len(plan()["plan"]["routes"])
        costs[f"plan-{kind}"] = routes, seconds(plan, 9)

        flags = f"--layers 72 --kv-heads 8 --head-dim 4 --tokens 4608 --tp {8 // share} --{axis}"
        with pool("a", f"{flags} 8") as a, pool("b", f"{flags} 9") as b:
            a.fill("s", 4608 // share)
            costs[f"transfer-{kind}"] = routes, transfer(a, b, "s", "shm")
            costs[f"bytes-{kind}"] = routes, private_bytes(pids_of(a, b))
    return costs


def measure_tokens(share: int) -> Costs:
    tokens = (1 << 20) // share
    flags = f"{NARROW} --tokens {2 * tokens}"
    with (
        pool("a", f"{flags} --tp 2 --block 16 --block-reuse") as a,
        pool("b", f"{flags} --cp 3 --block 24") as b,
    ):
        costs = {"fill": seconds(lambda: a.fill("s", tokens, token_ids=range(tokens)))}
        costs["fork"] = seconds(lambda: a.fork("s", "t", tokens - 1))
        costs["digest"] = seconds(lambda: a.describe("s"), 2)
        costs |= {transport: transfer(a, b, "s", transport) for transport in ("shm", "tcp")}
        costs["export"] = seconds(lambda: a.export_file("s", "s.tar"), 2)
        costs["import"] = seconds(lambda: b.import_file("s.tar"))
        costs["bytes"] = private_bytes(pids_of(a, b))
    return {name: (tokens, cost) for name, cost in costs.items()}


def measure_sequences(share: int) -> Costs:
    """Every other sequence is a fork. The leases differ, as those of several engines would."""
    count = 100_000 // share
    pairs = [(f"parent-{number}", f"child-{number}") for number in range(count // 2)]
    ids = [id for pair in pairs for id in pair]
    with pool("a", f"{NARROW} --tp 2 --block 4 --tokens {8 * count}") as a:
        pids = pids_of(a)
        costs = {
            "create": seconds(lambda: [(a.fill(parent, 6), a.fork(parent, child)) for parent, child in pairs])
        }
        costs["bytes"] = private_bytes(pids)
        costs["list"] = seconds(lambda: run("kv-inspect a --table"))
        costs["metrics"] = seconds(lambda: run("kv-inspect --prometheus a"))
        costs["offer"] = seconds(
            lambda: [a.offer(id, lease=(600, 900)[place % 2]) for place, id in enumerate(ids)]
        )
        costs["cancel"] = seconds(lambda: list(map(a.cancel, ids)))
        costs["save"] = seconds(lambda: a.save("pool.tar"))
        costs["clear"] = seconds(a.clear)
        costs["restore"] = seconds(lambda: a.import_file("pool.tar"))
        costs["remove"] = seconds(lambda: a.remove(*ids))
    return {name: (count, cost) for name, cost in costs.items()}


PARTS = {"ranks": measure_ranks, "tokens": measure_tokens, "sequences": measure_sequences}


def main() -> None:
    for part in sys.argv[1:] or PARTS:
        small, full = (PARTS[part](share) for share in (8, 1))
        for name, (work, cost) in full.items():
            ratio = cost / work / (small[name][1] / small[name][0])
            line = {"case": f"{part}-{name}", "work": [small[name][0], work], "ratio": round(ratio, 2)}
            unit = "bytes" if name.startswith("bytes") else "seconds"
            print(json.dumps(line | {unit: [round(small[name][1], 6), round(cost, 6)]}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.chdir(folder)
        os.environ["KV_RUNTIME_DIR"] = folder
        main()
