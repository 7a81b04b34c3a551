"""Shares when processes come, go and freeze, the driver stalls, and limits change."""

import dataclasses
import os

import pytest

from tests.compatibility.test_turn_page import HOLDING, LAYOUT, Slot
from tests.native.rig import CHECKED
from tests.slicing import programs
from tests.slicing.promises import LONGEST_IDLE, POINTS, SECONDS, watch_idle
from vcuda.replay import shapes
from vcuda.replay.programs import MS, SECOND, US, from_launches
from vcuda.replay.shapes import flood
from vcuda.replay.virtual import VirtualNode
from vcuda.simulator.node import Model
from vcuda.tenants.pages import ComputePolicy


@pytest.fixture
def node():
    with VirtualNode(Model(), cards=2) as made:
        yield made


def started(node, core, *threads, limit=None, **options):
    guest = node.admit(core, limit, library=CHECKED)
    node.start(guest, *threads, **options)
    return guest


def shares(node, guests, seconds=20, card=0):
    before = node.simulator.last_counts()[card]
    node.run(seconds)
    return [node.busy_since(before, guest) for guest in guests]


def about(*wanted):
    return pytest.approx(wanted, abs=POINTS)


def run_until_it_has_the_card(node, guest):
    for _ in range(1000):
        if shares(node, [guest], 0.003)[0] > 90:
            return
    pytest.fail("it never ran")


def test_one_share_covers_all_of_a_containers_processes_and_threads(node):
    guest = started(node, 30, flood(200 * US), programs.alternating(100 * US), flood(3 * MS))
    for _ in range(3):
        node.start(guest, flood())
    assert shares(node, [guest]) == about(30)
    assert all(process.busy_ns for process in node.simulator.last_counts()[0].processes)


def vision():
    return from_launches(programs.record_like(programs.OUTLINES["vision"]), Model())


def test_no_process_is_starved_by_others_of_its_container(node):
    guest, _ = started(node, 30, vision()), started(node, 70, flood())
    for _ in range(3):
        node.start(guest, vision())
    node.run(5)
    passes = [playback.passes() for playback in guest.playbacks]
    assert min(passes) > 0.8 * max(passes)


def test_light_threads_whose_kernels_meet_are_not_charged_for_each_other(node):
    threads = [programs.on_own_stream(vision(), stream) for stream in (1, 2)]
    guest, _ = started(node, 20, *threads), started(node, 70, flood())
    assert 17 < shares(node, [guest], 10)[0] < 20  # it pays for its switches too


@pytest.mark.parametrize("first", [flood(500 * US), programs.behind_callbacks(40 * MS, 100 * US)])
def test_each_card_is_held_separately(node, first):
    guest = started(node, 20, first, programs.launch_and_wait(5 * MS), devices=(0, 1))
    assert shares(node, [guest], card=1) == about(20)
    assert 0 < shares(node, [guest], card=0)[0] < 20 + POINTS


def test_a_running_tenant_follows_its_limit_and_the_policy(node):
    guest = started(node, 30, flood(300 * US))
    for policy, limit, share in [
        (ComputePolicy.TURNS, 70, 70),
        (ComputePolicy.TURNS, 15, 15),
        (ComputePolicy.OFF, 15, 100),
        (ComputePolicy.CAP, 30, 30),
    ]:
        quota = guest.tenant.quota()
        cards = tuple(dataclasses.replace(card, core_limit=limit) for card in quota.cards)
        guest.tenant.write_quota(dataclasses.replace(quota, cards=cards, policy=policy))
        node.run(1)
        assert shares(node, [guest], 10) == about(share)


def test_a_whole_share_is_not_sliced(node):
    guest = started(node, 100, flood())
    assert shares(node, [guest], 1) == about(100)
    assert guest.tenant.usage()[0].throttled_ns == 0


def test_an_owner_that_arrives_beside_a_burster_has_its_share_at_once(node):
    started(node, 30, flood(), limit=100)
    node.run(5)
    assert shares(node, [started(node, 50, flood())], 0.5)[0] >= 50 - POINTS


@pytest.mark.parametrize("fate", ["kill", "stop"])
@pytest.mark.parametrize("holding", [False, True], ids=["waiting", "holding"])
def test_a_neighbour_that_is_gone_loses_its_place(node, fate, holding):
    survivor, victim = started(node, 50, flood()), started(node, 50, flood())
    node.run(1)
    run_until_it_has_the_card(node, victim if holding else survivor)
    getattr(node, fate)(victim.pids[0])
    assert watch_idle(node, [survivor], 1, step=0.001) <= LONGEST_IDLE
    assert shares(node, [survivor]) == about(50)


def test_a_neighbour_that_keeps_freezing_costs_no_share(node):
    """As a CPU limit would do it."""
    frozen, neighbour = started(node, 30, flood()), started(node, 30, flood())
    before = node.simulator.last_counts()[0]
    for _ in range(10 * SECONDS):
        for change in (node.stop, node.resume):
            change(frozen.pids[0])
            node.run(0.05)
    assert [node.busy_since(before, neighbour)] == about(30)
    assert 0.95 * 30 <= node.busy_since(before, frozen) <= 30 + POINTS


def test_processes_that_are_killed_in_mid_kernel_have_paid_for_it(node):
    guest, before = node.admit(30, library=CHECKED), node.simulator.last_counts()[0]
    for _ in range(60):
        pid = node.start(guest, flood(80 * MS))
        while not shares(node, [guest], 0.01)[0]:
            pass
        node.run(0.06)
        node.kill(pid)
    assert [node.busy_since(before, guest)] == about(30)


def test_compiling_at_a_first_launch_is_not_charged_and_keeps_no_turn(node):
    neighbour = started(node, 50, flood())
    node.run(1)
    node.simulator.configure(load_ns=SECOND)
    compiling = started(node, 20, [*(shapes.kernel(MS, what) for what in range(3)), shapes.WAIT])
    assert watch_idle(node, [neighbour], 3.2, step=0.005) <= LONGEST_IDLE
    assert compiling.playbacks[0].passes() > 1
    (ran,) = (
        process.busy_ns
        for process in node.simulator.last_counts()[0].processes
        if process.pid in compiling.pids
    )
    assert compiling.tenant.usage()[0].busy_ns == pytest.approx(ran, abs=20 * MS)


def test_a_holder_keeps_its_turn_while_the_driver_keeps_it_waiting(node):
    holder, _ = started(node, 50, flood(190 * MS)), started(node, 50, flood())
    node.run(5)
    run_until_it_has_the_card(node, _)
    run_until_it_has_the_card(node, holder)
    node.simulator.configure(query_ns=150 * MS)  # with the driver's lock held
    assert shares(node, [holder], 0.14) == about(100)


def test_a_page_that_names_a_holder_for_ever_stops_nobody_for_long(node):
    guest, before = started(node, 50, flood()), node.simulator.last_counts()[0]
    with (guest.tenant.shared / "turn0").open("r+b", buffering=0) as page:
        for _ in range(100):
            now = node.simulator.last_pause(0)[1]
            claim = Slot(state=HOLDING, since=now, expires_at=now + 150 * MS)
            os.pwrite(page.fileno(), claim.encode(), 5 * LAYOUT.size)
            node.run(0.1)
    assert 25 < node.busy_since(before, guest) < 50 + POINTS


def test_with_no_turn_page_a_share_is_still_a_ceiling(node):
    guest = node.admit(30, library=CHECKED)
    (guest.tenant.shared / "turn0").unlink()
    node.start(guest, flood())
    assert shares(node, [guest]) == about(30)
