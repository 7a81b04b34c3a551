"""gpu-manager takes over from upstream's plugin under a pod that was left running."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from manager.deviceplugin import api_pb2
from manager.deviceplugin.offers import Offer
from manager.deviceplugin.server import Plugin
from tests.e2e.gpu_node import GpuNode, cuda, recorded_card
from tests.e2e.harness import NODE, Cluster, pod
from tests.e2e.tenant import seen_cards
from tests.waiting import wait_for
from vcuda.dialects.tencent import ASSIGNED, CARDS_PREFIX, CORE, MEMORY
from vcuda.simulator.node import CONTAINER_DIRECTORY

pytestmark = pytest.mark.also_on_old_kubernetes

PLUGINS = Path("/var/lib/kubelet/device-plugins")


@contextmanager
def upstream_plugins(node: GpuNode, card: int) -> Iterator[None]:
    """A stand-in with Tencent's sockets, IDs and answer, which gives everyone one card."""
    answer = api_pb2.ContainerAllocateResponse()
    answer.variables.add(name="NVIDIA_VISIBLE_DEVICES", value=node.uuids[card])
    answer.variables.add(name="LD_LIBRARY_PATH", value="/usr/local/nvidia/lib64")
    for name in (f"nvidia{card}", "nvidiactl"):
        answer.devices.add(container_path=f"/dev/{name}", host_path="/dev/null", permissions="rwm")
    for inside, outside in (
        ("/usr/local/nvidia/lib64", node.simulator.libraries),
        (CONTAINER_DIRECTORY, node.simulator.node_directory),
    ):
        answer.mounts.add(container_path=str(inside), host_path=str(outside))
    with ExitStack() as stack:
        for resource, socket, ids, given in (
            (CORE, "vcore.sock", (f"{CORE}-{n}" for n in range(200)), answer),
            (
                MEMORY,
                "vmemory.sock",
                (f"{MEMORY}-268435456-{n}" for n in range(128)),
                api_pb2.ContainerAllocateResponse(),
            ),
        ):
            plugin = Plugin(
                resource, PLUGINS / socket, lambda _, given=given: given, lambda _: None
            )
            stack.callback(plugin.stop)
            plugin.offer(Offer(frozenset(ids), frozenset()))
            plugin.stay_registered()
        node.wait_allocatable(200)
        yield


def test_a_pod_left_running_is_counted_told_and_can_restart(
    running_node: GpuNode, cluster: Cluster
) -> None:
    node, job = running_node, cuda("main", 60, 8, "tenant alloc 16 cards hold")
    wrong = {f"{CARDS_PREFIX}0": "0", ASSIGNED: "true"}  # upstream could swap equal pods' cards
    with upstream_plugins(node, card=1):
        old = cluster.create(
            pod("old", job, annotations=wrong, nodeName=NODE, restartPolicy="Always")
        )
        node.wait_printed("old", "card")
    running = node.pids_on(1)

    node.use_manager("--evict-violators", "--sample-period=0.1")
    assert "recreate it" in cluster.wait_event(old, "GpuPodInherited")["message"]
    wait_for("the true record", lambda: recorded_card(cluster.pod("old")) == 1)
    cluster.create(pod("new", job))
    assert seen_cards(node.wait_printed("new", "card")) == [(node.uuids[0], 2048)]
    cluster.wait_event(old, "GpuUsedWithoutQuota")
    assert node.pids_on(1) == running

    node.restart_container("old", 1)
    assert "deletionTimestamp" not in cluster.pod("old")["metadata"]
