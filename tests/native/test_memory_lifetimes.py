"""Memory is charged for as long as the card holds it: pools, VMM, graphs, sharing and contexts."""

import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.native import loads
from tests.native.checks import CONTEXT, code_of, fits, room_is
from tests.waiting import eventually
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import OUT_OF_MEMORY
from vcuda.selftest import routes

ROOM = 768 * MIB
HALF = 512 * MIB
AS_DESCRIPTOR, ON_HOST, DEFERRED_MAPPING, AUTO_FREE_ON_LAUNCH = 1, 2, 0x80, 1
IN_LOCALITY_DOMAIN = 6


@pytest.fixture
def guest(node):
    return node.tenant(memory=CONTEXT + ROOM)


@pytest.fixture
def process(guest):
    return guest.open()


def create(process, size, device=0, handle_types=0):
    properties = routes.allocation_properties(device, handle_types).raw
    return process.get("cuMemCreate", size, properties, 0)


def test_freed_pool_memory_stays_charged_until_it_is_needed(node, guest, process):
    process.run(lambda program: routes.hoarding_pool(program.driver, HALF)())
    process.call("cuCtxSynchronize")
    assert guest.books() == node.memory() == CONTEXT + HALF
    assert room_is(process, ROOM)


def test_a_pool_at_the_cap_reuses_its_own_freed_memory(process):
    for _ in range(3):
        process.call("cuMemFreeAsync", process.get("cuMemAllocAsync", ROOM, 0), 0)
    assert code_of(process, "cuMemAllocAsync", ROOM + 1, 0) == OUT_OF_MEMORY


@pytest.mark.parametrize("route", ["pool", "graph"])
def test_threads_that_share_a_reserve_at_the_cap_are_not_refused_and_do_not_pass_it(node, route):
    def churn(program):
        driver = program.driver

        def through_pool():
            driver.call("cuMemFreeAsync", driver.get("cuMemAllocAsync", ROOM // 4, 0), 0)

        def repeat(graph):
            driver.call("cuCtxSetCurrent", program.context)
            for _ in range(2000):
                driver.call("cuGraphLaunch", graph, 0) if route == "graph" else through_pool()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(repeat, [scratch_graph(program, ROOM) for _ in range(4)]))

    guest = node.tenant(memory=CONTEXT + ROOM)
    process = guest.open()
    process.run(churn)
    assert node.simulator.counts()[0].peak_memory <= CONTEXT + ROOM
    process.call("cuCtxSynchronize")
    assert room_is(process, ROOM)


@pytest.mark.parametrize("per_thread", [False, True])
def test_memory_freed_in_a_busy_stream_goes_to_another_once_it_is_free(node, guest, per_thread):
    def move_between_streams(program):
        driver = program.driver
        busy, other = driver.get("cuStreamCreate", 1), 0
        address = driver.get("cuMemAllocAsync", HALF, busy)
        loads.kernel(program, 100 * loads.MS, busy)()
        driver.call("cuMemFreeAsync", address, busy)
        return driver.get("cuMemAllocAsync", HALF, other)

    assert guest.open(kernels=True, per_thread=per_thread).run(move_between_streams)
    assert node.simulator.counts()[0].peak_memory <= CONTEXT + ROOM


def test_what_a_stream_freed_unwatched_can_be_had_in_another_way(process):
    stream = process.get("cuStreamCreate", 1)
    process.call("cuMemFreeAsync", process.get("cuMemAllocAsync", HALF, stream), stream)
    assert room_is(process, ROOM)


@pytest.mark.parametrize("end", ["cuStreamDestroy_v2", "cuDevicePrimaryCtxReset_v2"])
def test_a_stream_that_freed_is_not_asked_once_it_is_gone(process, end):
    stream = process.get("cuStreamCreate", 1)
    process.call("cuMemFreeAsync", process.get("cuMemAllocAsync", HALF, stream), stream)
    process.call(end, stream if "Stream" in end else 0)
    process.open().get("cuMemAlloc_v2", ROOM - HALF)
    assert code_of(process, "cuMemAlloc_v2", ROOM) == OUT_OF_MEMORY


def test_a_stream_of_another_card_may_free_and_then_go_with_its_context(make_node):
    process = make_node("2x16GiB").tenant(memory=CONTEXT + ROOM, cards=(0, 1)).open()
    address, first = process.get("cuMemAllocAsync", HALF, 0), process.get("cuCtxGetCurrent")
    second, stream = process.get("cuCtxCreate_v2", 0, 1), process.get("cuStreamCreate", 1)
    process.call("cuMemFreeAsync", address, stream)
    process.call("cuStreamSynchronize", stream)
    process.call("cuCtxDestroy_v2", second)
    process.call("cuCtxSetCurrent", first)
    assert room_is(process, ROOM)


def test_a_green_contexts_stream_may_free_and_then_go_with_it(process):
    address = process.get("cuMemAllocAsync", HALF, 0)
    green, stream = process.run(loads.green_stream)
    process.call("cuMemFreeAsync", address, stream)
    process.call("cuStreamSynchronize", stream)
    process.call("cuGreenCtxDestroy", green)
    assert room_is(process, ROOM)


def test_asking_about_memory_does_not_spoil_a_capture(process):
    stream = process.get("cuStreamCreate", 1)
    process.get("cuMemAllocAsync", MIB, stream)
    assert process.run(
        lambda program: loads.capture(program, program.driver.free_and_total, stream)
    )


@pytest.mark.parametrize("free", [("cuMemFree_v2",), ("cuMemFreeAsync", 0)])
def test_a_destroyed_pool_is_charged_until_its_last_allocation_goes(node, guest, process, free):
    pool = process.get("cuMemPoolCreate", routes.pool_properties(0))
    address = process.get("cuMemAllocFromPoolAsync", HALF, pool, 0)
    process.call("cuMemPoolDestroy", pool)
    assert room_is(process, ROOM - HALF)
    process.call(free[0], address, *free[1:])
    assert guest.books() == node.memory() == CONTEXT


def test_a_pool_made_current_is_capped_too(process):
    process.call("cuDeviceSetMemPool", 0, process.get("cuMemPoolCreate", routes.pool_properties(0)))
    process.get("cuMemAllocAsync", HALF, 0)
    assert code_of(process, "cuMemAllocAsync", HALF, 0) == OUT_OF_MEMORY


def test_host_memory_and_addresses_cost_nothing(guest, process):
    pool = process.get("cuMemPoolCreate", struct.pack("iiii72x", 1, 0, ON_HOST, 0))
    process.get("cuMemAllocFromPoolAsync", 4 * GIB, pool, 0)
    process.get("cuMemCreate", 4 * GIB, struct.pack("iiii16x", 1, 0, ON_HOST, 0), 0)
    process.get("cuMemAddressReserve", 64 * GIB, 0, 0, 0)
    assert guest.books() == CONTEXT


def test_memory_in_one_part_of_the_card_is_capped_too(process):
    in_second_domain = struct.pack("iiiBB2x", 1, 0, IN_LOCALITY_DOMAIN, 0, 1)
    pool = process.get("cuMemPoolCreate", in_second_domain + bytes(72))
    process.get("cuMemCreate", HALF, in_second_domain + bytes(16), 0)
    assert code_of(process, "cuMemCreate", HALF, in_second_domain + bytes(16), 0) == OUT_OF_MEMORY
    assert code_of(process, "cuMemAllocFromPoolAsync", HALF, pool, 0) == OUT_OF_MEMORY


def test_an_unmap_that_the_driver_refuses_refunds_nothing(process):
    handle, address = create(process, HALF), process.get("cuMemAddressReserve", HALF, 0, 0, 0)
    process.call("cuMemMap", address, HALF, 0, handle, 0)
    process.call("cuMemRelease", handle)
    for size in (HALF // 2, 2**64 - 1):
        assert code_of(process, "cuMemUnmap", address, size, output=False)
    assert room_is(process, ROOM - HALF)
    process.call("cuMemUnmap", address, HALF)
    assert room_is(process, ROOM)


def test_vmm_memory_goes_with_the_last_handle_and_mapping(process):
    handle, address = create(process, HALF), process.get("cuMemAddressReserve", GIB, 0, 0, 0)
    for offset in (0, HALF):
        process.call("cuMemMap", address + offset, HALF, 0, handle, 0)
    again = process.get("cuMemRetainAllocationHandle", address)
    for step in [("cuMemRelease", handle), ("cuMemUnmap", address, GIB), ("cuMemRelease", again)]:
        assert room_is(process, ROOM - HALF)
        process.call(*step)
    assert room_is(process, ROOM)


@pytest.mark.parametrize("offset", [0, 100 * MIB])
def test_a_released_handle_can_be_retained_again_by_an_address(process, offset):
    handle, address = create(process, HALF), process.get("cuMemAddressReserve", HALF, 0, 0, 0)
    process.call("cuMemMap", address, HALF, 0, handle, 0)
    process.call("cuMemRelease", handle)
    again = process.get("cuMemRetainAllocationHandle", address + offset)
    process.call("cuMemUnmap", address, HALF)
    assert room_is(process, ROOM - HALF)
    process.call("cuMemRelease", again)
    assert room_is(process, ROOM)


def test_a_handle_whose_value_comes_back_is_not_taken_for_the_old_memory(node, guest, process):
    on_host = struct.pack("iiii", 1, 0, ON_HOST, 0) + bytes(16)
    other = process.get("cuMemCreate", HALF, on_host, 0)
    process.call("cuMemMap", process.get("cuMemAddressReserve", HALF, 0, 0, 0), HALF, 0, other, 0)
    old = create(process, HALF, handle_types=AS_DESCRIPTOR)
    descriptor = process.get("cuMemExportToShareableHandle", old, AS_DESCRIPTOR, 0)
    process.call("cuMemRelease", old)
    process.run(lambda _: os.close(descriptor))
    process.call("cuMemRelease", other)  # at which the driver, but not we, sees that it is closed
    assert process.get("cuMemCreate", HALF, on_host, 0) == old
    process.call("cuMemRelease", old)
    create(process, HALF)
    assert room_is(process, ROOM - HALF)
    assert guest.books() == node.memory()


def test_exported_memory_is_charged_until_its_descriptor_and_importers_are_gone(process):
    handle = create(process, HALF, handle_types=AS_DESCRIPTOR)
    descriptor = process.get("cuMemExportToShareableHandle", handle, AS_DESCRIPTOR, 0)
    process.call("cuMemRelease", handle)
    imported = process.get("cuMemImportFromShareableHandle", descriptor, AS_DESCRIPTOR)
    assert room_is(process, ROOM - HALF)
    process.run(lambda _: os.close(descriptor))
    assert room_is(process, ROOM - HALF)
    process.call("cuMemRelease", imported)
    process.free_and_total()
    assert room_is(process, ROOM)


def test_a_closed_export_is_refunded_though_a_later_one_has_its_number_and_inode(make_node):
    def export(program, handle):
        descriptor = program.driver.get("cuMemExportToShareableHandle", handle, AS_DESCRIPTOR, 0)
        return descriptor, os.fstat(descriptor).st_ino

    # With no figure from NVML, the descriptors alone decide.
    guest = make_node(nvml_error=999).tenant(memory=2 * GIB)
    process = guest.open()
    room = process.free_and_total()[0]
    first, second = (create(process, size, handle_types=AS_DESCRIPTOR) for size in (HALF, 2 * MIB))
    (number, inode), (other_number, other_inode) = (process.run(export, h) for h in (first, second))
    assert inode == other_inode
    for handle in (first, second):
        process.call("cuMemRelease", handle)
    assert room_is(process, room - HALF - 2 * MIB)
    process.run(lambda _: os.dup2(other_number, number))
    assert room_is(process, room - 2 * MIB)


def test_an_export_that_an_idle_process_closes_is_refunded_to_its_siblings(make_node):
    guest = make_node(nvml_error=999).tenant(memory=2 * GIB)
    process = guest.open()
    before, handle = guest.books(), create(process, HALF, handle_types=AS_DESCRIPTOR)
    descriptor = process.get("cuMemExportToShareableHandle", handle, AS_DESCRIPTOR, 0)
    process.call("cuMemRelease", handle)
    assert guest.books() == before + HALF
    process.run(lambda _: os.close(descriptor))
    assert eventually(lambda: guest.books() == before)


def test_a_deferred_array_costs_only_what_is_mapped_into_it(process):
    shape = struct.pack("QQQiII4x", 32768, 32768, 0, 0x20, 4, DEFERRED_MAPPING)
    array = process.get("cuArray3DCreate_v2", shape)
    assert room_is(process, ROOM)
    handle = create(process, HALF)
    process.call("cuMemMapArrayAsync", struct.pack("8xQ40xiiQ24x", array, 1, 0, handle), 1, 0)
    process.call("cuMemRelease", handle)
    assert room_is(process, ROOM - HALF)
    process.call("cuArrayDestroy", array)
    assert room_is(process, ROOM)


def test_shared_memory_is_charged_to_its_creator_alone(node, guest, process):
    def share(program):
        handle = ctypes.create_string_buffer(64)
        program.driver.call("cuIpcGetMemHandle", handle, program.driver.get("cuMemAlloc_v2", HALF))
        return handle.raw

    def open_shared(program, raw):
        class Handle(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_ubyte * 64),)

        program.driver.get("cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(raw), 1)

    other = node.tenant()
    other.open().run(open_shared, process.run(share))
    assert (guest.books(), other.books()) == (CONTEXT + HALF, CONTEXT)


def scratch_graph(program, *sizes):
    """Allocates and frees each size in turn."""
    driver = program.driver
    stream = driver.get("cuStreamCreate", 1)

    def use_each():
        for size in sizes:
            driver.call("cuMemFreeAsync", driver.get("cuMemAllocAsync", size, stream), stream)

    return loads.capture(program, use_each, stream)


def test_graph_memory_is_charged_when_it_is_backed_and_is_reused(node, guest, process):
    graph = process.run(scratch_graph, HALF, HALF, HALF)
    assert guest.books() == CONTEXT
    process.call("cuGraphUpload", graph, 0)
    for _ in range(3):
        process.call("cuGraphLaunch", graph, 0)
        assert guest.books() == node.memory() == CONTEXT + HALF
    process.call("cuCtxSynchronize")
    assert room_is(process, ROOM)


def test_a_graph_that_frees_at_each_launch_can_be_uploaded_and_replayed_at_the_cap(node, process):
    def capture_allocation(program):
        driver, graph = program.driver, ctypes.c_uint64()
        stream = driver.get("cuStreamCreate", 1)
        driver.call("cuStreamBeginCapture_v2", stream, 0)
        driver.get("cuMemAllocAsync", ROOM, stream)
        driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        return driver.get("cuGraphInstantiateWithFlags", graph.value, AUTO_FREE_ON_LAUNCH)

    graph, rival = process.run(capture_allocation), process.run(capture_allocation)
    for call in ["cuGraphUpload"] + ["cuGraphLaunch"] * 3:
        process.call(call, graph, 0)
    assert code_of(process, "cuGraphLaunch", rival, 0, output=False) == OUT_OF_MEMORY
    assert node.simulator.counts()[0].peak_memory == CONTEXT + ROOM


@pytest.mark.parametrize("call", ["cuGraphUpload", "cuGraphLaunch", "cuGraphLaunch_ptsz"])
def test_a_graph_that_does_not_fit_is_refused_before_it_takes_anything(node, process, call):
    graph = process.run(scratch_graph, GIB)
    assert code_of(process, call, graph, 0, output=False) == OUT_OF_MEMORY
    assert node.simulator.counts()[0].peak_memory == CONTEXT


CREATORS = {
    "cuCtxCreate": (0, 0),
    "cuCtxCreate_v2": (0, 0),
    "cuCtxCreate_v3": (0, 0, 0, 0),
    "cuCtxCreate_v4": (0, 0, 0),
}


def test_contexts_count_and_never_pass_the_cap(node, guest, process):
    for name, arguments in CREATORS.items():
        made = [process.get(name, *arguments) for _ in range(2)]
        assert code_of(process, name, *arguments) == OUT_OF_MEMORY
        for context in made:
            process.call("cuCtxDestroy_v2", context)
        assert guest.books() == CONTEXT
    assert node.simulator.counts()[0].peak_memory == 3 * CONTEXT


@pytest.mark.parametrize(
    "end",
    [f"cuDevicePrimaryCtx{verb}{form}" for verb in ("Release", "Reset") for form in ("", "_v2")],
)
def test_ending_a_context_refunds_all_but_vmm_and_pools(node, guest, process, end):
    for route in (routes.linear, routes.managed, routes.array, routes.virtual, routes.asynchronous):
        process.run(lambda program, route=route: bool(route(program.driver, 64 * MIB)))
    process.get("cuMemAlloc_v2", 100)
    process.get("cuModuleLoadData", b".global .b8 table[10000000];")
    process.call(end, 0)
    assert guest.books() == node.memory() == 128 * MIB


def test_the_primary_context_is_charged_once_until_its_last_release(guest, process):
    green = process.get("cuGreenCtxCreate", 0, 0, 1)
    process.get("cuDevicePrimaryCtxRetain", 0)
    for step in [("cuDevicePrimaryCtxRelease_v2", 0)] * 2 + [("cuGreenCtxDestroy", green)]:
        assert guest.books() == CONTEXT
        process.call(*step)
    assert guest.books() == 0


def test_a_green_contexts_memory_lasts_as_long_as_the_primary(node, guest, process):
    for _ in range(2):
        green = process.get("cuGreenCtxCreate", 0, 0, 1)
        process.call("cuCtxSetCurrent", process.get("cuCtxFromGreenCtx", green))
        process.get("cuMemAlloc_v2", 64 * MIB)
        process.call("cuGreenCtxDestroy", green)
    assert guest.books() == node.memory() == CONTEXT + 128 * MIB
    process.call("cuDevicePrimaryCtxRelease_v2", 0)
    assert guest.books() == node.memory() == 0


def test_memory_is_charged_to_the_card_that_it_names(make_node):
    node = make_node("2x16GiB")
    guest = node.tenant(memory=[GIB, 2 * GIB], cards=(0, 1))
    process = guest.open(0)
    create(process, GIB, device=1)
    pool = process.get("cuDeviceGetDefaultMemPool", 1)
    process.get("cuMemAllocFromPoolAsync", GIB, pool, 0)
    assert code_of(process, "cuMemAllocFromPoolAsync", MIB, pool, 0) == OUT_OF_MEMORY
    assert (guest.books(0), guest.books(1)) == (CONTEXT, 2 * GIB)
    assert fits(process, GIB - CONTEXT)
