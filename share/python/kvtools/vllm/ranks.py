"""An instance's workers in libkv's order: stage by stage, and by TP within each."""

from typing import Any, TypeVar

import torch.distributed
from vllm.distributed import get_pp_group, get_tp_group

T = TypeVar("T")


def own() -> int:
    return int(get_pp_group().rank_in_group * get_tp_group().world_size + get_tp_group().rank_in_group)


def _gather_within(group: Any, mine: T) -> list[T]:
    everyones = [mine] * int(group.world_size)
    if group.world_size > 1:
        torch.distributed.all_gather_object(everyones, mine, group=group.cpu_group)
    return everyones


def gather_stages(mine: T) -> list[T]:
    return _gather_within(get_pp_group(), mine)


def gather_bytes(mine: bytes) -> bytes:
    return b"".join(gather_stages(b"".join(_gather_within(get_tp_group(), mine))))
