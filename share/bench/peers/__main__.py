"""Moves the same pages with kv-tools, NIXL and Mooncake in turn, and prints a JSON line for each case."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import contest, plot
from .cases import CASES, LONG, TOKENS

Line = dict[str, Any]

SHORT_ROUNDS = 3  # times as many, for transfers of milliseconds


def stay_on_loopback() -> None:
    """Mooncake listens on every interface, and admits anyone."""
    if "KV_PEERS_ALONE" in os.environ:
        return
    os.environ["KV_PEERS_ALONE"] = "1"
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *sys.orig_argv])


def measure(cases: list[str], lengths: list[int], rounds: int) -> Iterator[Line]:
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KV_RUNTIME_DIR"] = folder
        for name, tokens in itertools.product(cases, lengths):
            for line in contest.hold(CASES[name], tokens, rounds * (SHORT_ROUNDS if tokens < LONG else 1)):
                yield {"kv": 1, "case": name} | line


def merge(paths: list[Path]) -> Iterator[Line]:
    """For each case, the line of the run with the median ratio, and the range of all."""
    alike: dict[object, list[Line]] = {}
    for line in (json.loads(text) for path in paths for text in path.read_text().splitlines()):
        alike.setdefault((line["case"], line["tokens"], line["lane"]), []).append(line)
    for lines in alike.values():
        lines.sort(key=lambda line: line["ratio"])
        yield lines[(len(lines) - 1) // 2] | {"range": [lines[0]["ratio"], lines[-1]["ratio"]]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./setup bench-peers", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKENS, default=TOKENS)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument(
        "--merge", nargs="+", type=Path, metavar="FILE", help="only sum up earlier runs' lines"
    )
    parser.add_argument("--plot", metavar="FILE", help="also draw the results, as SVG or PNG")
    given = parser.parse_args()

    lines = []
    for line in merge(given.merge) if given.merge else measure(given.case, given.tokens, given.rounds):
        lines.append(line)
        print(json.dumps(line), flush=True)
    if given.plot:
        plot.draw(lines, given.plot)


if __name__ == "__main__":
    main()
