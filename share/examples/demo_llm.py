#!/usr/bin/env python3
"""A language model prefills a long prompt in one process, and continues it in another.

Each process holds and serves its own pool, in its own layout, and `kv-send | kv-recv` moves the cache.
"""

import argparse
import bisect
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import kvtools
from kvtools.transformers import ATTENTION, PoolCache, layout_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPE = "kv-send prefill prompt | kv-recv decode"
OPENING = "The log of the lighthouse at Skerry Point. Its keeper is Marta Olsen, and her cat is Pepper.\n"
WEATHER = (
    "calm and clear",
    "foggy until noon",
    "windy, with high waves",
    "cold, with rain",
    "warm and still",
)
SHIPS = (
    "a fishing boat",
    "the ferry",
    "two cargo ships",
    "a sailing yacht",
    "no ship",
    "a tanker",
    "the mail boat",
)
QUESTION = "\nWho keeps the lighthouse, and what is the name of the cat?"


class Continuation(NamedTuple):
    tokens: list[int]
    first_seconds: float


def load(name: str) -> Any:
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def continue_greedily(model: Any, ids: list[int], cache: transformers.Cache, count: int) -> Continuation:
    """`ids` are those that the cache lacks."""
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    tokens: list[int] = []
    began, first_seconds = time.perf_counter(), 0.0
    while len(tokens) < count and not (tokens and tokens[-1] in ends):
        logits = model(torch.tensor([tokens[-1:] or ids]), cache=cache, logits_to_keep=1).logits
        tokens.append(int(logits[0, -1].argmax()))
        first_seconds = first_seconds or time.perf_counter() - began
    return Continuation(tokens, first_seconds)


def prefill_engine(driver: Connection, name: str, prompt: list[int], _: int) -> None:
    model = load(name)
    layout = layout_of(model, model_id=Path(name).name, tokens_per_block=16, order="trtllm")
    with kvtools.Pool(layout, device="cpu", tokens=len(prompt)) as pool, kvtools.Server(pool, "prefill"):
        driver.send(layout)
        driver.recv()
        # The last token is left to the decoder, whose first logits then come from its own pass.
        seconds = continue_greedily(model, prompt[:-1], PoolCache(pool, model, "prompt"), 1).first_seconds
        pool["prompt"].publish()
        driver.send(seconds)
        driver.recv()


def choose_attention(model: Any, pool: kvtools.Pool, prompt: list[int]) -> str:
    """libkv's, if the model can use it. Trying also warms the process up."""
    own: str = model.config._attn_implementation
    continue_greedily(model, prompt[:16], transformers.DynamicCache(config=model.config), 2)
    try:
        model.set_attn_implementation(ATTENTION)
        continue_greedily(model, prompt[:16], PoolCache(pool, model), 2)
    except kvtools.UnsupportedError as error:
        print(f"The decoder keeps the model's own attention: {error}", file=sys.stderr)
        model.set_attn_implementation(own)
    pool.clear()
    return own


def decode_engine(driver: Connection, name: str, prompt: list[int], count: int) -> None:
    model = load(name)
    layout = layout_of(model, model_id=Path(name).name, tokens_per_block=64, order="vllm")
    with (
        kvtools.Pool(layout, device="cpu", tokens=len(prompt) + count + 64) as pool,
        kvtools.Server(pool, "decode"),
    ):
        own_attention = choose_attention(model, pool, prompt)
        driver.send(layout)
        driver.recv()
        began = time.perf_counter()
        cache = PoolCache(pool, model, "prompt")
        preparing = time.perf_counter() - began
        tokens, seconds = continue_greedily(model, prompt[-1:], cache, count)
        driver.send(Continuation(tokens, preparing + seconds))

        model.set_attn_implementation(own_attention)
        driver.send(continue_greedily(model, prompt, transformers.DynamicCache(config=model.config), count))
        driver.recv()


def run_engine(engine: Callable[..., None], driver: Connection, inherited: list[Connection]) -> None:
    for connection in inherited:
        connection.close()
    try:
        engine(driver, *driver.recv())
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # the driver has finished
    except (kvtools.Error, OSError, ValueError) as error:
        sys.exit(f"{engine.__name__}: {error}")


def start_engines(*engines: Callable[..., None]) -> list[Connection]:
    """They are forked before this process has a thread, and end when their connections close."""
    connections: list[Connection] = []
    for engine in engines:
        ours, theirs = multiprocessing.Pipe()
        connections.append(ours)
        multiprocessing.get_context("fork").Process(
            target=run_engine, args=(engine, theirs, connections)
        ).start()
        theirs.close()
    return connections


def write_prompt(tokenizer: Any, text: str | None, most_tokens: int) -> list[int]:
    """The text, or else as many days of a logbook as fit."""

    def encode(content: str) -> list[int]:
        if not tokenizer.chat_template:
            return list(tokenizer.encode(content))
        chat = [{"role": "user", "content": content}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def logbook(days: int) -> str:
        entries = (f"Day {day}: {WEATHER[day % 5]}; {SHIPS[day % 7]} passed.\n" for day in range(1, days + 1))
        return OPENING + "".join(entries) + QUESTION

    if text is not None:
        return encode(text)
    days = bisect.bisect(range(1, most_tokens // 4), most_tokens, key=lambda days: len(encode(logbook(days))))
    return encode(logbook(days))


def describe(layout: kvtools.Layout) -> str:
    return f"blocks of {layout.tokens_per_block} tokens, in the order {layout.describe()['cache']['order']}"


def drive(options: argparse.Namespace, prefill: Connection, decode: Connection) -> bool:
    """Whether the two ways give the same tokens."""
    config = transformers.AutoConfig.from_pretrained(options.model).get_text_config()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    room = (getattr(config, "max_position_embeddings", None) or sys.maxsize) - options.new_tokens
    text = options.prompt.read_text(encoding="utf-8-sig") if options.prompt else None
    prompt = write_prompt(tokenizer, text, min(options.tokens, room))
    if not 2 <= len(prompt) <= room:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and this model takes from 2 to {room}")
    print(f"{options.model}, in float32, with a prompt of {len(prompt):,} tokens that ends:")
    print(textwrap.indent(f"...{tokenizer.decode(prompt[-40:])}".rstrip(), "    "), end="\n\n")

    for engine in (prefill, decode):
        engine.send((options.model, prompt, options.new_tokens))
    print(f"The prefill pool has {describe(prefill.recv())}.\nThe decode pool has {describe(decode.recv())}.")
    prefill.send("go")
    print(f"The first process has prefilled in {prefill.recv():.2f} s.\n\n$ {PIPE}")

    began = time.perf_counter()
    transfer = json.loads(subprocess.check_output(PIPE, shell=True))["transfer"]
    moving = time.perf_counter() - began
    print(f"{transfer['bytes'] / 2**20:.1f} MiB by {transfer['transport']}, in {moving * 1000:.0f} ms")
    decode.send("go")
    continued = decode.recv()
    print("\nThe second process continues:")
    print(textwrap.indent(tokenizer.decode(continued.tokens, skip_special_tokens=True), "    "), end="\n\n")

    recomputed, with_transfer = decode.recv(), moving + continued.first_seconds
    print("Time to first token in the second process")
    print(f"    after the transfer, which counts  {with_transfer:8.3f} s")
    print(f"    by recomputing the prompt         {recomputed.first_seconds:8.3f} s", end="")
    print(f"  ({recomputed.first_seconds / with_transfer:.1f} times as long)")
    return bool(continued.tokens == recomputed.tokens)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a name or a folder (%(default)s)")
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt, at most (%(default)s)")
    parser.add_argument("--prompt", type=Path, metavar="FILE", help="a text in place of the logbook")
    parser.add_argument("--new-tokens", type=int, default=40, help="to generate, at most (%(default)s)")
    options = parser.parse_args()
    if min(options.tokens, options.new_tokens) < 1:
        parser.error("the numbers of tokens must be positive")
    return options


def main() -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="kv-") as os.environ["KV_RUNTIME_DIR"]:
        connections = start_engines(prefill_engine, decode_engine)
        try:
            is_same = drive(options, *connections)
        except (EOFError, ConnectionError):
            sys.exit("An engine has failed.")
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            sys.exit(f"Cannot run {options.model}: {error}")
        finally:
            for connection in connections:
                connection.close()
            for process in multiprocessing.active_children():
                process.join()
    if not is_same:
        sys.exit("Recomputing gives other tokens.")
    print("Both give the same tokens.")


if __name__ == "__main__":
    main()
