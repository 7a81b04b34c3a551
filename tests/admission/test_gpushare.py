"""`/gpushare-scheduler/*`, and pods of both dialects on one set of cache."""

import time

import pytest

from tests.fakes.apiserver import StatusError
from tests.fakes.objects import (
    GPU_COUNT,
    GPU_MEM,
    IDX,
    cards,
    container,
    node,
    placed_pod,
    pod,
    share,
    share_node,
    share_pod,
    withdrawal,
)
from tests.waiting import eventually
from vcuda.common.sizes import MIB
from vcuda.model.cards import Card


@pytest.fixture
def gpushare(start):
    def started():
        scheduler = start()
        scheduler.prefix = "/gpushare-scheduler"
        return scheduler

    return started


@pytest.mark.parametrize("form", ["Nodes", "NodeNames"])
def test_filter_passes_every_node_that_fits_in_both_forms_and_writes_nothing(api, gpushare, form):
    for name, sizes in {"a": (16,), "b": (8, 16), "small": (8, 8)}.items():
        api.put("nodes", share_node(name, cards(*sizes)))
    api.put("nodes", node("tencent-only", cards(16)))
    nodes = api.all("nodes")
    offered = {"items": nodes} if form == "Nodes" else [one["metadata"]["name"] for one in nodes]
    reply = gpushare().call("filter", {"Pod": share_pod("p", 9), form: offered})
    assert sorted(reply["NodeNames"]) == ["a", "b"]
    assert sorted(one["metadata"]["name"] for one in reply["Nodes"]["items"]) == ["a", "b"]
    assert reply["FailedNodes"] == {
        "small": "Insufficient GPU Memory in one device",
        "tencent-only": "The node tencent-only is not for GPU share, need skip",
    }
    assert api.writes == []


@pytest.mark.parametrize("published", [True, False], ids=["our node", "upstream's node"])
def test_bind_records_the_five_annotations(api, gpushare, published):
    api.put("nodes", share_node("a", cards(15, 15), published=published))
    api.put("pods", share_pod("there", 10, "a", 1))
    before = time.time_ns()
    assert gpushare().schedule(share_pod("p", 4)) == ("a", "1")
    written = api.get("pods", "p")["metadata"]["annotations"]
    assert before <= int(written.pop("ALIYUN_COM_GPU_MEM_ASSUME_TIME")) <= time.time_ns()
    assert written == {
        IDX: "1",
        "ALIYUN_COM_GPU_MEM_POD": "4",
        "ALIYUN_COM_GPU_MEM_DEV": "15",
        "ALIYUN_COM_GPU_MEM_ASSIGNED": "false",
    }


def test_a_failed_bind_says_why_where_the_scheduler_reads_it(api, gpushare):
    api.put("nodes", share_node("a", cards(8, 8)))
    error = gpushare().bind(api.put("pods", share_pod("p", 9)), "a")
    assert error.startswith("a has no room any more: needs 9 GiB on one card")


def test_containers_share_one_card_and_book_their_peak(api, gpushare):
    api.put("nodes", share_node("a", cards(4, 4)))
    api.put("pods", share_pod("there", 2, "a", 0))
    shape = {"containers": [share(1, "x"), share(2, "y")], "initContainers": [share(2, "init")]}
    scheduler = gpushare()
    assert scheduler.schedule(pod("p", **shape)) == ("a", "1")
    assert api.get("pods", "p")["metadata"]["annotations"]["ALIYUN_COM_GPU_MEM_POD"] == "3"
    assert gpushare().booked("a") == {0: (1, 8), 1: (2, 12)}
    # Its containers would fit what is left, but on two cards.
    assert scheduler.schedule(pod("q", **shape)) is None


def test_a_pod_that_asks_only_in_an_init_container_is_placed(api, gpushare):
    api.put("nodes", share_node("a", cards(4)))
    assert gpushare().schedule(pod("p", initContainers=[share(3, "init")])) == ("a", "0")
    assert gpushare().booked("a") == {0: (1, 12)}


@pytest.mark.parametrize(("sizes", "card"), [((12, 16), "1"), ((16, 12), "0")])
def test_cards_of_different_sizes_count_as_they_are(api, gpushare, sizes, card):
    api.put("nodes", share_node("a", cards(*sizes)))
    assert gpushare().schedule(share_pod("p", 14)) == ("a", card)


@pytest.mark.parametrize("published", [True, False])
def test_each_node_counts_in_its_own_unit(api, gpushare, published):
    tesla = (Card(minor=0, size=16276 * MIB),)
    api.put("nodes", share_node("gib", tesla, published=published))
    api.put("nodes", share_node("mib", tesla, unit=MIB, published=published))
    scheduler = gpushare()
    assert scheduler.schedule(share_pod("sample-4", 16276)) == ("mib", "0")
    written = api.get("pods", "sample-4")["metadata"]["annotations"]
    assert written["ALIYUN_COM_GPU_MEM_POD"] == written["ALIYUN_COM_GPU_MEM_DEV"] == "16276"
    assert gpushare().schedule(share_pod("too-much", 16)) is None
    assert gpushare().schedule(share_pod("all", 15)) == ("gib", "0")


def test_a_card_of_many_gib_is_not_taken_for_mib(api, gpushare):
    api.put("nodes", share_node("a", cards(180), published=False))
    scheduler = gpushare()
    scheduler.schedule(share_pod("p", 100))
    assert scheduler.booked("a") == {0: (1, 400)}


def test_both_dialects_draw_on_the_same_card(api, start, gpushare):
    api.put("nodes", share_node("a", cards(16)))
    assert start().schedule(pod("tencent", 50, 40)) == ("a", "0")
    scheduler = gpushare()
    assert scheduler.schedule(share_pod("too-much", 7)) is None
    assert scheduler.schedule(share_pod("fits", 5)) == ("a", "0")
    scheduler.prefix = "/scheduler"
    assert scheduler.schedule(pod("core-left-is-49", 50, 1)) is None
    assert scheduler.schedule(pod("memory-left-is-4", 49, 5)) is None
    assert scheduler.schedule(share_pod("any-route-will-do", 1)) == ("a", "0")


def test_one_pod_may_not_speak_both(api, gpushare):
    api.put("nodes", share_node("a", cards(16)))
    reply = gpushare().offer(pod("p", containers=[share(1, "x"), container(10, 1, "y")]))
    assert "use one of them" in reply["FailedNodes"]["a"]


def test_a_choice_recorded_by_predicates_survives_a_restart(api, start):
    api.put("nodes", share_node("a", cards(16)))
    start().offer(api.put("pods", share_pod("p", 9)), verb="predicates")
    assert start().booked("a") == {0: (1, 36)}


def test_a_pod_bound_with_no_extender_counts_where_its_node_will_put_it(api, gpushare):
    api.put("nodes", share_node("a", cards(4, 4)))
    for name in "pq":
        api.put("pods", share_pod(name, 3, "a"))
    assert gpushare().booked("a") == {0: (1, 12), 1: (1, 12)}


def test_pods_stay_counted_while_kubelet_zeroes_the_node(api, gpushare):
    restored = share_node("a", cards(11, 11), published=False)
    api.put("nodes", restored)
    api.patch("nodes", "a", {"status": {"capacity": {GPU_MEM: "0", GPU_COUNT: "0"}}})
    for name, units, card in (("p", 9, 0), ("over", 9, 0), ("q", 10, 1)):
        api.put("pods", share_pod(name, units, "a", card))
    scheduler = gpushare()
    assert scheduler.schedule(share_pod("early", 1)) is None
    api.put("nodes", restored)
    scheduler.await_booked("a", {0: (2, 72), 1: (1, 40)})
    assert scheduler.schedule(share_pod("last", 1)) == ("a", "1")
    assert scheduler.schedule(share_pod("none-left", 1)) is None


def test_the_configmap_withdraws_cards_from_both_dialects(api, start):
    api.put("nodes", share_node("a", cards(16, 16, 16)))
    api.put("configmaps", withdrawal("a", "0, 2"))
    scheduler = start()

    def health():
        return [card.healthy for card in scheduler.replica.cache.states()["a"].cards]

    assert scheduler.schedule(share_pod("p", 1)) == ("a", "1")
    assert scheduler.schedule(pod("whole", 100)) is None
    api.put("configmaps", withdrawal("a", "2"))
    eventually(lambda: health() == [True, True, False])
    api.delete("configmaps", "unhealthy-gpu-a", "kube-system")
    eventually(lambda: all(health()))


def test_an_account_that_may_not_read_configmaps_still_places(api, start, caplog):
    def forbid(_method, path):
        if path.endswith("/configmaps"):
            raise StatusError(403, "configmaps is forbidden")

    api.before = forbid
    api.put("nodes", node("a", cards(16)))
    assert start().schedule(pod("p", 100)) == ("a", "0")
    assert caplog.text.count("configmaps is forbidden") == 1


def test_inspect_shows_both_dialects_and_no_mere_reservation(api, gpushare):
    api.put("nodes", share_node("a", cards(16, 16)))
    api.put("nodes", node("tencent-only", cards(16)))
    api.put("pods", share_pod("shared", 5, "a", 1))
    api.put("pods", placed_pod("sliced", 20, 6, "a", 1))
    scheduler = gpushare()
    scheduler.offer(share_pod("only-filtered", 3))
    pods = [
        {"name": "shared", "namespace": "default", "usedGPU": 5},
        {"name": "sliced", "namespace": "default", "usedGPU": 2},
    ]
    devices = [
        {"id": 0, "totalGPU": 16, "usedGPU": 0, "pods": []},
        {"id": 1, "totalGPU": 16, "usedGPU": 7, "pods": pods},
    ]
    expected = {"nodes": [{"name": "a", "totalGPU": 32, "usedGPU": 7, "devs": devices}]}
    assert scheduler.get("/gpushare-scheduler/inspect").json() == expected
    assert scheduler.get("/gpushare-scheduler/inspect/a").json() == expected
    assert "unknown" in scheduler.get("/gpushare-scheduler/inspect/unknown").json()["error"]
