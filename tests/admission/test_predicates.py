"""Tencent's filter-only verb."""

import time

import pytest

from tests.fakes.apiserver import StatusError
from tests.fakes.objects import (
    ASSIGNED,
    CARDS_0,
    PREDICATE_NODE,
    PREDICATE_TIME,
    cards,
    container,
    node,
    placed_pod,
    pod,
)


@pytest.fixture
def scheduler(api, start):
    api.put("nodes", node("a", cards(16, 16), published=False))
    api.put("nodes", node("b", cards(16, 16), published=False))
    api.put("nodes", node("plain", ()))
    return start()


def predicates(scheduler, manifest, *nodes):
    return scheduler.offer(manifest, *nodes, verb="predicates")


def annotations(api, name):
    return api.get("pods", name)["metadata"]["annotations"]


def test_one_node_passes_and_the_four_annotations_are_written(api, scheduler):
    api.put("pods", placed_pod("there", 40, 10, "b", 1))
    scheduler.await_booked("b", {1: (40, 10)})
    vcuda = api.put("pods", pod("vcuda", 50, 30))
    before = time.time_ns()
    nodes = api.all("nodes")
    reply = scheduler.call("predicates", {"Pod": vcuda, "Nodes": {"items": nodes}})
    assert reply["Nodes"]["items"] == [nodes[1]]
    assert reply["NodeNames"] is None
    assert "has already been matched to another node" in reply["FailedNodes"]["a"]
    written = annotations(api, "vcuda")
    assert before <= int(written.pop(PREDICATE_TIME)) <= time.time_ns()
    assert written == {CARDS_0: "1", PREDICATE_NODE: "b", ASSIGNED: "false"}


def test_keys_number_all_containers_but_only_gpu_ones_get_one(api, scheduler):
    containers = [container(name="web"), container(200, name="train")]
    predicates(scheduler, api.put("pods", pod("p", containers=containers)))
    assert CARDS_0 not in annotations(api, "p")
    assert annotations(api, "p")["tencent.com/predicate-gpu-idx-1"] == "0,1"


def test_a_pod_without_a_gpu_passes_untouched(api, scheduler):
    nodes = [one | {"unheard-of": [1.5, None]} for one in api.all("nodes")]
    reply = scheduler.call("predicates", {"pod": pod("web"), "nodes": {"items": nodes}})
    assert reply == {"Nodes": {"items": nodes}, "NodeNames": None, "FailedNodes": {}, "Error": ""}
    assert api.writes == []


def test_a_repeat_replaces_the_first_choice_even_from_a_stale_copy(api, scheduler):
    stale = api.put("pods", pod("p", 60, 8))
    assert predicates(scheduler, stale, "a")["NodeNames"] == ["a"]
    assert predicates(scheduler, stale, "b")["NodeNames"] == ["b"]
    assert annotations(api, "p")[PREDICATE_NODE] == "b"
    assert (scheduler.booked("a"), scheduler.booked("b")) == ({}, {0: (60, 8)})


def test_a_node_without_cards_says_so(api, scheduler):
    reply = predicates(scheduler, api.put("pods", pod("p", 10, 1)), "plain")
    assert (reply["NodeNames"], reply["FailedNodes"]) == ([], {"plain": "no GPU device"})


def test_a_node_without_room_gives_upstreams_reason_and_ours(api, scheduler):
    wide = api.put("pods", pod("p", 300))
    upstreams = f"pod {wide['metadata']['uid']} does not match with this node"
    assert predicates(scheduler, wide, "a")["FailedNodes"]["a"].startswith(f"{upstreams}: needs 3")


def test_a_failed_patch_is_an_error_and_holds_nothing(api, scheduler):
    def forbid(method, _path):
        if method == "PATCH":
            raise StatusError(403, "pods is forbidden")

    api.before = forbid
    reply = predicates(scheduler, api.put("pods", pod("p", 10, 1)), "a")
    assert reply["Error"].startswith("update pod annotation failed")
    assert "pods is forbidden" in reply["Error"]
    assert scheduler.booked("a") == {}


def test_the_record_of_a_pod_bound_meanwhile_is_left_alone(api, scheduler):
    stale = api.put("pods", pod("p", 10, 1))
    predicates(scheduler, stale, "a")
    api.hold_events()
    api.patch("pods", "p", {"spec": {"nodeName": "a"}})
    assert "already bound to a" in predicates(scheduler, stale, "b")["Error"]
    assert annotations(api, "p")[PREDICATE_NODE] == "a"
    assert scheduler.booked("a") == {0: (10, 1)}


def test_a_restarted_extender_honours_a_recorded_choice_until_it_lapses(api, scheduler, start):
    predicates(scheduler, api.put("pods", pod("p", 200)), "a")
    restarted = start()
    assert restarted.booked("a") == {0: (100, 64), 1: (100, 64)}
    restarted.clock.skipped = 61
    restarted.replica.upkeep()
    assert restarted.booked("a") == {}


def test_annotations_of_its_own_never_win_a_pod_a_full_card(api, scheduler):
    api.put("pods", placed_pod("there", 200, 0, "a", "0,1"))
    forged = {CARDS_0: "0", PREDICATE_NODE: "a", PREDICATE_TIME: str(time.time_ns())}
    forger = api.put("pods", pod("forger", 50, 4, annotations=forged))
    api.put("pods", placed_pod("marker", 1, 1, "b", 0))
    scheduler.await_booked("b", {0: (1, 1)})
    assert scheduler.booked("a") == {0: (100, 64), 1: (100, 64)}
    assert scheduler.bind(forger, "a").startswith("a has no room")
    assert predicates(scheduler, forger, "a")["NodeNames"] == []
    assert predicates(scheduler, forger)["NodeNames"] == ["b"]


def test_a_claim_dated_in_the_future_holds_nothing(api, start):
    api.put("nodes", node("a", cards(16)))
    forged = {CARDS_0: "0", PREDICATE_NODE: "a", PREDICATE_TIME: str(2 * time.time_ns())}
    api.put("pods", pod("squatter", 100, annotations=forged))
    assert start().booked("a") == {}
