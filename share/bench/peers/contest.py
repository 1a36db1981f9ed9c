"""Finds each peer's best way for a case, and then lets all take turns."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .cases import LANES, Case
from .engines import PEERS, Peer
from .pools import Pools
from .rank import Way
from .team import Team

OURS = "kv-tools"
TRIAL_TOKENS = 2048
FAILURES = (RuntimeError, OSError, EOFError)
RAW_UCX_CASES = {"host": "shm-reshard-vs-ucx", "tcp": "ucx-tcp"}


@dataclass
class Contender:
    name: str
    lanes: tuple[str, ...]
    how: str
    transfer: Callable[[], float]
    moves_pages: bool = True
    seconds: list[float] = field(default_factory=list)


def ways_for(case: Case) -> list[Way]:
    sizes = [0] if case.source == case.target else [0, 1, 4] if case.keeps_blocks else [1, 4]
    return [Way(pushes, size) for pushes in (False, True) for size in sizes]


def try_ways(team: Team, case: Case, tokens: int) -> list[tuple[float, Way, Team]]:
    share = min(1, TRIAL_TOKENS / tokens)
    return [(min(team.transfer(way, share) for _ in range(3)), way, team) for way in ways_for(case)]


def best_of(stack: ExitStack, peer: Peer, case: Case, tokens: int, pools: Pools) -> Contender:
    trials = []
    for settings in peer.settings:
        team = Team(peer.engine, settings, pools)
        stack.callback(team.close)
        try:
            trials += try_ways(team, case, tokens)
        except FAILURES as error:
            if not trials and settings is peer.settings[-1]:
                raise
            print(f"peers: {peer.name} fails with {settings}: {error!r}", file=sys.stderr)
    _, way, team = min(trials, key=lambda trial: trial[0])
    team.transfer(way)
    how = " ".join([f"{way};", *(f"{name}={value}" for name, value in team.settings.items())])
    return Contender(peer.name, peer.lanes, how, partial(team.transfer, way))


def time_raw_ucx(lane: str, pools: Pools) -> float:
    """kv-bench's baseline has contiguous bytes, and no pages to mind."""
    command = ["kv-bench", "transfer", "--case", RAW_UCX_CASES[lane], "--rounds", "1", "--tokens", "2048"]
    line = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(pools.bytes / 1e9 / (line["gb_per_s"] / line["ratio"]))


def enter(stack: ExitStack, case: Case, tokens: int, pools: Pools) -> list[Contender]:
    contenders = [
        Contender(OURS, ("host",), "shm", partial(pools.transfer, "shm")),
        Contender(OURS, ("tcp",), "tcp", partial(pools.transfer, "tcp")),
    ]
    for ours in contenders:
        ours.transfer()  # each contender has one turn to warm up
    for peer in PEERS:
        try:
            contenders.append(best_of(stack, peer, case, tokens, pools))
        except FAILURES as error:
            how = f"in place of {peer.name}, which will not run: {error!r}"
            print(f"peers: raw UCX is {how}", file=sys.stderr)
            contenders += [
                Contender("raw UCX", (lane,), how, partial(time_raw_ucx, lane, pools), moves_pages=False)
                for lane in peer.lanes
            ]
    return contenders


def take_turns(contenders: list[Contender], pools: Pools, rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            pools.spoil()
            seconds = contender.transfer()
            if contender.moves_pages and not pools.is_right():
                raise SystemExit(f"peers: {contender.name} ({contender.how}) has delivered wrong values")
            contender.seconds.append(seconds)


def judge(contenders: list[Contender], moved: int) -> dict[str, Any]:
    """The first contender is ours. Ratios are taken within each round, as the machine's speed may drift."""
    ours, *peers = contenders
    faster = min(peers, key=lambda peer: statistics.median(peer.seconds))
    ratios = [theirs / own for own, theirs in zip(ours.seconds, faster.seconds, strict=True)]
    return {
        "baseline": faster.name,
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
        "wrong": 0,
        "gb_per_s": {one.name: round(moved / 1e9 / statistics.median(one.seconds), 2) for one in contenders},
        "how": {one.name: one.how for one in contenders},
    }


def hold(case: Case, tokens: int, rounds: int) -> list[dict[str, Any]]:
    with ExitStack() as stack:
        pools = Pools(stack, case, tokens)
        contenders = enter(stack, case, tokens, pools)
        take_turns(contenders, pools, rounds)
    return [
        {"lane": lane, "model": case.model(tokens)[0], "tokens": tokens, "target": case.goal(lane, tokens)}
        | judge([one for one in contenders if lane in one.lanes], pools.bytes)
        for lane in LANES
    ]
