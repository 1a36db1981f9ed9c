"""Transfers beside vLLM's prefix cache."""

import torch
from instance import prompt_of
from known_values import continuation, extend_history, values_at

import kvtools as kv

TOKEN_BYTES = 4 * 2 * 2 * 32 * 2  # layers, keys and values, heads, dim, bf16


def decodes_right(prefill, decode, id, prompt):
    decode.add(id, prompt, 2, prefill.prefill(id, prompt))
    return decode.answer(id).tokens == continuation(prompt, 2)


def test_only_the_blocks_that_decode_lacks_are_pulled(start):
    prefill, decode = start("prefill", "kv_producer", settings={"lease": 600}), start("decode", "kv_consumer")
    pulled = 0
    for id, length, missing in (("first", 100, 99), ("longer", 150, 149 - 96), ("cached", 65, 0)):
        assert decodes_right(prefill, decode, id, prompt_of(length))
        prefill.await_empty()
        decode.await_empty()
        pulled += missing * TOKEN_BYTES
        assert decode.pool()["counters"]["received_bytes"] == pulled
    assert prefill.pool()["counters"]["failed"] == 0


def test_the_block_in_which_a_received_window_begins_serves_no_later_prompt(start):
    options = dict(model="windows", prefix_cache_retention_interval=None)
    prefill, decode = start("prefill", "kv_producer", **options), start("decode", "kv_consumer", **options)
    # The window of 100 tokens begins at 61, and that of the first 96 at 57: both in the fourth block.
    assert decodes_right(prefill, decode, "first", prompt_of(101))
    branch = [*prompt_of(96), 1, 2, 3]
    decode.add("branch", branch, 2)
    assert decode.answer("branch").tokens == continuation(branch, 2)


def test_several_samples_of_one_prompt_share_its_ticket(start):
    prefill, decode = start("prefill", "kv_producer"), start("decode", "kv_consumer")
    prompt = prompt_of(70)
    parameters = prefill.prefill("r", prompt)
    decode.hold(True)
    for id in ("0_r", "1_r"):
        decode.add(id, prompt, 2, parameters)
    decode.hold(False)
    assert decode.answer("0_r").tokens == decode.answer("1_r").tokens == continuation(prompt, 2)
    assert decode.computed("0_r") == 2
    decode.await_empty()


def test_an_instance_may_play_both_parts_and_sleep_between_them(start):
    a, b = start("a", "kv_both"), start("b", "kv_both", tensor_parallel_size=2)
    assert decodes_right(a, b, "there", prompt_of(50))
    b.await_empty()
    b.sleep_and_wake()
    assert decodes_right(b, a, "back\n\u00e9" * 100, prompt_of(60, 1))
    assert decodes_right(a, b, "again", prompt_of(70, 2)) and b.computed("again") == 2
    assert a.prefill("too short", [5]) is None
    a.await_empty()


def test_any_pool_can_take_a_prefills_ticket(start):
    ticket = start("prefill", "kv_producer").prefill("r", prompt_of(70))["kvtools"]["ticket"]
    layout = kv.Layout(layers=4, kv_heads=2, head_dim=32, dtype="f32")
    with kv.Pool(layout, device="cpu") as pool, kv.Server(pool, "plain"), kv.Client("plain") as client:
        assert client.receive(ticket, as_id="r")["seq"]["tokens"] == 69
        found = torch.empty(69, 2, 64)
        pool["r"].read(0, found[..., :32], found[..., 32:])
    history = []
    extend_history(history, prompt_of(69))
    places = torch.arange(2).view(-1, 1) * 1024 + torch.arange(64)
    assert torch.equal(found, values_at(torch.tensor(history).view(-1, 1, 1), places))
