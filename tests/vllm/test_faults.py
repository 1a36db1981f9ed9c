"""Aborts, preemption, lost peers and refusals. Each ends with every block free on both sides."""

import signal
import subprocess
import time

import pytest
from instance import eventually, prompt_of
from known_values import continuation
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

PROMPT = prompt_of(100)
SPLIT = dict(tensor_parallel_size=2, pipeline_parallel_size=2)


def test_an_offer_shows_in_kv_inspect_until_its_lease_ends(start):
    prefill = start("prefill", "kv_producer", settings={"lease": 3}, tensor_parallel_size=2)
    prefill.prefill("req-7", PROMPT)
    pool = prefill.pool()
    (offer,) = pool["transfers"]
    assert (offer["seq"], offer["phase"], pool["pages_used"], prefill.blocks_used()) == (
        "req-7#1",
        "offered",
        14,
        7,
    )
    assert "req-7#1" in subprocess.check_output(["kv-inspect", "prefill", "--table"], text=True)
    prefill.await_empty()
    assert prefill.pool()["counters"]["expired"] == 1


def test_a_request_that_waits_its_turn_keeps_its_lease(start):
    prefill, decode = start("prefill", "kv_producer", settings={"lease": 1.5}), start("decode", "kv_consumer")
    decode.hold(True)
    decode.add("r", PROMPT, 2, prefill.prefill("r", PROMPT))
    time.sleep(4)
    decode.hold(False)
    assert decode.answer("r").tokens == continuation(PROMPT, 2)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["one rank", "four ranks"])
def test_an_abort_after_any_step_frees_both_sides(options, start):
    prefill = start("prefill", "kv_producer", settings={"lease": 600})
    decode = start("decode", "kv_consumer", **options)
    for steps in range(8):
        id, prompt = f"r{steps}", prompt_of(300, steps)
        decode.hold(True)
        decode.add(id, prompt, 50, prefill.prefill(id, prompt))
        decode.step(steps)
        decode.abort(id)
        decode.hold(False)
        decode.await_empty()
        prefill.await_empty()

    prefill.hold(True)
    prefill.add("cut", prompt_of(300, 99), 1, {"do_remote_decode": True})
    prefill.step(1)
    prefill.abort("cut")
    prefill.hold(False)
    prefill.await_empty()


def test_decode_goes_on_while_a_stalled_prefill_holds_up_one_request(start):
    prefill = start("prefill", "kv_producer", settings={"lease": 600})
    decode = start("decode", "kv_consumer", **SPLIT)
    waiting, dropped = (prefill.prefill(id, prompt_of(100, i)) for i, id in enumerate(("waits", "dropped")))
    prefill.signal(signal.SIGSTOP)
    decode.add("waits", prompt_of(100, 0), 2, waiting)
    decode.add("dropped", prompt_of(100, 1), 2, dropped)
    decode.add("local", prompt_of(40, 2), 5)
    assert decode.answer("local").tokens == continuation(prompt_of(40, 2), 5)
    assert decode.status("waits") == "WAITING_FOR_REMOTE_KVS"
    decode.abort("dropped")
    eventually(lambda: decode.status("dropped") is None)

    prefill.signal(signal.SIGCONT)
    assert decode.answer("waits").tokens == continuation(prompt_of(100, 0), 2)
    decode.await_empty()
    prefill.await_empty()


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_lost_prefill_fails_the_load(fate, policy, start):
    prefill = start("prefill", "kv_producer", model="windows")
    decode = start("decode", "kv_consumer", model="windows", policy=policy, settings={"timeout": 2}, **SPLIT)
    parameters = prefill.prefill("r", PROMPT)
    prefill.signal(fate)
    decode.add("r", PROMPT, 2, parameters)
    answer = decode.answer("r")
    if policy == "fail":
        assert (answer.reason, answer.tokens) == ("error", [])
    else:
        assert answer.tokens == continuation(PROMPT, 2) and decode.computed("r") == len(PROMPT) + 1
    decode.await_empty()


def test_a_lost_decode_holds_its_prefill_no_longer_than_the_lease(start):
    prefill, decode = start("prefill", "kv_producer", settings={"lease": 2}), start("decode", "kv_consumer")
    decode.hold(True)
    decode.add("r", PROMPT, 2, prefill.prefill("r", PROMPT))
    decode.stop()
    prefill.await_empty()


def test_preempted_requests_come_out_right(start):
    small = dict(num_gpu_blocks_override=24, max_model_len=320, enable_prefix_caching=False)
    prefill, decode = start("prefill", "kv_producer"), start("decode", "kv_consumer", **small)
    prompts = {f"r{i}": prompt_of(90, i) for i in range(5)}
    decode.hold(True)
    for id, prompt in prompts.items():
        decode.add(id, prompt, 120, prefill.prefill(id, prompt))
    decode.hold(False)
    for id, prompt in prompts.items():
        assert decode.answer(id).tokens == continuation(prompt, 120)
    assert min(map(decode.computed, prompts)) == 120 < max(map(decode.computed, prompts)), (
        "some were preempted"
    )
    decode.await_empty()
    prefill.await_empty()


def spoil(parameters, *path, value):
    for key in path[:-1]:
        parameters = parameters[key]
    parameters[path[-1]] = value


def test_bad_parameters_fail_their_request_alone(start):
    prefill, decode = start("prefill", "kv_producer", settings={"lease": 2}), start("decode", "kv_consumer")
    damages = [
        (("kvtools",), None),
        (("kvtools", "tokens"), 98),
        (("kvtools", "tokens"), 2**63),
        (("kvtools", "prompt"), "another"),
        (("kvtools", "ticket"), []),
        (("kvtools", "ticket", "comm"), 7),
        (("kvtools", "ticket", "ticket", "id"), "0" * 32),
        (("kvtools", "ticket", "ticket", "instance"), "\ud800"),
        (("kvtools", "ticket", "ticket", "lease_seconds"), float("nan")),
    ]
    for number, (path, value) in enumerate(damages):
        id, prompt = f"r{number}", prompt_of(100, number)
        parameters = prefill.prefill(id, prompt)
        spoil(parameters, *path, value=value)
        decode.add(id, prompt, 2, parameters)
        assert decode.answer(id).reason == "error", path

    decode.add("other", prompt_of(100, 50), 2, prefill.prefill("other", prompt_of(100, 51)))
    assert decode.answer("other").reason == "error"
    decode.await_empty()
    prefill.await_empty()


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(attention_backend="CPU_ATTN", block_size=64),
        dict(attention_backend="CPU_ATTN", block_size=32, tensor_parallel_size=2),
    ],
    ids=["a plain back end", "another block size", "another TP"],
)
def test_packed_blocks_are_refused_by_name_unless_both_sides_are_alike(options, start, capfd):
    prefill = start(
        "prefill", "kv_producer", attention_backend="CPU_ATTN", block_size=32, settings={"lease": 600}
    )
    decode = start("decode", "kv_consumer", **options)
    decode.add("r", PROMPT, 2, prefill.prefill("r", PROMPT))
    assert decode.answer("r").reason == "error"
    decode.await_empty()
    prefill.await_empty()
    assert "packed by CPU_ATTN" in "".join(capfd.readouterr())


def test_waking_an_instance_that_is_awake_spares_its_loads(start):
    prefill, decode = start("prefill", "kv_producer"), start("decode", "kv_consumer")
    parameters = prefill.prefill("r", PROMPT)
    prefill.signal(signal.SIGSTOP)
    decode.add("r", PROMPT, 2, parameters)
    eventually(lambda: decode.status("r") == "WAITING_FOR_REMOTE_KVS")
    decode.wake_up()
    prefill.signal(signal.SIGCONT)
    assert decode.answer("r").tokens == continuation(PROMPT, 2)


def test_a_request_that_the_front_end_rejects_frees_its_prefill_quietly(start, capfd):
    prefill, decode = start("prefill", "kv_producer", settings={"lease": 600}), start("decode", "kv_consumer")
    decode.add("r", [0], 1, prefill.prefill("r", PROMPT), {"abort_immediately": True})
    prefill.await_empty()
    decode.await_empty()
    assert "cannot use its prefill" not in "".join(capfd.readouterr())


def image_at(offset):
    place = PlaceholderRange(offset=offset, length=10)
    return {
        "mm_features": [MultiModalFeatureSpec(data=None, modality="image", identifier="i", mm_position=place)]
    }


def test_prefill_cuts_short_neither_an_image_nor_a_stream_of_prompts(start):
    prefill = start("prefill", "kv_producer", "windows")
    prefill.hold(True)
    for id, options, length in (
        ("before", image_at(89), 99),
        ("last", image_at(90), 100),
        ("stream", {"resumable": True}, 100),
    ):
        prefill.add(id, PROMPT, 1, {"do_remote_decode": True}, options)
        assert prefill.prompt_length(id) == length, id


def test_vllms_checksums_are_refused_at_the_start(start, capfd):
    with pytest.raises(RuntimeError):
        start("decode", "kv_consumer", checksums=True)
    assert "kv-tools does not take enable_kv_checksum" in "".join(capfd.readouterr())
