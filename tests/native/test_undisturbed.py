"""Slicing changes when work runs, and nothing else about a program."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.native import loads
from tests.native.checks import PAGE
from tests.native.loads import MS, NON_BLOCKING, US
from tests.waiting import eventually
from vcuda.common.sizes import GIB
from vcuda.selftest import routes

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


@pytest.fixture
def process(node):
    """A tenant of 50 that has a neighbour to take turns with."""
    node.tenant(30).open(kernels=True).begin(loads.flood, 2 * MS)
    return node.tenant(50, 4 * GIB).open(kernels=True)


def streams(program, count):
    return [program.driver.get("cuStreamCreate", NON_BLOCKING) for _ in range(count)]


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_a_capture_stays_valid_while_other_work_is_in_flight(process, mode):
    def capture_often(program):
        driver = program.driver
        origin, (joined, beside) = driver.get("cuStreamCreate", 0), streams(program, 2)
        event, sizes = driver.get("cuEventCreate", 2), set()
        legacy, first, second, other = (
            loads.kernel(program, 50 * US, stream) for stream in (0, origin, joined, beside)
        )
        threading.Thread(
            target=loads.flood, args=(program, 100 * US, "kernel", 1), daemon=True
        ).start()
        for _ in range(20):
            for launch in [legacy, first, second] * 4 + [legacy] * 3:
                launch()
            driver.call("cuStreamBeginCapture_v2", origin, mode)
            first()
            driver.call("cuEventRecord", event, origin)
            driver.call("cuStreamWaitEvent", joined, event, 0)
            second()
            other()
            time.sleep(0.003)
            graph, count = ctypes.c_uint64(), ctypes.c_size_t()
            driver.call("cuStreamEndCapture", origin, ctypes.byref(graph))
            driver.call("cuGraphGetNodes", graph.value, 0, ctypes.byref(count))
            sizes.add(count.value)
        return sizes

    assert process.run(capture_often) == {2}


def test_kernels_that_wait_for_each_other_across_streams_all_finish(process):
    def meet_often(program):
        launches = [loads.meeting(program, 0, 4, stream) for stream in streams(program, 4)]
        for round_number in range(1, 101):
            for launch in launches:
                launch(round_number)
            program.driver.call("cuCtxSynchronize")
        return round_number

    assert process.begin(meet_often).result(20) == 100


def test_a_batch_left_open_in_the_legacy_stream_puts_no_barrier_between_two_others(node):
    def meet_beside_batches(program):
        launch = loads.kernel(program, 20 * US)
        blocking = [program.driver.get("cuStreamCreate", 0) for _ in range(2)]
        first, second = (loads.meeting(program, 0, 2, stream) for stream in blocking)

        def meet(round_number):
            program.driver.call("cuCtxSetCurrent", program.context)
            first(round_number)
            time.sleep(0.005)  # in which the other thread's batch is found quiet, and closed
            second(round_number)
            program.driver.call("cuCtxSynchronize")

        with ThreadPoolExecutor(1) as other_thread:
            for round_number in range(1, 61):
                for _ in range(6):
                    launch()
                other_thread.submit(meet, round_number).result()
        return round_number

    assert node.tenant(50).open(kernels=True).begin(meet_beside_batches).result(20) == 60


@pytest.mark.parametrize("blocked_in", ["cuMemUnmap", "cuGraphLaunch"])
def test_a_call_that_waits_for_one_card_keeps_no_allocation_off_another(make_node, blocked_in):
    def wait_for_peer(program):
        driver = program.driver
        driver.open_card(0)
        (stream,) = streams(program, 1)

        def allocate_work_and_free():
            address = driver.get("cuMemAllocAsync", PAGE, stream)
            loads.kernel(program, US, stream)()
            driver.call("cuMemFreeAsync", address, stream)

        graph = loads.capture(program, allocate_work_and_free, stream)
        unmap = routes.mapped_and_released(driver, PAGE)
        loads.meeting(program, 0, 2, stream)()
        if blocked_in == "cuMemUnmap":
            unmap()
        else:
            for _ in range(2000):  # more than a stream holds
                driver.call("cuGraphLaunch", graph, stream)

    def allocate_then_meet(program):
        peer = threading.Thread(target=wait_for_peer, args=(program,))
        peer.start()
        peer.join(1)
        was_blocked = peer.is_alive()
        program.driver.open_card(1)
        routes.virtual(program.driver, PAGE)
        routes.asynchronous(program.driver, PAGE)()
        program.driver.call("cuStreamDestroy_v2", *streams(program, 1))
        loads.meeting(program, 0, 2, 0)()
        program.driver.call("cuCtxSynchronize")
        peer.join()
        return was_blocked

    process = make_node("2x16GiB").tenant(cards=(0, 1)).open(kernels=True)
    assert process.begin(allocate_then_meet).result(20)


def test_one_thread_can_drive_two_cards_whose_kernels_wait_for_each_other(make_node):
    def meet_often(program):
        cards = [(program.driver.open_card(d), loads.meeting(program, 0, 2, 0)) for d in (0, 1)]
        for round_number in range(1, 201):
            for context, launch in cards:
                program.driver.call("cuCtxSetCurrent", context)
                launch(round_number)
        for context, _ in cards:
            program.driver.call("cuCtxSetCurrent", context)
            program.driver.call("cuCtxSynchronize")
        return round_number

    process = make_node("2x16GiB").tenant(30, cards=(0, 1)).open()
    assert process.begin(meet_often).result(20) == 200


def test_a_persistent_kernel_holds_up_neither_its_program_nor_the_neighbour(node, process):
    def work_beside(program):
        first, second = streams(program, 2)
        loads.meeting(program, 0, 2, first)()
        launch = loads.kernel(program, MS, second)
        for _ in range(50):
            launch()
        program.driver.call("cuStreamSynchronize", second)

    process.run(work_beside)
    neighbour = node.simulator.counts()[0].processes[0]
    assert eventually(
        lambda: node.simulator.counts()[0].processes[0].busy_ns > neighbour.busy_ns + 50 * MS
    )
    process.run(lambda program: loads.meeting(program, 0, 2, streams(program, 1)[0])())
    process.call("cuCtxSynchronize")


def test_a_host_callback_may_wait_for_later_launches_and_is_not_charged(node):
    def launch_behind_callback(program):
        launched, launch = threading.Event(), loads.kernel(program, 100 * US)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: launched.wait())
        for _ in range(10):
            launch()
        program.driver.call("cuLaunchHostFunc", 0, callback, 0)
        for _ in range(500):
            launch()
        launched.set()
        program.driver.call("cuCtxSynchronize")

    guest = node.tenant(50)
    guest.open(kernels=True).begin(launch_behind_callback).result(10)
    assert 10 * MS < guest.tenant.usage()[0].busy_ns < 100 * MS


def test_a_wait_just_after_a_change_of_context_is_not_charged(node):
    def wait_between_contexts(program):
        driver, launch = program.driver, loads.kernel(program, 5 * US)
        for _ in range(10):
            for _ in range(100):
                launch()
            driver.call("cuCtxPushCurrent_v2", driver.get("cuCtxPopCurrent_v2"))
            driver.call("cuLaunchHostFunc", 0, ctypes.CDLL(None).usleep, 20_000)
            launch()
            driver.call("cuCtxSynchronize")

    guest = node.tenant(50)
    guest.open(kernels=True).run(wait_between_contexts)
    assert guest.tenant.usage()[0].busy_ns < 40 * MS


def test_a_launch_that_blocks_behind_our_gate_is_let_go(node):
    """A profiler may wait for the card inside any launch, and so for a stream that we hold."""

    def launch_under_profiler(program):
        def wait_for_card(_):
            if threading.current_thread() is threading.main_thread():
                program.driver.call("cuStreamSynchronize", 0)

        launch = loads.kernel(program, 20 * US)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(wait_for_card)
        ctypes.CDLL("libcuda.so.1").vcudaSimSubscribe(None, callback)
        for _ in range(50):
            launch()
        ctypes.CDLL("libcuda.so.1").vcudaSimSubscribe(None, None)

    node.tenant(50).open(kernels=True).begin(launch_under_profiler).result(10)
    assert node.simulator.counts()[0].busy_ns == pytest.approx(50 * 20 * US, rel=0.01)


def test_a_wait_for_a_word_in_memory_is_not_charged(node):
    def wait_within_batches(program):
        launch = loads.kernel(program, 20 * US)
        for _ in range(5):
            word = ctypes.c_uint32()
            for _ in range(20):
                launch()
            program.driver.call("cuStreamWaitValue32_v2", 0, ctypes.addressof(word), 1, 0)
            time.sleep(0.06)
            word.value = 1
            program.driver.call("cuCtxSynchronize")

    guest = node.tenant(50)
    guest.open(kernels=True).run(wait_within_batches)
    assert 0 < guest.tenant.usage()[0].busy_ns < 50 * MS


def test_loading_a_kernel_at_its_first_launch_is_not_charged(make_node):
    def launch_each_once(program):
        for _ in range(8):
            type(program.spinner)(program.driver).launcher(2 * MS)()
            program.driver.call("cuCtxSynchronize")

    guest = make_node(load_ns=40 * MS).tenant(50)
    guest.open(kernels=True).run(launch_each_once)
    assert guest.tenant.usage()[0].busy_ns < 100 * MS


def test_a_first_launch_that_blocks_is_charged(node):
    guest = node.tenant(50)
    process = guest.start(CUDA_LAUNCH_BLOCKING="1").open(kernels=True)
    process.run(lambda program: program.spinner.launcher(80 * MS)())
    process.call("cuCtxSynchronize")
    assert eventually(lambda: guest.tenant.usage()[0].busy_ns > 70 * MS, 5)


@pytest.mark.parametrize("end", ["cuGreenCtxDestroy", "cuDevicePrimaryCtxReset_v2"])
def test_a_green_context_can_end_with_work_in_flight(process, end):
    def end_often(program):
        driver = program.driver
        for _ in range(10):
            driver.open_card()
            program.spinner = type(program.spinner)(driver)
            green, stream = loads.green_stream(program)
            launch = loads.kernel(program, 2 * MS, stream)
            for _ in range(4):
                launch()
            driver.call(end, green if "Green" in end else 0)
            time.sleep(0.005)
        driver.open_card()
        return driver.free_and_total()[1]

    assert process.run(end_often) == 4 * GIB


def test_a_thread_stuck_on_a_full_stream_does_not_keep_another_from_launching(node):
    def fill_stream_then_release_it(program):
        first, second = streams(program, 2)
        launch = loads.kernel(program, US, first)

        def fill():
            program.driver.call("cuCtxSetCurrent", program.context)
            for _ in range(2000):
                launch()

        fill()
        # During any capture each launch is timed singly, so most commands are our events.
        program.driver.call("cuStreamBeginCapture_v2", streams(program, 1)[0], RELAXED)
        loads.meeting(program, 0, 2, first)()
        filler = threading.Thread(target=fill)
        filler.start()
        filler.join(2)
        stuck = filler.is_alive()
        loads.meeting(program, 0, 2, second)()
        filler.join()
        return stuck

    assert node.tenant(90).open(kernels=True).begin(fill_stream_then_release_it).result(30)


def test_streams_and_contexts_can_be_destroyed_with_work_in_flight(process):
    """The simulated driver aborts at any use of what died with them."""

    def destroy_often(program):
        driver = program.driver
        for number in range(30):
            made = driver.get("cuCtxCreate_v2", 0, 0) if number % 2 else driver.open_card()
            program.spinner = type(program.spinner)(driver)
            for stream in [*streams(program, 1), 0]:
                launch = loads.kernel(program, 20 * US, stream)
                for _ in range(40):
                    launch()
                if stream:
                    driver.call("cuStreamDestroy_v2", stream)
            driver.call(
                *(("cuCtxDestroy_v2", made) if number % 2 else ("cuDevicePrimaryCtxReset_v2", 0))
            )
            time.sleep(0.002)
        return number

    assert process.run(destroy_often) == 29


def test_an_idle_process_is_never_woken(node):
    def switches():
        threads = psutil.Process(process.pid).threads()
        return sum(sum(psutil.Process(thread.id).num_ctx_switches()) for thread in threads)

    def stays_still():
        before = switches()
        time.sleep(0.6)
        return switches() == before

    process = node.tenant(50).open(kernels=True)
    process.run(loads.flood, 100 * US, seconds=0.05)
    assert eventually(stays_still, 5)


def test_signals_during_waits_reach_the_program_and_gain_it_no_time(node):
    def flood_under_signals(program):
        heard = []
        signal.signal(signal.SIGALRM, lambda *_: heard.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        loads.flood(program, MS, seconds=1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return len(heard)

    guest = node.tenant(20)
    process, before = guest.open(kernels=True), node.simulator.counts()
    assert process.run(flood_under_signals) > 10
    assert 10 < node.shares_since(before, [guest])[0] < 26


def test_forking_while_other_threads_launch_and_allocate_leaves_no_lock_held(make_node):
    def fork_often(program):
        def allocate():
            program.driver.call("cuCtxSetCurrent", program.context)
            while True:
                program.driver.call("cuMemFree_v2", program.driver.get("cuMemAllocAsync", 4096, 0))

        threading.Thread(target=loads.flood, args=(program, 20 * US), daemon=True).start()
        threading.Thread(target=allocate, daemon=True).start()
        statuses = set()
        for _ in range(30):
            if not (child := os.fork()):
                code = program.driver.function("cuMemAlloc_v2")(bytes(8), 4096)
                os._exit(code + program.driver.function("cuCtxSynchronize")())
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return statuses

    not_initialized = 3  # as with NVIDIA's driver
    assert make_node().tenant(50).open(kernels=True).run(fork_often) == {2 * not_initialized}


def test_a_program_can_exit_with_work_in_flight_and_a_thread_held_back(process):
    def start_flood(program):
        threading.Thread(target=loads.flood, args=(program, 50 * MS), daemon=True).start()
        time.sleep(0.1)

    process.run(start_flood)
    process.child.stdin.close()
    assert (process.child.wait(10), process.log.read_text()) == (0, "")


def test_the_program_can_close_the_driver_with_work_in_flight(process):
    def close_driver(program):
        loads.flood(program, 5 * MS, seconds=0.02)
        closed = ctypes.CDLL(None).dlclose(ctypes.c_void_p(program.driver._library._handle))
        time.sleep(0.1)
        return closed

    assert process.run(close_driver) == 0
