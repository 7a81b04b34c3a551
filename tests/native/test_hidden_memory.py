"""What the driver takes by itself, and the report socket through which a container learns of it."""

import os
import time

import pytest

from tests.native.checks import CONTEXT, code_of, fits, room_is
from tests.native.measuring import PlayedManager
from tests.waiting import eventually
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import OUT_OF_MEMORY
from vcuda.selftest import routes
from vcuda.tenants.messages import Kind, Message, encode_message

BIG_MODULE = f".global .b8 table[{298 * MIB}];".encode()
DEEP_STACK = b".local .b8 stack[4096];"
ESTIMATE = 352 * MIB  # for 80 multiprocessors


def launch_with_deep_stack(process):
    function = process.get("cuModuleGetFunction", process.get("cuModuleLoadData", DEEP_STACK), b"f")
    process.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)


@pytest.mark.parametrize("managed", [False, True], ids=["own NVML", "manager"])
def test_a_context_and_a_module_count_against_the_cap(node, managed):
    guest = node.tenant(managed=managed)
    if managed:
        PlayedManager(node, guest)
    process = guest.open()
    module = process.get("cuModuleLoadData", BIG_MODULE)
    assert process.free_and_total() == (424 * MIB, GIB)
    assert room_is(process, 424 * MIB)
    process.call("cuModuleUnload", module)
    assert eventually(lambda: guest.books() == CONTEXT)


def test_stacks_that_grow_inside_a_launch_are_charged_and_then_block_allocations(node):
    guest = node.tenant(memory=600 * MIB)
    process = guest.open()
    launch_with_deep_stack(process)
    assert node.memory() > 600 * MIB
    assert eventually(lambda: guest.books() == node.memory())
    assert not fits(process, 1)
    assert process.free_and_total() == (0, 600 * MIB)


@pytest.mark.parametrize("size", [4096, MIB + 4096])
def test_an_overestimate_is_refunded_once_and_not_again_at_the_free(make_node, size):
    def fill_free_and_fill(program):
        first = routes.fill(program.driver, routes.linear, size, 2000 * size)
        first.release(program.driver)
        return first.granted, routes.fill(program.driver, routes.linear, 2 * MIB, 2 * GIB).granted

    node = make_node(exact_bytes=True)
    small, large = node.tenant().open().run(fill_free_and_fill)
    assert small > min(2000 * size, GIB - CONTEXT - 2 * MIB)
    assert large == GIB - CONTEXT


def test_the_manager_can_report_growth_unasked(node):
    guest = node.tenant(managed=True)
    manager = PlayedManager(node, guest)
    launch_with_deep_stack(guest.open())
    assert eventually(lambda: manager.measure() or guest.books() == node.memory())


@pytest.mark.parametrize("model", [{"local_pids": True}, {"nvml_error": 999}])
def test_with_no_proven_figure_a_context_is_charged_the_estimate(make_node, model):
    node = make_node(**model)
    guest = node.tenant()
    # In another PID namespace than the node's, as in a container.
    node.simulator._node.pid_namespace += 1
    assert room_is(guest.open(), GIB - ESTIMATE)


def test_a_context_dearer_than_the_estimate_is_refused_if_it_does_not_fit(make_node):
    node = make_node(context_bytes=620 * MIB)
    guest = node.tenant(memory=512 * MIB)
    process = guest.start()
    for _ in range(2):
        with pytest.raises(Exception, match=f"Retain returned CUDA error {OUT_OF_MEMORY}"):
            process.open()
        assert guest.books() == node.memory() == 0


def test_the_manager_hears_hello_usage_and_what_was_refused(node):
    guest = node.tenant(managed=True)
    manager = PlayedManager(node, guest)
    process = guest.open()
    process.get("cuMemAlloc_v2", 100 * MIB)
    assert code_of(process, "cuMemAlloc_v2", GIB) == OUT_OF_MEMORY
    refusal = Message(Kind.REFUSAL, asked=GIB, used=CONTEXT + 100 * MIB, allowed=GIB)
    assert eventually(lambda: manager.of_kind(Kind.REFUSAL)) == [refusal]
    assert eventually(lambda: manager.of_kind(Kind.USAGE)[-1].used == CONTEXT + 100 * MIB)
    assert manager.heard[0].kind == Kind.HELLO


def test_a_storm_of_refusals_is_counted_whole_and_reported_sparingly(node):
    guest = node.tenant(managed=True)
    manager, process, start = PlayedManager(node, guest), guest.open(), time.monotonic()
    process.run(lambda p: [p.driver.function("cuMemAlloc_v2")(bytes(8), GIB) for _ in range(2000)])
    assert guest.tenant.usage()[0].refusals == 2000
    assert len(eventually(lambda: manager.of_kind(Kind.REFUSAL))) <= 2 + 10 * (
        time.monotonic() - start
    )


def test_a_silent_dead_or_babbling_manager_changes_no_limit(node):
    guest = node.tenant(managed=True)
    silent = PlayedManager(node, guest, answers=False)
    process = guest.open()
    assert room_is(process, GIB - ESTIMATE)
    for garbage in (b"x", os.urandom(40), bytes(4000), encode_message(Message(Kind.MEASURED, 99))):
        silent.link.send(garbage)
    silent.die()
    assert room_is(process, GIB - ESTIMATE)
    successor = PlayedManager(node, guest)
    assert eventually(lambda: guest.books() == CONTEXT)
    assert successor.heard[0].kind == Kind.HELLO
