#!/usr/bin/env python3
"""What kvtools adds to each call of a decode pass, beside the same calls of libkv with ready-made structs.

The pool is tiny, so that the calls do almost no work. It needs kvtools and PyTorch.
"""

import json
import timeit
from collections.abc import Callable

import torch

import kvtools
from kvtools import _c, tensors
from kvtools._c import NULL, ffi, lib

CALLS, ROUNDS = 2000, 9


def compare(case: str, wrapped: Callable[[], object], bare: Callable[[], int]) -> None:
    _c.check(bare())
    rounds = [[timeit.timeit(call, number=CALLS) for call in (wrapped, bare)] for _ in range(ROUNDS)]
    with_package, without = (min(seconds) / CALLS * 1e6 for seconds in zip(*rounds, strict=True))
    figures = {"kvtools_us": with_package, "libkv_us": without, "added_us": with_package - without}
    print(json.dumps({"case": case} | {name: round(value, 1) for name, value in figures.items()}))


def main() -> None:
    pool = kvtools.Pool(kvtools.Layout(layers=1, kv_heads=2, head_dim=64), device="cpu", threads=1)
    step = kvtools.Step(pool, attention=True)
    with step._use as raw_step:
        ids = [pool.create(f"request-{number}").id for number in range(8)]
        lengths, names = [1] * len(ids), _c.texts("ids", ids)
        arrays = {"ids": ffi.new("char *[]", names), "lengths": ffi.new("uint32_t[]", lengths)}
        plan = _c.Struct("kv_step_plan", entries=len(ids), **arrays)
        compare(
            "begin-and-abort",
            lambda: (step.begin(ids, lengths), step.abort()),  # type: ignore[func-returns-value]
            lambda: lib.kv_step_begin(raw_step, plan.pointer, NULL) or lib.kv_step_abort(raw_step, NULL),
        )

        step.begin(ids, lengths)
        given = {name: torch.randn(8, 2, 64).bfloat16() for name in ("queries", "keys", "values", "output")}
        rows = pool._shape_of(0).borrow(given["keys"], given["values"], {}, None)
        compare(
            "append",
            lambda: step.append(0, given["keys"], given["values"]),
            lambda: lib.kv_step_append(raw_step, 0, rows.pointer, NULL),
        )

        attention = kvtools.Attention(step, 0)
        call = _c.Struct(
            "kv_attention", **{n: tensors.operand(tensors.borrow(n, t)) for n, t in given.items()}
        )
        compare(
            "attend-fused",
            lambda: attention.fused(**given),
            lambda: lib.kv_attend_fused(raw_step, 0, call.pointer, NULL),
        )


if __name__ == "__main__":
    main()
