"""Restarts of the manager, the kubelet and the API server, and the loss of our state."""

import shutil
import signal

import pytest

from tests.e2e.gpu_node import GpuNode, cuda, recorded_card
from tests.e2e.harness import NODE, Cluster, container, pod
from tests.e2e.tenant import seen_cards
from tests.waiting import wait_for
from vcuda.dialects.tencent import ASSIGNED, CARDS_PREFIX
from vcuda.tenants.directory import NODE_STATE_DIRECTORY, tenants_in

HOLD = "tenant alloc 16 cards hold"


def start(
    node: GpuNode, name: str, core: int, card: int, script: str = HOLD, **spec: object
) -> None:
    """A pod on a chosen card, whose container restarts."""
    record = {f"{CARDS_PREFIX}0": str(card)}
    spec |= {"nodeName": NODE, "restartPolicy": "Always"}
    node.cluster.create(pod(name, cuda("main", core, 4, script), annotations=record, **spec))
    node.wait_printed(name, "card")
    node.cluster.wait_phase(name, "Running")


def restarts(cluster: Cluster, name: str) -> int:
    status = cluster.pod(name)["status"]
    assert status["phase"] == "Running", status
    return status["containerStatuses"][0]["restartCount"]


def test_limits_hold_through_kill_9_and_a_change_of_policy_arrives(
    node: GpuNode, cluster: Cluster
) -> None:
    start(node, "busy", 30, 1, "tenant cards spin 600")
    node.manager.kill()
    assert max(node.wait_share(1, 30)) <= 33
    assert "CUDA_ERROR_OUT_OF_MEMORY" in node.execute("busy", "tenant alloc 1000")

    node.use_manager("--compute-policy=off")
    node.wait_share(1, 100, tolerance=10)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in node.execute("busy", "tenant alloc 1000")
    node.use_manager("--compute-policy=cap")
    node.wait_share(1, 30)
    assert restarts(cluster, "busy") == 0

    cluster.create(pod("next", cuda("main", 80, 4, HOLD), nodeName=NODE))
    assert seen_cards(node.wait_printed("next", "card")) == [(node.uuids[0], 1024)]


@pytest.mark.also_on_old_kubernetes
def test_a_kubelet_restart_kills_no_pod(node: GpuNode, cluster: Cluster) -> None:
    # The two kinds that the kubelet fails when a plugin is late.
    start(node, "with-init", 30, 0, initContainers=[cuda("init", 30, 4, "tenant cards")])
    start(node, "restarted", 30, 1)
    node.restart_container("restarted", 1)
    wait_for("the status", lambda: restarts(cluster, "restarted") == 1)
    running = node.pids_on(0), node.pids_on(1)

    cluster.restart("kubelet")
    cluster.create(pod("witness", container("main"), nodeName=NODE))
    cluster.wait_phase("witness", "Running")
    node.wait_ready()
    assert (node.pids_on(0), node.pids_on(1)) == running
    assert [restarts(cluster, name) for name in ("with-init", "restarted")] == [0, 1]
    cluster.create(pod("new", cuda("main", 70, 4, HOLD)))
    output = node.wait_printed("new", "card")
    assert seen_cards(output) == [(node.uuids[recorded_card(cluster.pod("new"))], 1024)]


def test_after_sighup_the_kubelet_still_admits_gpu_pods(node: GpuNode, cluster: Cluster) -> None:
    def registrations() -> int:
        return node.manager.log.read_text().count("registered tencent")

    before = registrations()
    node.manager.process.send_signal(signal.SIGHUP)
    wait_for("both plugins to register again", lambda: registrations() == before + 2)
    node.wait_ready()
    start(node, "after", 30, 1)


def test_with_no_api_server_a_container_gets_its_card_back(node: GpuNode, cluster: Cluster) -> None:
    start(node, "steady", 30, 1)
    cluster.kill("apiserver")
    try:
        node.manager.kill()
        node.manager.start()
        node.restart_container("steady", 1)
    finally:
        cluster.start("apiserver")
    node.wait_ready()
    wait_for("the status", lambda: restarts(cluster, "steady") == 1)
    assert seen_cards(node.wait_printed("steady", "card")) == [(node.uuids[1], 1024)]


def test_lost_state_fails_closed_and_the_grants_are_rebuilt(
    node: GpuNode, cluster: Cluster
) -> None:
    start(node, "busy", 30, 1, "tenant cards spin 600")
    start(node, "second", 30, 1)
    start(node, "third", 30, 1)
    wait_for("the record", lambda: cluster.pod("third")["metadata"]["annotations"].get(ASSIGNED))
    node.manager.kill()
    for path in NODE_STATE_DIRECTORY.iterdir():
        if path != node.simulator.directory:
            shutil.rmtree(path)
    node.use_manager()

    assert "restart the pod" in cluster.wait_event(cluster.pod("busy"), "GpuStateLost")["message"]
    assert "in cuInit" in node.execute("busy", "tenant cards")
    assert max(node.wait_share(1, 30)) <= 33
    node.restart_container("second", 1)
    start(node, "new", 30, 1)
    assert seen_cards(cluster.output("new")) == [(node.uuids[0], 1024)]

    cluster.delete_pods()
    wait_for("the state to go", lambda: not tenants_in(NODE_STATE_DIRECTORY))
