"""Every way of asking for memory stops at the cap, and not before it."""

import ctypes
import struct

import pytest

from tests.native.checks import CONTEXT, PAGE, code_of, fits, room_is
from vcuda.common.sizes import GIB, KIB, MIB
from vcuda.host.cuda import OUT_OF_MEMORY, Lookup
from vcuda.selftest import routes

PIECE = 64 * MIB
CAP = CONTEXT + 10 * PIECE


def old_linear(driver, size):
    address = driver.get("cuMemAlloc", size)
    return lambda: driver.call("cuMemFree", address)


def old_pitched(driver, size):
    address = driver.get("cuMemAllocPitch", ctypes.byref(ctypes.c_uint()), 1000, size // KIB, 4)
    return lambda: driver.call("cuMemFree", address)


def old_array(driver, size):
    handle = driver.get("cuArrayCreate", struct.pack("IIiI", 4096, size >> 16, 0x20, 4))
    return lambda: driver.call("cuArrayDestroy", handle)


def old_array_3d(driver, size):
    shape = struct.pack("IIIiII", 256, size >> 16, 16, 0x20, 4, 0)
    handle = driver.get("cuArray3DCreate", shape)
    return lambda: driver.call("cuArrayDestroy", handle)


def fill_and_release(process, route):
    def fill(program):
        program.filling = routes.fill(program.driver, route, PIECE, 2 * CAP)
        return program.filling.granted, program.filling.error

    return process.run(fill), lambda: process.run(lambda p: p.filling.release(p.driver))


@pytest.mark.parametrize("per_thread", [False, True], ids=["legacy stream", "per-thread stream"])
@pytest.mark.parametrize("lookup", Lookup)
def test_each_route_gives_all_that_fits_and_no_more(node, lookup, per_thread):
    guest = node.tenant(memory=CAP)
    process = guest.open(lookup=lookup, per_thread=per_thread)
    every = dict(routes.ROUTES)
    if lookup is not Lookup.PROC_ADDRESS:
        every |= {r.__name__: r for r in (old_linear, old_pitched, old_array, old_array_3d)}
    for name, route in every.items():
        outcome, release = fill_and_release(process, route)
        assert (name, *outcome) == (name, 10 * PIECE, OUT_OF_MEMORY)
        assert (name, guest.books()) == (name, node.memory())
        release()
        assert room_is(process, 10 * PIECE), name
    assert node.simulator.counts()[0].peak_memory == CAP


def test_without_the_library_the_same_routes_pass_the_cap(node):
    process = node.unlimited().open()
    for name, route in routes.ROUTES.items():
        (granted, error), _ = fill_and_release(process, route)
        assert (granted > CAP, error) == (True, 0), name
        process.kill()
        process = node.unlimited().open()


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_nvidias_python_bindings_meet_the_cap(node, per_thread):
    def allocate(_):
        from cuda.bindings import driver

        driver.cuInit(0)
        driver.cuCtxCreate(None, 0, 0)
        asks = [driver.cuMemAlloc(512 * MIB), driver.cuMemAllocAsync(512 * MIB, 0)]
        return (
            [int(ask[0]) for ask in asks],
            driver.cuMemGetInfo()[1:],
            driver.cuDeviceTotalMem(0)[1],
        )

    process = node.tenant().start(CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread)
    assert process.run(allocate) == ([0, OUT_OF_MEMORY], (512 * MIB - CONTEXT, GIB), GIB)


@pytest.mark.parametrize("size", [1, 513, 300 * KIB, MIB, MIB + 1, PAGE + 1])
def test_small_and_odd_sizes_fill_exactly_what_the_card_would_hold(node, size):
    guest = node.tenant(memory=CONTEXT + 4 * PAGE)

    def fill(program):
        return routes.fill(program.driver, routes.linear, size, GIB).error

    assert guest.open().run(fill) == OUT_OF_MEMORY
    assert guest.books() == node.memory() == CONTEXT + 4 * PAGE


def test_absurd_sizes_are_refused_and_leave_the_books_alone(node):
    guest = node.tenant()
    process = guest.open()
    for size in (2**63 - 1, 2**63, 2**64 - 1):
        assert code_of(process, "cuMemAlloc_v2", size) == OUT_OF_MEMORY
        assert code_of(process, "cuMemAllocAsync", size, 0) == OUT_OF_MEMORY
        assert code_of(process, "cuMemAllocPitch_v2", bytes(8), size, size, 4) == OUT_OF_MEMORY
    assert guest.books() == CONTEXT
    assert fits(process, GIB - CONTEXT)


def test_the_drivers_own_errors_come_through(node):
    calls = [
        ("cuMemFree_v2", 0x12345600),
        ("cuMemFree_v2", 0),
        ("cuMemFreeAsync", 0x12345600, 0),
        ("cuMemAlloc_v2", 0, MIB),
        ("cuMemAlloc_v2", bytes(8), 0),
        ("cuArrayCreate_v2", bytes(8), 0),
        ("cuArrayDestroy", 0x1000),
        ("cuMemCreate", bytes(8), MIB, 0, 0),
        ("cuCtxCreate_v2", bytes(8), 0, 9),
        ("cuDeviceTotalMem_v2", bytes(8), 9),
        ("cuLaunchKernelEx", 0, 0, 0, 0),
        ("cuLaunchKernel", 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0),
        ("cuMemcpy2D_v2", 0),
        ("cuGraphLaunch", 0, 0),
    ]
    guest = node.tenant(core=50)
    ours, bare = (
        [code_of(process, *call, output=False) for call in calls]
        for process in (guest.open(), node.unlimited().open())
    )
    assert ours == bare
    assert guest.books() == CONTEXT


def test_a_card_that_is_full_refuses_without_a_charge(make_node):
    node = make_node("1x2GiB")
    node.unlimited().open().get("cuMemAlloc_v2", GIB)
    guest = node.tenant()
    process = guest.open()
    assert not fits(process, 512 * MIB)
    assert guest.books() == CONTEXT
    assert process.free_and_total() == (768 * MIB - 2 * CONTEXT, GIB)
