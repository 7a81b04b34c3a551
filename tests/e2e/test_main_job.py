"""The test from the best-known install guide for Tencent's gpu-manager."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.gpu_node import GpuNode, cuda, recorded_card
from tests.e2e.harness import NODE, Cluster, pod
from tests.e2e.tenant import printed, seen_cards
from vcuda.common.sizes import MIB
from vcuda.dialects.tencent import CORE, MEMORY, PREDICATE_NODE
from vcuda.simulator.node import Model

pytestmark = pytest.mark.also_on_old_kubernetes

JOB = "tenant cards alloc 1024 fill spin 600"


def test_the_node_lists_both_resources(node: GpuNode, cluster: Cluster) -> None:
    lines = [line.split() for line in cluster.kubectl("describe", "node", NODE).splitlines()]
    assert [f"{CORE}:", "200"] in lines
    assert [f"{MEMORY}:", "126"] in lines


def test_the_pod_gets_7680_mib_and_half_of_the_cards_time(node: GpuNode, cluster: Cluster) -> None:
    cluster.create(pod("vcuda", cuda("main", 50, 30, JOB)))
    output = node.wait_printed("vcuda", "spinning")
    running = cluster.wait_phase("vcuda", "Running")
    card = recorded_card(running)
    assert running["metadata"]["annotations"][PREDICATE_NODE] == NODE
    assert seen_cards(output) == [(node.uuids[card], 7680)]
    assert printed(output, "filled") == [[str(7680 - 1024 - Model().context_bytes // MIB)]]
    assert node.simulator.counts()[card].memory <= 7680 * MIB + Model().module_bytes
    assert max(node.wait_share(card, 50)) <= 53


def test_with_one_unit_of_memory_the_pod_fails(node: GpuNode, cluster: Cluster) -> None:
    created = cluster.create(pod("vcuda", cuda("main", 50, 1, JOB)))
    cluster.wait_phase("vcuda", "Failed")
    assert "failed CUDA_ERROR_OUT_OF_MEMORY" in cluster.output("vcuda")
    assert "of 256 MiB in use" in cluster.wait_event(created, "GpuMemoryRefused")["message"]


def test_ten_equal_pods_each_get_the_card_on_their_own_record(
    node: GpuNode, cluster: Cluster
) -> None:
    names = [f"equal-{n}" for n in range(10)]
    job = cuda("main", 20, 4, "tenant alloc 16 cards hold")
    manifests = [
        pod(name, job, securityContext={"runAsUser": 1000 + n % 2, "runAsNonRoot": True})
        for n, name in enumerate(names)
    ]
    with ThreadPoolExecutor(10) as pool:
        created = list(pool.map(cluster.create, manifests))
    seen = [seen_cards(node.wait_printed(name, "card")) for name in names]
    recorded = [recorded_card(cluster.pod(name)) for name in names]
    assert seen == [[(node.uuids[card], 1024)] for card in recorded]
    assert sorted(recorded) == [0] * 5 + [1] * 5
    # The node would also make the record true by rewriting it, but it says when it does.
    reasons = {e["reason"] for one in created for e in cluster.events(one["metadata"]["uid"])}
    assert "GpuPlacementChanged" not in reasons
