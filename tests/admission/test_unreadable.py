"""No pod, node or ConfigMap stalls the extender, and none makes a busy card look free."""

import json
import uuid

import pytest

from admission.verbs.webhook import Webhook
from tests.fakes import objects, odd
from tests.fakes.objects import CORE, MEMORY, as_pod, cards, node, placed_pod, pod, withdrawal
from tests.fakes.odd import CORE_LIMIT, TRAP
from tests.waiting import eventually
from vcuda.dialects import tencent
from vcuda.model.requests import InvalidRequestError

ITS_OWN = {1: (60, 4)}
EVERY_CARD = {0: (100, 64), 1: (100, 64)}


def annotation(key, value=TRAP):
    return lambda one: one["metadata"]["annotations"].update({key: value})


def limit(key, value=TRAP):
    return lambda one: one["spec"]["containers"][0]["resources"]["limits"].update({key: value})


SPOILT_PODS = {
    "a control character": (annotation(CORE_LIMIT, "80\x1c"), ITS_OWN),
    "resized beyond any quantity": (limit("cpu", "1e30"), ITS_OWN),
    "an undecodable priority": (lambda one: one["spec"].update(priority="high"), ITS_OWN),
    "an undecodable limit": (limit(CORE, [60]), EVERY_CARD),
    "undecodable containers": (lambda one: one["spec"].update(containers={}), EVERY_CARD),
    **{key: (annotation(key), ITS_OWN) for key in (*odd.WISHES, objects.PREDICATE_TIME)},
    **{key: (annotation(key), EVERY_CARD) for key in (objects.CARDS_0, odd.INIT_CARDS)},
    **{key: (limit(key), ITS_OWN) for key in ("cpu", "memory")},
    **{key: (limit(key), EVERY_CARD) for key in (CORE, MEMORY, objects.GPU_MEM)},
}


@pytest.fixture(autouse=True)
def two_nodes(api, monkeypatch):
    odd.lay_traps(monkeypatch.setattr)
    api.put("nodes", node("a", cards(16, 16)))
    api.put("nodes", node("b", cards(16)))


@pytest.mark.parametrize("case", SPOILT_PODS)
def test_a_spoilt_pod_is_named_counted_and_passed_over(api, start, caplog, case):
    spoil, booked = SPOILT_PODS[case]

    def put(prefix):
        bound, waiting = placed_pod(f"{prefix}-bound", 60, 4, "a", 1), pod(prefix, 60, 4)
        waiting["metadata"]["annotations"] = odd.every_annotation("elsewhere")
        waiting["status"]["conditions"] = [{"reason": "Unschedulable"}]
        for one in (bound, waiting):
            spoil(one)
            api.put("pods", one)

    put("listed")
    scheduler = start()
    assert scheduler.booked("a") == booked
    api.delete("pods", "listed-bound")
    scheduler.await_booked("a", {})
    put("watched")
    scheduler.await_booked("a", booked)
    scheduler.replica.upkeep()

    places = {scheduler.schedule(pod(f"next-{n}", 70, 4)) for n in range(3)}
    assert places == {("b", "0"), None} | ({("a", "0")} if booked is ITS_OWN else set())
    suffix = "" if case == objects.PREDICATE_TIME else "-bound"  # read only until a pod is bound
    for name in ("listed", "watched"):
        assert f"pod default/{name}{suffix} " in caplog.text
    assert "listing again" not in caplog.text and "\x1b[2J" not in "".join(caplog.messages)


def test_an_undecodable_field_on_a_pod_without_a_gpu_takes_no_card(api, start):
    api.put("pods", pod("agent", nodeName="b", priority="high"))
    api.delete("nodes", "a")
    assert start().schedule(pod("next", 100)) == ("b", "0")


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"annotations": {"vcuda.io/cards": TRAP}}},
        {"metadata": {"annotations": {"vcuda.io/cards": {"version": 1}}}},
        {"status": {"allocatable": {"cpu": TRAP}}},
        {"status": {"capacity": {objects.GPU_MEM: TRAP}}},
        {"status": {"capacity": "all of it"}},
    ],
)
def test_a_spoilt_node_takes_no_pods_until_it_is_mended(api, start, caplog, change):
    api.patch("nodes", "a", change)
    scheduler = start()
    assert [scheduler.schedule(pod(f"p{n}", 100)) for n in range(2)] == [("b", "0"), None]
    assert "node a takes no GPU pods" in caplog.text
    api.put("nodes", node("a", cards(16)))
    assert eventually(lambda: scheduler.schedule(pod("next", 100))) == ("a", "0")


@pytest.mark.parametrize("minors", [TRAP, [0]])
def test_an_unreadable_withdrawal_withdraws_its_whole_node(api, start, caplog, minors):
    spoilt = withdrawal("a", minors)
    spoilt["metadata"]["uid"] = str(uuid.uuid4())  # each object's problem is logged only once
    api.put("configmaps", spoilt)
    scheduler = start()
    assert [scheduler.schedule(pod(f"p{n}", 100)) for n in range(2)] == [("b", "0"), None]
    assert "configmap kube-system/unhealthy-gpu-a " in caplog.text


def test_one_deeply_nested_node_does_not_fail_the_call_that_offers_it(api, start):
    nodes = [{"metadata": {"name": "a", "managedFields": "HERE"}}, {"metadata": {"name": "b"}}]
    body = json.dumps({"Pod": api.put("pods", pod("p", 200)), "Nodes": {"items": nodes}})
    reply = start().post("filter", body.replace('"HERE"', "[" * 9990 + "]" * 9990).encode()).json()
    assert [one["metadata"]["name"] for one in reply["Nodes"]["items"]] == ["a"]


def test_a_pod_whose_reader_raises_is_admitted_with_a_warning_and_not_placed(start, monkeypatch):
    monkeypatch.setattr(tencent, "core_limit", lambda pod: 1 // 0)
    asked = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod("p", 10, 1)}
    review = Webhook("ours", lambda _: None).review(json.dumps({"request": asked}).encode())
    said = "pod default/p cannot be read (ZeroDivisionError at test_unreadable.py:"
    assert review["response"]["allowed"] and review["response"]["warnings"][0].startswith(said)
    reply = start().offer(asked["object"])
    assert reply["NodeNames"] == [] and reply["FailedAndUnresolvableNodes"]["a"].startswith(said)


def test_only_white_space_may_surround_a_core_limit():
    """What Python's int() takes for white space, which is what has always been accepted."""
    one, accepted = as_pod(pod("p")), []
    for character in map(chr, range(0x10000)):  # there is none beyond
        one.metadata.annotations[CORE_LIMIT] = f"{character}80{character}"
        try:
            accepted += [character] * (tencent.core_limit(one) == 80)
        except InvalidRequestError:
            continue
    assert len(accepted) == 25 and all(int(f"{space}80{space}") == 80 for space in accepted)
