"""Servers, clients, transceivers and groups."""

import logging
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from support import DIM, HEADS, LAYERS, contents_of, fill, noise, small_pool, tool

import kvtools as kv
from kvtools import EventKind


@pytest.fixture
def pools():
    with (
        small_pool() as a,
        small_pool(tokens_per_block=7, order="vllm") as b,
        kv.Server(a, "a"),
        kv.Server(b, "b"),
    ):
        yield a, b


def take(transceiver, kind):
    transceiver.wait(kind)
    return transceiver.next(kind)


def test_the_tools_see_a_pool_of_python(pools):
    _, contents = fill(pools[0], "s", 30)
    tool("kv-recv", "b", "--from", "a", "s", "--verify")
    np.testing.assert_array_equal(contents_of(pools[1]["s"]), contents)
    assert kv.Client("a").describe("s")["seq"]["digest"] == tool("kv-inspect", "b", "s")["seq"]["digest"]
    assert sorted(kv.list_pools()) == ["a", "b"]


def test_a_ticket_is_a_dict_that_is_good_once(pools):
    _, contents = fill(pools[0], "s", 30)
    sender, receiver = kv.Client("a"), kv.Client(kv.Client("b").describe())
    ticket = sender.offer("s", lease=30)
    sender.renew(ticket, 60)
    assert receiver.receive(ticket, as_id="t", verify=True)["transfer"]["transport"] == "shm"
    np.testing.assert_array_equal(contents_of(pools[1]["t"]), contents)
    withdrawn = sender.offer("s")
    sender.withdraw(withdrawn)
    for spent in (ticket, withdrawn):
        with pytest.raises(kv.ExpiredError):
            receiver.receive(spent)


@pytest.mark.parametrize("name", ["s.safetensors", "s.tar.zst"])
def test_files_carry_a_sequence(pools, tmp_path, name):
    _, contents = fill(pools[0], "s", 30)
    kv.Client("a").export_file("s", tmp_path / name, move=True)
    assert "s" not in pools[0] and kv.describe_file(tmp_path / name)["seq"]["tokens"] == 30
    kv.Client("b").import_file(tmp_path / name, as_id="t")
    np.testing.assert_array_equal(contents_of(pools[1]["t"]), contents)
    assert kv.diff_sequences(("b", "t"), tmp_path / name)["diff"]["equal"]


def test_a_client_manages_sequences(pools, tmp_path):
    client = kv.Client("a")
    client.fill("s", 20, seed=3, salt="mine")
    client.fork("s", "t", 16)
    client.pop("t", 2)
    assert client.set_window("s", 8)["seq"]["evicted_tokens"] == 12
    client.save(tmp_path / "pool.tar")
    client.remove("s", "t")
    assert pools[0].info().is_empty
    client.import_file(tmp_path / "pool.tar")
    assert (pools[0]["t"].tokens, client.describe("t")["seq"]["salt"]) == (14, "mine")
    with pytest.raises(kv.DisabledError):
        client.pause("t")


def test_a_transceiver_reports_both_ends(pools):
    _, contents = fill(pools[0], "s", 30)
    sender, receiver = kv.Transceiver("a"), kv.Transceiver("b")
    assert sender.next() is None
    sent = sender.send("s")
    assert select.select([sender], [], [], 30)[0]
    received = receiver.receive(sender.next().descriptor, as_id="t")
    event = take(receiver, EventKind.RECEIVED)
    assert (event.transfer, event.id, event.error, receiver.pending()) == (received, "t", None, 0)
    sender.wait()
    assert [(event.transfer, event.kind, event.error) for event in sender.events()] == [
        (sent, EventKind.SENT, None)
    ]
    np.testing.assert_array_equal(contents_of(pools[1]["t"]), contents)


def test_a_failed_transfer_is_an_event_with_an_exception(pools):
    fill(pools[0], "s", 4)
    sender = kv.Transceiver("a")
    sender.send("absent")
    assert isinstance(take(sender, EventKind.SENT).error, kv.NotFoundError)
    transfer = sender.send("s")
    with pytest.raises(kv.TimedOutError):
        sender.wait(EventKind.SENT, timeout=0.12)
    sender.cancel(transfer)
    assert isinstance(take(sender, EventKind.SENT).error, kv.CancelledError)


def test_layers_arrive_while_another_thread_waits_for_them(pools):
    source, target = (pool.create("s", 9) for pool in pools)
    contents, receiver = noise(LAYERS, 2, 9, HEADS, DIM), kv.Transceiver("b")
    receiver.receive(kv.Client("a").offer("s", streaming=True), into=True)
    with ThreadPoolExecutor() as threads:
        for layer in range(LAYERS):
            waiting = threads.submit(target.wait_layer, layer)
            time.sleep(0.1)
            assert not waiting.done()
            source.append(layer, *contents[layer])
            waiting.result()
    source.publish()
    assert take(receiver, EventKind.RECEIVED).error is None
    np.testing.assert_array_equal(contents_of(target), contents)


def test_a_server_logs_and_stops_when_asked(caplog):
    with caplog.at_level(logging.DEBUG, "kvtools.server"), ThreadPoolExecutor() as threads:
        server = kv.Server(small_pool(), "logged")
        assert server.describe()["pool"]["name"] == "logged" and not server.wait(0.01)
        stopping = threads.submit(kv.Client("logged").stop)
        assert server.wait(30)
        server.stop()
        stopping.result()
    assert any(record.message.startswith("logged: ") for record in caplog.records)
    assert kv.list_pools() == []


def test_the_ranks_of_a_group_serve_one_pool(pools):
    posted, barrier = {}, threading.Barrier(2, timeout=30)

    def start(rank):
        def allgather(mine):
            posted[rank] = mine
            barrier.wait()
            everyone = posted[0] + posted[1]
            barrier.wait()
            return everyone

        group = kv.Group(rank, 2, allgather=allgather)
        assert (group.rank, group.size, group.allgather(b"x" * rank)) == (rank, 2, [b"", b"x"])
        pool = stack.enter_context(small_pool(tp=2, rank=rank))
        return pool, kv.Server(pool, "split", group=group)

    _, contents = fill(pools[0], "s", 5)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        ranks = list(threads.map(start, range(2)))
        kv.Transceiver("split").receive_sync(kv.Client("a").offer("s"))
        rows = np.empty((2, 5, 1, DIM), np.float32)
        ranks[1][0]["s"].read(1, *rows)
        np.testing.assert_array_equal(rows, contents[1, :, :, 1:])
        assert ranks[1][0].plane(0).first_head == 1


def test_a_group_splits():
    group = kv.Group(0, 1, allgather=lambda mine: mine)
    assert group.split(-1) is None
    part = group.split(3)
    group.close()
    assert part.allgather(b"alone") == [b"alone"]
