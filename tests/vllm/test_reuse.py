"""Transfers beside vLLM's prefix cache."""

import torch
from instance import eventually, prompt_of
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


def test_a_request_that_comes_after_its_ticket_was_used_computes_its_prompt(start):
    """vLLM gives all prompts of a batch the same parameters, and may send samples to different engines."""
    prefill, decode, other = (
        start("prefill", "kv_producer"),
        start("decode", "kv_consumer"),
        start("other", "kv_consumer"),
    )
    parameters = prefill.prefill("r", prompt_of(70))
    for engine, id, prompt in (
        (decode, "0_r", prompt_of(70)),
        (decode, "next", prompt_of(50, 1)),
        (other, "1_r", prompt_of(70)),
    ):
        engine.add(id, prompt, 2, parameters)
        assert engine.answer(id).tokens == continuation(prompt, 2)
        engine.await_empty()
    assert decode.computed("0_r") == 2


def test_a_state_arrives_beyond_a_cached_prefix(start):
    prefill, decode = (
        start("prefill", "kv_producer", "recurrent"),
        start("decode", "kv_consumer", "recurrent"),
    )
    (block,) = decode.block_sizes()
    pulled = []
    for id, length in (("first", 2 * block + 1), ("longer", 3 * block + 7)):
        assert decodes_right(prefill, decode, id, prompt_of(length)) and decode.computed(id) == 2
        decode.await_empty()
        pulled.append(decode.pool()["counters"]["received_bytes"] - sum(pulled))
    assert pulled[1] < pulled[0]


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


def test_it_works_within_a_multi_connector(start):
    def start_within(name, role):
        ours = dict(kv_connector="KvToolsConnector", kv_connector_module_path="kvtools.vllm", kv_role=role)
        children = {"connectors": [ours | dict(kv_connector_extra_config={"name": name, "lease": 600})]}
        transfer = dict(kv_connector="MultiConnector", kv_role=role, kv_connector_extra_config=children)
        return start(name, role, "windows", kv_transfer_config=transfer)

    prefill, decode = start_within("prefill", "kv_producer"), start_within("decode", "kv_consumer")
    assert decodes_right(prefill, decode, "r", prompt_of(100)) and decode.computed("r") == 2
    eventually(lambda: prefill.blocks_used() == decode.blocks_used() == 0)
