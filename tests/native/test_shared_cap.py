"""One cap for all of a container's threads and processes, however they begin and end."""

import contextlib
import os
import random
import signal
import sys
import threading
import time

import pytest

from tests.native.checks import CONTEXT, room_is
from tests.native.loads import MS
from tests.waiting import eventually
from vcuda.common.sizes import GIB, KIB, MIB
from vcuda.host.cuda import OUT_OF_MEMORY, CudaError
from vcuda.selftest import routes

SMALL_CONTEXT = 4 * MIB


def test_racing_threads_and_processes_fill_the_cap_exactly(node):
    def race(program, start):
        def fill():
            program.driver.call("cuCtxSetCurrent", program.context)
            time.sleep(max(start - time.monotonic(), 0))
            routes.fill(program.driver, routes.linear, 2 * MIB, 8 * GIB)

        threads = [threading.Thread(target=fill) for _ in range(4)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()

    guest = node.tenant(memory=8 * GIB)
    processes, start = [guest.open() for _ in range(4)], time.monotonic() + 0.1
    for process in [process.begin(race, start) for process in processes]:
        process.result()
    assert guest.books() == node.memory() == node.simulator.counts()[0].peak_memory == 8 * GIB


def churn(program):
    held, chance = [], random.Random()
    while True:
        with contextlib.suppress(CudaError):
            held.append(chance.choice([routes.linear, routes.virtual])(program.driver, 64 * MIB))
        if held and chance.random() < 0.4:
            held.pop()()


def in_child(work):
    """Forks. The child ends with the status that `work` returns."""
    if child := os.fork():
        return child
    try:
        os._exit(work() or 0)
    finally:
        os._exit(99)


def test_workers_killed_at_any_instruction_leave_the_ledger_right(make_node):
    def kill_workers(program):
        chance = random.Random(3)
        for _ in range(250):
            workers = [in_child(lambda: program.open() or churn(program)) for _ in range(4)]
            for worker in workers:
                time.sleep(chance.uniform(0, 0.002))
                os.kill(worker, signal.SIGKILL)
            for worker in workers:
                os.waitpid(worker, 0)

    node = make_node(survives_fork=True, context_bytes=SMALL_CONTEXT)
    guest = node.tenant()
    process = guest.open()
    process.run(kill_workers)
    assert GIB // 2 < node.simulator.counts()[0].peak_memory <= GIB
    assert room_is(process, GIB - SMALL_CONTEXT)


def test_forked_workers_share_the_cap_and_leave_the_parents_books_alone(make_node):
    def fork_workers(program):
        def take_and_stay():
            program.open()
            os.write(done, bytes([routes.fill(program.driver, routes.linear, 2 * MIB, GIB).error]))
            signal.pause()

        program.driver.get("cuMemAlloc_v2", 100 * MIB)
        results, done = os.pipe()
        return in_child(take_and_stay), os.read(results, 1)[0]

    node = make_node(survives_fork=True)
    guest = node.tenant()
    parent = guest.open()
    worker, error = parent.run(fork_workers)
    assert (error, guest.books(), node.memory()) == (OUT_OF_MEMORY, GIB, GIB)
    parent.run(lambda _: os.kill(worker, signal.SIGKILL) or os.waitpid(worker, 0))
    assert room_is(parent, GIB - CONTEXT - 100 * MIB)


def test_a_child_that_outlives_its_parent_does_not_keep_the_parents_charge(node):
    guest = node.tenant()
    parent = guest.open()
    child = parent.run(lambda _: in_child(lambda: os.setsid() or signal.pause()))
    assert eventually(lambda: os.getsid(child) == child)
    parent.kill()
    try:
        assert room_is(guest.open(), GIB - CONTEXT)
    finally:
        os.kill(child, signal.SIGKILL)


def test_exec_refunds_the_old_program_and_caps_the_new(node):
    guest = node.tenant()
    process = guest.open()
    process.get("cuMemAlloc_v2", 512 * MIB)
    process.begin(lambda _: os.execv(sys.executable, [sys.executable, "-m", "vcuda.workload"]))
    assert eventually(lambda: f'"free": {GIB - CONTEXT},' in process.log.read_text())


def test_two_hundred_processes_make_their_contexts_side_by_side(make_node):
    """Each waits inside the driver until all have come, so a queue would never end."""

    def start_crowd(program):
        for _ in range(200):
            in_child(lambda: program.open() or signal.pause())

    node = make_node("1x200GiB", context_ns=600_000 * MS)
    guest = node.tenant(memory=100 * GIB)
    guest.start().run(start_crowd)
    assert eventually(lambda: guest.books() == 200 * 352 * MIB, 60)


def test_a_crowd_that_died_is_refunded_at_once_for_an_allocation_and_soon_in_the_figures(make_node):
    def outlive_a_crowd(program):
        def take_and_stay():
            program.open()
            program.driver.get("cuMemAlloc_v2", 16 * MIB)
            os.write(done, b".")
            signal.pause()

        results, done = os.pipe()
        crowd = [in_child(take_and_stay) for _ in range(40)]
        assert [os.read(results, 1) for _ in crowd] == [b"."] * 40
        for worker in crowd:
            os.kill(worker, signal.SIGKILL)
            program.driver.free_and_total()  # polling puts the next look off
            os.waitpid(worker, 0)

    def take_all(program):
        program.driver.call("cuMemFree_v2", program.driver.get("cuMemAlloc_v2", room))

    node, room = make_node(survives_fork=True, context_bytes=SMALL_CONTEXT), GIB - SMALL_CONTEXT
    process = node.tenant().open()
    process.run(lambda program: outlive_a_crowd(program) or take_all(program))
    process.run(outlive_a_crowd)
    assert eventually(lambda: process.free_and_total() == (room, GIB))


def test_books_go_by_uuid_whatever_cuda_visible_devices_says(make_node):
    node = make_node("3x16GiB")
    guest = node.tenant(memory=[GIB, 2 * GIB], cards=(1, 2))
    for wish, card, cap in [("0", 1, GIB), ("1,0", 2, 2 * GIB), (node.uuids[2][:12], 2, 2 * GIB)]:
        process = guest.start(CUDA_VISIBLE_DEVICES=wish).open()
        assert process.free_and_total() == (cap - CONTEXT, cap)
        assert guest.books(card - 1) == node.memory(card) == CONTEXT
        process.kill()
    assert guest.open().get("cuDeviceGetCount") == 2
    for wish in (node.uuids[0], "2", ""):
        with pytest.raises(CudaError, match="error 100"):
            guest.start(CUDA_VISIBLE_DEVICES=wish).open()


def test_usage_does_not_drift_over_100000_mixed_calls_on_two_cards(make_node):
    def mix(program, calls):
        driver, chance = program.driver, random.Random(len(program.held))
        for _ in range(calls):
            driver.call("cuCtxSetCurrent", chance.choice(program.contexts))
            if len(program.held) > chance.randrange(60):
                driver.call("cuMemFree_v2", program.held.pop(chance.randrange(len(program.held))))
            else:
                call = chance.choice([("cuMemAlloc_v2",), ("cuMemAllocAsync", 0)])
                program.held.append(driver.get(call[0], chance.randrange(1, 5000) * KIB, *call[1:]))
        driver.call("cuCtxSynchronize")

    def begin(program):
        program.held, program.contexts = [], [program.context, program.driver.open_card(1)]

    node = make_node("2x16GiB")
    guest = node.tenant(memory=2 * GIB, cards=(0, 1))
    process = guest.open()
    process.run(begin)
    for _ in range(20):
        process.run(mix, 5000)
        assert [guest.books(0), guest.books(1)] == [node.memory(0), node.memory(1)]
    process.run(lambda program: [program.driver.call("cuMemFree_v2", a) for a in program.held])
    process.call("cuCtxSynchronize")
    assert [guest.books(0), guest.books(1)] == [CONTEXT, CONTEXT]


def random_calls(program, seed, count):
    chance, held = random.Random(seed), program.__dict__.setdefault("held", [])
    for _ in range(count):
        try:
            if held and chance.random() < 0.4:
                held.pop(chance.randrange(len(held)))()
            elif chance.random() < 0.1:
                program.driver.call(
                    *chance.choice([("cuCtxSynchronize",), ("cuDeviceGraphMemTrim", 0)])
                )
            elif chance.random() < 0.2:
                held.append(routes.linear(program.driver, chance.randrange(1, 3 * MIB)))
            else:
                route = chance.choice(list(routes.ROUTES.values()))
                held.append(route(program.driver, chance.randrange(1, 60) * 2 * MIB))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise


def opens(process):
    with contextlib.suppress(CudaError):
        return process.open()


def make_room(program):
    if program.held:
        program.held.pop()()
    program.driver.call("cuCtxSynchronize")
    with contextlib.suppress(CudaError):
        program.driver.get("cuMemAlloc_v2", GIB)  # refused, once pools and graphs are trimmed


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_and_kills_never_pass_the_cap_and_end_with_true_books(make_node, seed):
    node, chance = make_node(context_bytes=SMALL_CONTEXT), random.Random(seed)
    guest = node.tenant(core=50)
    processes = [guest.open() for _ in range(3)]
    for _ in range(6):
        victim = processes.pop(chance.randrange(3)).begin(random_calls, chance.random(), 10**9)
        for process in processes:
            process.begin(random_calls, chance.random(), 400)
        time.sleep(chance.uniform(0, 0.02))
        victim.kill()
        for process in processes:
            process.result()
        processes.append(guest.start())
        while not opens(processes[-1]):
            for process in processes[:-1]:
                process.run(make_room)
    assert 0.9 * GIB < node.simulator.counts()[0].peak_memory <= GIB
    assert eventually(lambda: guest.books() == node.memory())
