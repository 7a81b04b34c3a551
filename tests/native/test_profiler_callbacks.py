"""A profiler is called back inside the driver's calls, and may itself call any hook."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.native import loads
from tests.native.checks import CONTEXT, PAGE, room_is
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import Driver
from vcuda.selftest import routes
from vcuda.workload import Spinner

CAP = 2 * GIB
BUFFER = 10 * MIB
ESTIMATE = 352 * MIB

threads = pytest.mark.parametrize("elsewhere", [False, True], ids=["same thread", "other thread"])

# Each makes a context, and gives back how to end it.
LIVES = {
    "created": lambda d: ("cuCtxDestroy_v2", d.get("cuCtxCreate_v2", 0, 0)),
    "primary": lambda d: d.get("cuDevicePrimaryCtxRetain", 0) and ("cuDevicePrimaryCtxRelease", 0),
    "reset": lambda d: d.get("cuDevicePrimaryCtxRetain", 0) and ("cuDevicePrimaryCtxReset", 0),
    "green": lambda d: ("cuGreenCtxDestroy", d.get("cuGreenCtxCreate", 0, 0, 1)),
}


def subscribe(program, work, elsewhere, every_call=False):
    """`work(driver, context)` runs in each callback, or on a thread that the callback waits for."""

    def in_context(context):
        driver = program.driver
        if context:
            driver.call("cuCtxPushCurrent_v2", context)
        work(driver, context)
        if context:
            driver.get("cuCtxPopCurrent_v2")

    def called_back(context):
        context = context or getattr(program, "context", None)
        try:
            other.submit(in_context, context).result() if elsewhere else in_context(context)
            program.callbacks += 1
        except Exception as error:
            program.errors.append(repr(error))

    other = elsewhere if isinstance(elsewhere, ThreadPoolExecutor) else ThreadPoolExecutor(1)
    program.callbacks, program.errors = 0, []
    program.callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(called_back)
    chosen = (None, program.callback) if every_call else (program.callback, None)
    ctypes.CDLL("libcuda.so.1").vcudaSimSubscribe(*chosen)


def unsubscribe(program):
    """The number of callbacks, all of which must have succeeded."""
    ctypes.CDLL("libcuda.so.1").vcudaSimSubscribe(None, None)
    assert program.errors == []
    return program.callbacks


def load_driver(program):
    program.driver = Driver()


def started(guest):
    process = guest.start()
    process.run(load_driver)
    process.call("cuInit", 0)
    return process


def profile(driver, _):
    """Keeps a buffer, and launches a kernel that is still running when the callback ends."""
    driver.free_and_total()
    driver.get("cuMemAlloc_v2", BUFFER)
    stream = driver.get("cuStreamCreate", loads.NON_BLOCKING)
    driver.call("cuMemFreeAsync", driver.get("cuMemAllocAsync", PAGE, stream), stream)
    Spinner(driver).launcher(2 * loads.MS, stream)()


@threads
@pytest.mark.parametrize("life", LIVES)
def test_a_context_that_a_callback_uses_is_charged_once_and_refunded_whole(node, life, elsewhere):
    guest = node.tenant(50, CAP)
    process = started(guest)
    process.run(subscribe, profile, elsewhere)
    ending = process.run(lambda program: LIVES[life](program.driver))
    assert guest.books() == node.memory() < 2 * CONTEXT
    process.call(*ending)
    assert process.run(unsubscribe) == (4 if life == "green" else 2)
    # The simulated driver aborts if this uses an event or a stream of the context that has gone.
    process.open(kernels=True).run(loads.flood, loads.MS, seconds=0.01)
    assert room_is(process, CAP - CONTEXT - PAGE)
    assert guest.books() == node.memory()


@threads
@pytest.mark.parametrize("life", ["created", "primary"])
def test_with_no_figure_to_mend_the_books_it_is_still_charged_once(make_node, life, elsewhere):
    def keep_buffer(driver, _):
        driver.get("cuMemAlloc_v2", BUFFER)

    guest = make_node(nvml_error=999).tenant(memory=CAP)
    process = started(guest)
    process.run(subscribe, keep_buffer, elsewhere)
    ending = process.run(lambda program: LIVES[life](program.driver))
    assert guest.books() == ESTIMATE + BUFFER
    process.call(*ending)
    assert (guest.books(), process.run(unsubscribe)) == (0, 2)


@threads
def test_a_callback_may_retain_the_primary_context_that_is_being_made(make_node, elsewhere):
    guest = make_node(nvml_error=999).tenant(memory=ESTIMATE)
    process = started(guest)
    process.run(subscribe, lambda driver, _: driver.get("cuDevicePrimaryCtxRetain", 0), elsewhere)
    process.get("cuDevicePrimaryCtxRetain", 0)
    assert process.run(unsubscribe) == 1
    for _ in range(2):
        assert guest.books() == ESTIMATE
        process.call("cuDevicePrimaryCtxRelease_v2", 0)
    assert guest.books() == 0


@threads
def test_a_callback_may_make_and_destroy_a_context_of_its_own(node, elsewhere):
    def borrow_context(driver, _):
        driver.call("cuCtxDestroy_v2", driver.get("cuCtxCreate_v2", 0, 0))

    guest = node.tenant(memory=CAP)
    process = started(guest)
    process.run(subscribe, borrow_context, elsewhere)
    process.open()
    assert process.run(unsubscribe) == 1
    assert room_is(process, CAP - CONTEXT)


@threads
def test_a_callback_in_every_call_may_use_every_kind_of_memory(node, elsewhere):
    def use_a_little(driver, _):
        driver.free_and_total()
        for route in (routes.linear, routes.asynchronous, routes.mapped_and_released):
            route(driver, PAGE)()
        routes.graph_node(driver, PAGE)()
        driver.call("cuStreamDestroy_v2", driver.get("cuStreamCreate", loads.NON_BLOCKING))

    def fill_each_way(program):
        driver = program.driver
        for name in ("linear", "array", "async", "pool", "VMM", "VMM, mapped", "graph node"):
            routes.ROUTES[name](driver, 512 * MIB)()
            driver.call("cuCtxSynchronize")
            assert routes.fill(driver, routes.linear, CAP - PAGE, CAP).refused

    guest = node.tenant(100 if elsewhere else 50, CAP)  # a lane is held across our own events
    process = guest.open()
    process.run(subscribe, use_a_little, elsewhere, every_call=True)
    process.run(fill_each_way)
    assert process.run(unsubscribe) > 100
    assert room_is(process, CAP - CONTEXT)
    assert guest.books() == node.memory() == CONTEXT


def test_a_callback_in_one_of_the_slicers_own_calls_may_wait_for_the_card(node):
    """The lane is locked meanwhile, and the wait is on another thread."""

    def synchronize_until_locked_out(program):
        waits = [0]

        def synchronize(driver, _):
            if max(waits) < 0.5:
                start = time.monotonic()
                driver.call("cuCtxSynchronize")
                waits.append(time.monotonic() - start)

        other = ThreadPoolExecutor(1)
        launch = loads.kernel(program, 2 * loads.MS)
        other.submit(program.driver.call, "cuCtxSetCurrent", program.context).result()
        other.submit(launch).result()
        program.driver.call("cuCtxSynchronize")
        subscribe(program, synchronize, other, every_call=True)
        launch()
        unsubscribe(program)
        return max(waits)

    assert node.tenant(50).open(kernels=True).run(synchronize_until_locked_out) > 0.5


def test_a_profiler_that_the_driver_loads_as_it_starts_may_start_it_too(node):
    def look_at_card(driver, _):
        driver.call("cuInit", 0)
        assert driver.get("cuDeviceTotalMem_v2", 0) == CAP

    process = node.tenant(memory=CAP).start()
    process.run(load_driver)
    process.run(subscribe, look_at_card, elsewhere=False, every_call=True)
    process.call("cuInit", 0)
    assert process.run(unsubscribe) == 2


def test_threads_that_retain_the_primary_context_together_need_room_for_one(make_node):
    def retain_together(program):
        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(lambda _: program.driver.open_card(), range(4)))

    node = make_node(context_ns=1200 * loads.MS)  # longer than they queue for
    guest = node.tenant(memory=ESTIMATE)
    process = started(guest)
    assert len(process.run(retain_together)) == 1
    for _ in range(4):
        assert guest.books() == CONTEXT
        process.call("cuDevicePrimaryCtxRelease_v2", 0)
    assert guest.books() == node.memory() == 0
