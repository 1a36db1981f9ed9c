"""Closing in any order, from any thread, after a fork and at exit. What could crash runs in a child."""

import copy
import gc
import itertools
import os
import random

import numpy as np
import pytest
from support import fill, run_script, small_layout, small_pool

import kvtools as kv

WAITS = """
    import logging, os, signal, threading, time
    logging.getLogger("kvtools").addHandler(logging.NullHandler())  # the send below is cut short
    pool = small_pool()
    server = kv.Server(pool, "p")
    fill(pool, "s", 4)
    unwritten = pool.create("unwritten", 4)
    transceiver = kv.Transceiver("p")
    transceiver.send("s")
    waits = [lambda: transceiver.wait(kv.EventKind.SENT), lambda: unwritten.wait_layer(0), server.wait]
"""


def count_pools():
    with open("/proc/self/maps") as maps:
        return sum("memfd:" in line for line in maps)


def make_family():
    pool = small_pool()
    model = kv.LoraModel(pool.layout, shapes=[kv.ModuleShape("attn_q", 8, 8)])
    cache = kv.LoraCache(pool, model, host={"bytes": 4096})
    return [
        pool,
        model,
        cache,
        kv.LoraBatch(cache),
        kv.Step(pool),
        kv.Rope(pool, 8),
        kv.Server(pool, "p", lora=cache),
    ]


@pytest.fixture
def pools_before():
    gc.collect()
    gc.freeze()  # or each collection would walk all of PyTorch, where that is loaded
    yield count_pools()
    gc.unfreeze()


def test_any_order_of_closing_and_collecting_frees_everything(seed, pools_before):
    chance = random.Random(seed)
    for _ in range(25):
        family = make_family()
        assert count_pools() > pools_before
        chance.shuffle(family)
        while family:
            handle = family.pop()
            handle.cycle = chance.choice([handle, None])
            if chance.random() < 0.4:
                handle.close()
        del handle
        gc.collect()
        assert (count_pools(), kv.list_pools()) == (pools_before, [])


def test_closing_a_pool_closes_what_depends_on_it(pools_before):
    pool, model, *dependants = make_family()
    sequence, step = pool.create("s"), dependants[2]
    step.begin(["s"], [1])
    pool.close()
    pool.close()
    assert all(handle.closed for handle in dependants) and not model.closed
    assert count_pools() == pools_before
    for call, message in ((sequence.info, "Pool"), (step.end, "Step"), (lambda: kv.Step(pool), "Pool")):
        with pytest.raises(kv.ClosedError, match=f"the {message} is closed"):
            call()


def test_a_tensor_keeps_the_memory_of_a_closed_pool(pools_before):
    with small_pool() as pool:
        sequence, contents = fill(pool, "s", 4)
        keys = np.from_dlpack(pool.plane(0))[sequence.pages(0).pages[0]]
        counts = np.from_dlpack(kv.Step(pool).buffer("counts"))
    np.testing.assert_array_equal(keys, contents[0, 0])
    del keys
    assert count_pools() > pools_before and not counts.any()
    del counts
    assert count_pools() == pools_before


def test_handles_are_not_copied():
    pool = kv.Pool(small_layout(), device="cpu")
    for original, duplicate in itertools.product((pool, pool.plane(0)), (copy.copy, copy.deepcopy)):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(original)


def test_servers_leave_no_descriptor_open():
    def serve():
        with small_pool() as pool, kv.Server(pool, "p"), pytest.raises(kv.InvalidError):
            kv.Server(small_pool(), "no/name")

    serve()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        serve()
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_closing_during_other_threads_calls():
    run_script("""
        import threading, time
        def work(call):
            try:
                while True:
                    call()
            except kv.ClosedError:
                pass
        for attempt in range(30):
            pool = small_pool(tokens=4096)
            sequence, rows = fill(pool, "s", 2000)
            step = kv.Step(pool, attention=True)
            step.begin([sequence.fork("t").id], [8])
            attend = lambda: kv.Attention(step, 0).past(noise(8, HEADS, DIM), noise(8, HEADS, DIM))
            calls = [attend, attend, lambda: contents_of(sequence), lambda: sequence.write(0, *rows[0])]
            calls.append(lambda: kv.Rope(pool, 8))
            threads = [threading.Thread(target=work, args=[call]) for call in calls]
            for thread in threads:
                thread.start()
            time.sleep(attempt / 3000)
            pool.close()
            for thread in threads:
                thread.join()
    """)


def test_closing_ends_other_threads_waits():
    printed = run_script(
        WAITS
        + """
    from concurrent.futures import ThreadPoolExecutor
    waiting = [ThreadPoolExecutor().submit(wait) for wait in waits]
    time.sleep(0.2)
    transceiver.close(), pool.close()
    print(*(type(future.exception(20)).__name__ for future in waiting), kv.list_pools())
    """
    )
    assert printed == "ClosedError ClosedError ClosedError []\n"


def test_waits_answer_ctrl_c():
    printed = run_script(
        WAITS
        + """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in waits:
        try:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait()
        except KeyboardInterrupt:
            print("interrupted")
    """
    )
    assert printed == "interrupted\n" * 3


def test_ctrl_c_while_a_server_starts_leaves_none_running():
    printed = run_script("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt_and_join():
            os.kill(os.getpid(), signal.SIGINT)
            try:
                with kv.Server(small_pool(tp=2, rank=1), "p") as server:
                    server.wait(20)
            except kv.PeerLostError:
                pass
        other = threading.Timer(0.5, interrupt_and_join)
        try:
            with small_pool(tp=2) as pool:
                other.start()
                kv.Server(pool, "p")
        except KeyboardInterrupt:
            print(kv.list_pools())
    """)
    assert printed == "[]\n"


def test_a_pass_whose_step_was_closed_does_not_seem_to_end():
    pool = small_pool()
    with pytest.raises(kv.ClosedError), kv.Step(pool).begin([pool.create("s").id], [1]) as step:
        step.close()


def test_a_forked_child_leaves_its_parents_handles_alone():
    printed = run_script(
        WAITS
        + """
    client = kv.Client("p")
    if os.fork() == 0:
        for call in (pool.info, client.describe, transceiver.pending):
            try:
                call()
            except kv.ClosedError as error:
                print("forked" in str(error))
        pool.close()
        print(fill(small_pool(), "own", 3)[0].tokens)
        sys.exit()
    print(os.wait()[1], client.describe("s")["seq"]["tokens"])
    """
    )
    assert printed.split() == ["True", "True", "True", "3", "0", "4"]


def test_exit_with_everything_open_and_busy(runtime_folder):
    run_script(
        WAITS
        + """
    keys = np.from_dlpack(pool.plane(0))
    step = kv.Step(pool)
    step.begin(["s"], [1])
    def linger(call):
        try:
            while True:
                call()
        except kv.Error:
            pass
    for call in waits + [pool.info, kv.Client("p").describe]:
        threading.Thread(target=linger, args=[call], daemon=True).start()
    time.sleep(0.1)
    """
    )
    assert not [name for name in os.listdir(runtime_folder) if name.endswith(".sock")]
