"""Moves the same pages with kv-tools, NIXL and Mooncake in turn, and prints a JSON line for each case."""

import argparse
import json
import os
import sys
import tempfile

from . import contest, plot
from .cases import CASES, LONG, TOKENS

SHORT_ROUNDS = 3  # times as many, for transfers of milliseconds


def stay_on_loopback() -> None:
    """Mooncake listens on every interface, and admits anyone."""
    if "KV_PEERS_ALONE" in os.environ:
        return
    os.environ["KV_PEERS_ALONE"] = "1"
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *sys.orig_argv])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./setup bench-peers", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKENS, default=TOKENS)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--plot", metavar="FILE", help="also draw the results, as SVG or PNG")
    options = parser.parse_args()
    stay_on_loopback()

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KV_RUNTIME_DIR"] = folder
        for name, tokens in ((name, tokens) for name in options.case for tokens in options.tokens):
            for line in contest.hold(
                CASES[name], tokens, options.rounds * (SHORT_ROUNDS if tokens < LONG else 1)
            ):
                lines.append({"kv": 1, "case": name} | line)
                print(json.dumps(lines[-1]), flush=True)
    if options.plot:
        plot.draw(lines, options.plot)


if __name__ == "__main__":
    main()
