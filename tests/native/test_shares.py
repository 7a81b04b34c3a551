"""Ways of using CUDA that only a real process has, in real time. A stalled host can lower any
share here, so these check the ceiling. tests/slicing has the floors, and the exact figures."""

import os
import random
import signal
import time

import pytest

from tests.native import loads
from tests.native.loads import MS, US
from tests.waiting import eventually
from vcuda.common.sizes import GIB

SECONDS = 1.0
# Points that a window of that length can hold beyond the share: a turn, and credit saved up
# during a stall just before it.
MARGIN = 6


def is_held(node, guests, core, card=0):
    """Each guest must be at work, and stay under its share."""
    eventually(lambda: all(node.shares(guests, 0.1, card)))
    shares = node.shares(guests, SECONDS, card)
    assert all(core / 3 < share < core + MARGIN for share in shares), shares


@pytest.mark.parametrize("per_thread", [False, True], ids=["legacy stream", "per-thread stream"])
def test_every_way_to_put_work_on_the_card_is_charged(make_node, per_thread):
    node = make_node(f"{len(loads.WAYS)}x16GiB")
    guests = {way: node.tenant(30, cards=(card,)) for card, way in enumerate(loads.WAYS)}
    processes = [guest.open(kernels=True, per_thread=per_thread) for guest in guests.values()]
    before = node.simulator.counts()
    for way, process in zip(guests, processes, strict=True):
        process.begin(loads.flood, MS, way)
    time.sleep(1.5)
    got = {way: node.shares_since(before, [guests[way]], c)[0] for c, way in enumerate(guests)}
    assert got == pytest.approx(dict.fromkeys(guests, 30), abs=MARGIN)


def test_a_tenant_that_polls_for_each_kernel_is_held(node):
    guest = node.tenant(30)
    guest.open(kernels=True).begin(loads.launch_and_wait, 10 * MS, polling=True)
    is_held(node, [guest], 30)


def test_a_per_thread_stream_is_charged_for_kernels_longer_than_predicted(node):
    guest = node.tenant(20)
    guest.open(kernels=True, per_thread=True).begin(loads.with_pauses, (20 * US, 8 * MS), MS)
    is_held(node, [guest], 20)


@pytest.mark.parametrize(
    "name", ["cuDeviceGetUuid", "cuEventElapsedTime", "cuStreamGetCtx", "cuStreamWaitValue32_v2"]
)
def test_a_share_holds_on_a_driver_that_lacks_a_call(node, name):
    for library in node.directory.glob("simulator/*/libcuda.so.1"):
        library.write_bytes(
            library.read_bytes().replace(f"{name}\0".encode(), f"x{name[1:]}\0".encode())
        )
    guest = node.tenant(30)
    guest.open(kernels=True).begin(loads.flood, 200 * US, streams=1)
    is_held(node, [guest], 30)


def test_a_green_contexts_stream_is_limited_though_cuda_12_names_no_context_for_it(make_node):
    def flood_green(program):
        stream = loads.green_stream(program)[1]
        program.driver.get("cuMemAllocAsync", 4096, stream)
        launch = loads.kernel(program, MS, stream)
        while True:
            launch()

    node = make_node(driver_major=570)
    guest = node.tenant(30)
    guest.open(kernels=True).begin(flood_green)
    is_held(node, [guest], 30)


def test_forked_workers_are_limited_too(make_node):
    def fork_workers(program):
        loads.flood(program, MS, seconds=0.05)
        workers = []
        for _ in range(4):
            if not (worker := os.fork()):
                program.open(kernels=True)
                loads.flood(program, MS)
            workers.append(worker)
        os.kill(workers.pop(), signal.SIGKILL)
        return workers

    node = make_node(survives_fork=True)
    guest = node.tenant(30, 4 * GIB)
    guest.pids += guest.open(kernels=True).run(fork_workers)
    is_held(node, [guest], 30)


def test_a_scribbled_or_truncated_turn_page_costs_fairness_at_most(node):
    guests, chance = [node.tenant(30), node.tenant(30)], random.Random(4)
    processes = [guest.open(kernels=True) for guest in guests]
    before = node.simulator.counts()
    for process in processes:
        process.begin(loads.flood, MS)
    with (guests[0].tenant.shared / "turn0").open("r+b", buffering=0) as page:
        for _ in loads.rounds(1.2):
            page.truncate(chance.choice([0, 0, 13, 80, 10**6]))
            os.pwrite(page.fileno(), chance.randbytes(chance.randrange(200)), chance.randrange(99))
            time.sleep(0.002)
    assert all(10 < share < 30 + MARGIN for share in node.shares_since(before, guests))
    is_held(node, guests, 30)


def test_every_launch_is_counted(node):
    def launch_some(program):
        launches = [loads.kernel(program, length) for length in (5 * US, 2 * MS)]
        for number in range(3000):
            launches[number % 100 == 0]()
        program.driver.call("cuCtxSynchronize")

    guest = node.tenant(50)
    guest.open(kernels=True).run(launch_some)
    assert eventually(lambda: guest.tenant.usage()[0].launches == 3000)
