"""Calls that only NVML can size do not wait for it, and the cap is exact all the same."""

import ctypes
import os
import signal

import pytest

from tests.native.checks import CONTEXT, PAGE, room_is
from tests.native.measuring import InPod, PlayedManager, WithoutManager
from tests.waiting import eventually
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import OUT_OF_MEMORY
from vcuda.selftest import routes
from vcuda.tenants.messages import Kind

CAP = 2 * GIB
ROOM = CAP - CONTEXT
PIECE = 300 * MIB
MODULE = f".global .b8 table[{PIECE - PAGE}];".encode()  # the simulator adds a page of code
AS_DESCRIPTOR = 1


@pytest.fixture(params=[InPod, WithoutManager], ids=["pod", "vcuda run"])
def nvml(request, node):
    with request.param(node, spin_ns=4_500_000) as made:
        yield made


def load(program):
    program.module = program.driver.get("cuModuleLoadData", MODULE)


def unload(program):
    program.driver.call("cuModuleUnload", program.module)


def export(program):
    driver, properties = program.driver, routes.allocation_properties(0, AS_DESCRIPTOR)
    program.handle = driver.get("cuMemCreate", PIECE, properties, 0)
    os.close(driver.get("cuMemExportToShareableHandle", program.handle, AS_DESCRIPTOR, 0))


def release(program):
    program.driver.call("cuMemRelease", program.handle)


def export_and_map(program):
    export(program)
    program.address = program.driver.get("cuMemAddressReserve", PIECE, 0, 0, 0)
    program.driver.call("cuMemMap", program.address, PIECE, 0, program.handle, 0)
    release(program)


def unmap(program):
    program.driver.call("cuMemUnmap", program.address, PIECE)


def create_context(program):
    program.made = program.driver.get("cuCtxCreate_v2", 0, 0)
    load(program)


def destroy_context(program):
    program.driver.call("cuCtxDestroy_v2", program.made)


def update_graph(program):
    graph = program.driver.get("cuGraphCreate", 0)
    executable = program.driver.get("cuGraphInstantiateWithFlags", graph, 0)
    program.driver.call("cuGraphExecUpdate_v2", executable, graph, ctypes.create_string_buffer(24))
    program.driver.call("cuGraphExecDestroy", executable)


RETURNS = {
    "unload": (load, unload),
    "release": (export, release),
    "unmap": (export_and_map, unmap),
    "destroy": (create_context, destroy_context),
}
returns = pytest.mark.parametrize(("take", "give_back"), RETURNS.values(), ids=RETURNS)


def while_loading(program, step):
    """Loads the module, with `step` run inside the driver's call once it has taken the memory."""
    driver, simulator, done = program.driver, ctypes.CDLL("libcuda.so.1"), []
    program.module = ctypes.c_uint64()

    def called_back(_):
        if program.module.value and not done:
            done.append(step())

    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(called_back)
    simulator.vcudaSimSubscribe(None, callback)
    driver.call("cuModuleLoadData", ctypes.byref(program.module), MODULE)
    simulator.vcudaSimSubscribe(None, None)
    assert done


def be_refused(program):
    allocate = program.driver.function("cuMemAlloc_v2")
    return {allocate(ctypes.create_string_buffer(8), ctypes.c_size_t(CAP)) for _ in range(200)}


def awaited(manager):
    return [message for message in manager.of_kind(Kind.USAGE) if message.asked]


@returns
def test_with_nvml_hung_a_call_returns_and_refunds_nothing_yet(nvml, take, give_back):
    """Had it waited, it would hang, or give up on NVML and refund what was lent."""

    def give_back_and_go_on(program):
        give_back(program)
        update_graph(program)
        routes.linear(program.driver, PAGE)()
        return tenant.usage()[0].memory

    guest = nvml.tenant(memory=CAP)
    process, tenant = nvml.open(guest), guest.tenant
    process.run(take)
    process.free_and_total()
    nvml.hang(process)
    assert process.run(give_back_and_go_on) == CONTEXT + PIECE
    nvml.recover(process)
    assert eventually(lambda: guest.books() == CONTEXT)


def test_a_load_is_charged_before_it_is_measured(node, nvml):
    guest = nvml.tenant(memory=CAP)
    process, tenant = nvml.open(guest), guest.tenant
    nvml.hang(process)
    assert process.run(lambda program: load(program) or tenant.usage()[0].memory) == node.memory()
    nvml.recover(process)


def test_no_allocation_passes_the_cap_just_after_a_load(node, nvml):
    def load_and_fill(program):
        load(program)
        return routes.fill(program.driver, routes.linear, 4 * MIB, CAP).granted

    assert nvml.open(nvml.tenant(memory=CAP)).run(load_and_fill) == ROOM - PIECE
    assert node.simulator.counts()[0].peak_memory == CAP


@returns
@pytest.mark.parametrize("route", ["linear", "async", "VMM", "graph node"])
def test_what_was_just_given_back_can_be_had_at_once(nvml, take, give_back, route):
    def take_all(program):
        take(program)
        give_back(program)
        return bool(routes.ROUTES[route](program.driver, GIB))

    assert nvml.open(nvml.tenant(memory=CONTEXT + GIB)).run(take_all)


@returns
def test_free_memory_is_exact_just_after_a_call(nvml, take, give_back):
    def look_after_each(program):
        take(program)
        give_back(program)
        return program.driver.free_and_total()

    assert nvml.open(nvml.tenant(memory=CAP)).run(look_after_each) == (ROOM, CAP)


@returns
@pytest.mark.parametrize("looks", [False, True], ids=["allocates", "looks"])
def test_a_sibling_can_have_at_once_what_was_just_given_back(nvml, take, give_back, looks):
    guest = nvml.tenant(memory=CAP)
    owner, sibling, room = nvml.open(guest), nvml.open(guest), ROOM - CONTEXT
    owner.run(take)
    owner.free_and_total()
    owner.run(give_back)
    assert sibling.free_and_total() == (room, CAP) if looks else room_is(sibling, room)


@pytest.mark.parametrize("change", [GIB, -GIB], ids=["allocates", "frees"])
@pytest.mark.parametrize("managed", [0, PIECE], ids=["plain", "beside managed memory"])
def test_a_neighbour_that_moves_the_cards_count_during_a_load_changes_no_limit(
    node, nvml, change, managed
):
    def load_beside_neighbour(program):
        def let_neighbour_act():
            os.write(os.open(go, os.O_WRONLY), b".")
            os.read(os.open(done, os.O_RDONLY), 1)

        if managed:
            routes.managed(program.driver, managed)
        while_loading(program, let_neighbour_act)
        sizes = (ROOM - managed - PIECE + PAGE, ROOM - managed - PIECE)
        return [routes.fill(program.driver, routes.linear, size, 0).granted for size in sizes]

    def act(program):
        free = routes.linear(program.driver, GIB) if change < 0 else None
        os.read(os.open(go, os.O_RDONLY), 1)
        free() if free else routes.linear(program.driver, GIB)
        os.write(os.open(done, os.O_WRONLY), b".")

    go, done = node.directory / "go", node.directory / "done"
    os.mkfifo(go)
    os.mkfifo(done)
    process = nvml.open(nvml.tenant(memory=CAP))
    node.unlimited().open().begin(act)
    assert eventually(lambda: node.memory() == 2 * CONTEXT - min(change, 0))
    assert process.run(load_beside_neighbour) == [0, ROOM - managed - PIECE]


def test_a_sibling_that_is_stopped_with_a_measurement_owed_holds_up_no_refusal_for_ever(node, nvml):
    guest = nvml.tenant(memory=CAP)
    owner, sibling = nvml.open(guest), nvml.open(guest)
    owner.run(load)
    owner.free_and_total()
    owner.run(unload)
    node.stop(owner)
    assert sibling.run(be_refused) == {OUT_OF_MEMORY}  # 200 full waits would outlast our patience
    os.kill(owner.pid, signal.SIGCONT)
    assert eventually(lambda: room_is(sibling, ROOM - CONTEXT))


def test_loads_and_releases_that_fit_never_ask_the_manager_to_hurry(node):
    def work(program):
        for step in (load, unload, export, release, export_and_map, unmap, update_graph) * 5:
            step(program)

    guest = node.tenant(memory=8 * GIB, managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    before = len(awaited(manager))
    process.run(work)
    assert eventually(lambda: guest.books() == CONTEXT)
    assert len(awaited(manager)) == before == 1


def test_a_loop_of_looks_or_refusals_waits_for_the_manager_at_its_start_alone(node):
    def look_often(program):
        load(program)
        return {update_graph(program) or program.driver.free_and_total() for _ in range(200)}

    guest = node.tenant(memory=CAP, managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    assert process.run(look_often) == {(ROOM - PIECE, CAP)}
    assert len(awaited(manager)) <= 2  # with the context's
    process.get("cuMemAlloc_v2", PAGE)
    assert process.run(be_refused) == {OUT_OF_MEMORY}
    assert len(awaited(manager)) <= 3


def test_a_small_allocation_into_a_charged_page_at_the_cap_asks_the_manager_nothing(node):
    guest = node.tenant(memory=CONTEXT + PAGE, managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    for _ in range(10):
        process.get("cuMemAlloc_v2", 4096)
    assert len(awaited(manager)) == 1


@pytest.mark.parametrize("fate", ["silent", "dead"])
def test_with_the_manager_gone_no_guess_stays_charged(node, fate):
    guest = node.tenant(memory=CAP, managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    manager.answers = False
    for step in (load, unload, export, release):
        process.run(step)
    if fate == "dead":
        manager.die()
    assert room_is(process, ROOM)
    assert process.run(be_refused) == {OUT_OF_MEMORY}


def test_a_figure_that_leaves_out_what_only_a_descriptor_keeps_refunds_nothing(node):
    guest = node.tenant(memory=CAP, managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    properties = routes.allocation_properties(0, AS_DESCRIPTOR).raw
    handle = process.get("cuMemCreate", PIECE, properties, 0)
    process.get("cuMemExportToShareableHandle", handle, AS_DESCRIPTOR, 0)
    process.call("cuMemRelease", handle)
    manager.left_out = PIECE
    for _ in range(2):
        assert room_is(process, ROOM - PIECE)
