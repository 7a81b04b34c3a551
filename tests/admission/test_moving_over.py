"""Nodes still under upstream's daemons, and pods that upstream's extenders placed."""

import pytest

from tests.fakes.objects import (
    ASSIGNED,
    CARDS_0,
    IDX,
    PREDICATE_NODE,
    PREDICATE_TIME,
    cards,
    container,
    node,
    placed_pod,
    pod,
    share,
    share_node,
    share_pod,
)
from tests.waiting import eventually
from vcuda.common.sizes import GIB
from vcuda.placement import POLICY_NAMES


def test_pods_that_upstream_placed_are_counted(api, start):
    api.put("nodes", node("tencent", cards(16, 16, 16), published=False))
    api.put("nodes", share_node("aliyun", cards(15, 15), published=False))
    tencent = {
        "tencent.com/predicate-gpu-idx-1": "2,0",
        "tencent.com/predicate-gpu-idx-2": "1",
        PREDICATE_NODE: "tencent",
        PREDICATE_TIME: "1600000000000000000",
        ASSIGNED: "true",
    }
    containers = [container(name="web"), container(200, 60, "train"), container(50, 30, "serve")]
    api.put("pods", pod("t", annotations=tencent, containers=containers, nodeName="tencent"))
    aliyun = {
        IDX: "1",
        "ALIYUN_COM_GPU_MEM_POD": "3",
        "ALIYUN_COM_GPU_MEM_DEV": "15",
        "ALIYUN_COM_GPU_MEM_ASSIGNED": "true",
        "ALIYUN_COM_GPU_MEM_ASSUME_TIME": "1600000000000000000",
    }
    api.put("pods", pod("a", annotations=aliyun, containers=[share(3)], nodeName="aliyun"))
    scheduler = start()
    assert scheduler.booked("tencent") == {0: (100, 64), 1: (50, 30), 2: (100, 64)}
    assert scheduler.booked("aliyun") == {1: (1, 12)}
    assert api.writes == []


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_tencents_daemon_gets_the_card_that_it_would_pick_itself(api, start, policy):
    """It fails a pod on any other: least free core, then least free memory, then lowest id."""
    api.put("nodes", node("a", cards(16, 16, 16, 16), published=False))
    for card, (core, memory) in {0: (10, 40), 1: (50, 4), 2: (50, 8), 3: (50, 8)}.items():
        api.put("pods", placed_pod(f"on-{card}", core, memory, "a", card))
    scheduler = start(policy=policy)
    two = pod("p", containers=[container(20, 4, "small"), container(40, 4, "large")])
    assert scheduler.schedule(two) == ("a", "2")
    assert api.get("pods", "p")["metadata"]["annotations"][CARDS_0[:-1] + "1"] == "3"
    assert scheduler.schedule(pod("q", 25, 4)) == ("a", "2")


def test_a_node_keeps_its_pods_as_it_moves_over_and_back(api, start):
    upstream = share_node("a", cards(15, 15), published=False)
    api.put("nodes", upstream)
    api.put("pods", share_pod("old", 14, "a", 1))
    scheduler = start()
    cache = scheduler.replica.cache
    for manifest, size in ((share_node("a", cards(16, 16)), 16), (upstream, 15)):
        api.put("nodes", manifest)
        eventually(lambda size=size: cache.states()["a"].cards[0].size == size * GIB)
        assert scheduler.booked("a") == {1: (1, 56)}
