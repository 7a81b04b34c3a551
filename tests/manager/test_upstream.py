"""Tencent's routes, and pods that upstream's plugins admitted."""

import re

from prometheus_client.parser import text_string_to_metric_families

import vcuda
from manager.cards.inventory import Inventory
from manager.cards.nvml import Nvml
from manager.deviceplugin import api_pb2, responses
from manager.upstream import graph
from tests.e2e.harness import NODE, container, pod
from tests.e2e.tenant import fetch
from tests.manager.rig import Rig, gpu_pod
from tests.waiting import wait_for
from vcuda.common.sizes import GIB, MIB
from vcuda.dialects.tencent import CARDS_PREFIX, CORE, MEMORY
from vcuda.model.requests import Usage
from vcuda.simulator.node import Simulator


def upstream_answer(visible: str) -> api_pb2.ContainerAllocateResponse:
    return api_pb2.ContainerAllocateResponse(
        variables=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": visible}]
    )


def samples(rig: Rig) -> dict[tuple[str, str, str], float]:
    """By name, container and the one label that differs between the metrics."""
    found = {}
    for family in text_string_to_metric_families(fetch(rig.port, "/metric").text):
        for name, labels, value, *_ in family.samples:
            where = [labels.pop(key) for key in ("pod_name", "namespace", "node")]
            assert where == ["a", "default", NODE]
            container_name, (extra,) = labels.pop("container_name"), labels.items()
            found[name, container_name, "=".join(extra)] = value
    return found


def test_an_idle_node_has_no_usage_and_a_version(rig: Rig) -> None:
    assert fetch(rig.port, "/usage").json() == {}
    assert fetch(rig.port, "/version").json() == {"version": vcuda.__version__}


def test_usage_and_metric_have_upstreams_names_and_units(rig: Rig) -> None:
    main = container("main", {CORE: 50, MEMORY: 30}, env=[{"name": "SUBMITTER", "value": 'x"\n'}])
    record = {f"{CARDS_PREFIX}0": "1", "clusterName": "lab"}
    admitted = rig.admit(pod("a", main, container("plain"), annotations=record))
    program = rig.run(rig.start_container(admitted), "alloc", "198", "spin", "600")

    def busy_usage() -> dict | None:
        usage = fetch(rig.port, "/usage").json()["usage"][admitted["metadata"]["uid"]]
        return usage if usage["stat"]["main"]["dev"][0].pop("gpu", 0) > 1 else None

    usage = wait_for("some use", busy_usage)
    assert re.fullmatch(r"0{8}:\w\w:00\.0", usage["stat"]["main"]["dev"][0].pop("id"))
    device = {"card_idx": "1", "mem": 500, "pids": [program.pid], "device_mem": 16384}
    assert usage == {
        "project": "default",
        "user": 'x"\n',
        "cluster": "lab",
        "stat": {"main": {"dev": [device]}},
        "spec": {"main": {"gpu": 0.5, "mem": 7680}, "plain": {}},
    }
    found = samples(rig)
    busy = [found.pop(("container_gpu_utilization", "main", f"gpu={c}")) for c in ("gpu1", "total")]
    assert busy[0] == busy[1] <= 100
    assert found == {
        ("container_gpu_memory_total", "main", "gpu_memory=gpu1"): 500,
        ("container_gpu_memory_total", "main", "gpu_memory=total"): 500,
        ("container_request_gpu_utilization", "main", "req_of_gpu=total"): 0.5,
        ("container_request_gpu_utilization", "plain", "req_of_gpu=total"): 0,
        ("container_request_gpu_memory", "main", "req_of_gpu_memory=total"): 7680,
        ("container_request_gpu_memory", "plain", "req_of_gpu_memory=total"): 0,
    }
    card = (
        f"|   |---GPU1 (pids: [{program.pid}], usedMemory: {500 * MIB}, totalMemory: {16 * GIB}, "
        f"allocatableCores: 50, allocatableMemory: {(16128 - 7680) * MIB})"
    )
    assert fetch(rig.port, "/graph").json()["graph"].splitlines()[::3] == ["ROOT:1", card]


def test_whole_cards_request_their_size_and_an_unknown_use_is_left_out(rig: Rig) -> None:
    rig.simulator.configure(no_process_utilization=True)
    try:
        rig.run(rig.run_pod(gpu_pod("a", 200, 0)), "alloc", "200", "hold")
        total = ("container_gpu_memory_total", "main", "gpu_memory=total")
        found = wait_for("the memory", lambda: (now := samples(rig)).get(total) == 500 and now)
    finally:
        rig.simulator.configure(no_process_utilization=False)
    assert found["container_request_gpu_memory", "main", "req_of_gpu_memory=total"] == 2 * 16384
    assert ("container_gpu_utilization", "main", "gpu=total") not in found


def test_the_graph_follows_pci_and_cards_go_by_nvmls_index(tmp_path) -> None:
    simulator = Simulator.create(tmp_path, "5x16GiB", minors=[7, 5, 3, 2, 0])
    simulator.set_nvlinks(0, 4, 2)
    nvml = Nvml(simulator.nvml_library)
    inventory = Inventory(nvml, print, recovery_seconds=0, count_reserved=False)
    inventory.refresh()
    text = graph.draw(nvml, inventory.gpus, inventory.cards, {5: Usage(30, GIB)})
    assert re.sub(r"(, | \()pids.*", "", text).splitlines() == [
        "ROOT:4",
        "|---SYS (aval: 4",
        "|   |---CPU (aval: 3",
        "|   |   |---PIX (aval: 1",
        "|   |   |   |---GPU0",
        "|   |   |   |---GPU1",
        "|   |   |---PIX (aval: 2",
        "|   |   |   |---GPU2",
        "|   |   |   |---GPU3",
        "|   |---GPU4",
    ]
    for visible, minors in {"1": (5,), "no-gpu-has-2GiB-to-run": ()}.items():
        edits = responses.edits_in(upstream_answer(visible))
        assert responses.given_minors(edits, inventory.gpus) == minors


def test_an_inherited_pod_counts_where_it_really_runs_and_restarts_untouched(rig: Rig) -> None:
    # Upstream offered the driver's reserve too, so this is more than we would grant.
    old = rig.api.create(gpu_pod("old", 10, 64, card="0"))
    rig.kubelet.record(
        old, "main", CORE, [f"{CORE}-{n}" for n in range(10)], upstream_answer(rig.uuids[1])
    )
    rig.kubelet.record(
        old,
        "main",
        MEMORY,
        [f"{MEMORY}-268435456-{n}" for n in range(64)],
        api_pb2.ContainerAllocateResponse(),
    )
    rig.kubelet.write_checkpoint()
    assert rig.run_pod(gpu_pod("new", 10, 1, card="1")).quota().cards[0].uuid == rig.uuids[0]
    assert "recreate it" in rig.wait_event("GpuPodInherited", "old")
    rig.wait_annotation("old", f"{CARDS_PREFIX}0", "1")
    assert rig.kubelet.prestart(old, "main") == upstream_answer(rig.uuids[1])
    wait_for("its IDs to be offered", lambda: f"{CORE}-9" in rig.kubelet.healthy(CORE))
    assert len(rig.kubelet.healthy(CORE)) == 200
