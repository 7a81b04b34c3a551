"""Pods that speak gpushare's dialect, beside Tencent's on the same cards."""

import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from manager.deviceplugin.offers import MAX_IDS, make_offer
from tests.e2e.harness import NODE, container, pod
from tests.e2e.tenant import printed
from tests.fakes.objects import Json
from tests.manager.rig import Rig, gpu_pod, tenant_of
from tests.waiting import wait_for
from vcuda.common.sizes import GIB, MIB
from vcuda.tenants.pages import CardQuota

# Spelt out, so that a slip in the dialect cannot hide itself.
GPU_MEM, COUNT = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"
PREFIX = "ALIYUN_COM_GPU_MEM_"
KUBELET_MESSAGE_LIMIT = 4 * MIB


def share_pod(name: str, units: int, card: str | None = None) -> Json:
    annotations = {} if card is None else {f"{PREFIX}IDX": card, f"{PREFIX}ASSIGNED": "false"}
    return pod(name, container("main", {GPU_MEM: units}), annotations=annotations)


def variables(rig: Rig, admitted: Json, name: str = "main") -> dict[str, str]:
    return {v.name: v.value for v in rig.kubelet.prestart(admitted, name).variables}


@pytest.fixture(scope="module")
def shared_rig(program: Path) -> Iterator[Rig]:
    with Rig("12GiB,16GiB", program) as rig:
        yield rig.start("--gpushare", "--count-reserved-memory")


def test_cards_of_two_sizes_are_each_counted_and_a_large_pod_gets_the_large_one(rig: Rig) -> None:
    assert len(rig.kubelet.healthy(GPU_MEM)) == 28
    counted = {"capacity": {COUNT: "2"}, "allocatable": {COUNT: "2"}}
    wait_for("the count", lambda: rig.api.node.get("status") == counted)
    quota = rig.run_pod(share_pod("a", 14)).quota()
    assert quota.cards == (CardQuota(rig.uuids[1], 1, 14 * GIB, core_limit=100),)
    rig.wait_annotation("a", f"{PREFIX}ASSIGNED", "true")
    record = rig.api.annotations("a")
    assert [record[PREFIX + key] for key in ("IDX", "POD", "DEV")] == ["1", "14", "16"]


def test_equal_pods_admitted_out_of_order_get_their_own_cards(rig: Rig) -> None:
    first, second = (rig.api.create(share_pod(f"p{n}", 2, card=str(n))) for n in range(2))
    for created, card in ((second, 1), (first, 0)):
        rig.kubelet.admit(created)
        assert rig.start_container(created).quota().cards[0].uuid == rig.uuids[card]
        assert f"{PREFIX}IDX" not in variables(rig, created)
        rig.wait_annotation(f"p{card}", f"{PREFIX}ASSIGNED", "true")
        assert rig.api.annotations(f"p{card}")[f"{PREFIX}IDX"] == str(card)


def test_a_pods_containers_share_one_card_with_a_limit_each(rig: Rig) -> None:
    amounts = {"init": 2, "one": 1, "two": 2}
    init, *apps = (container(name, {GPU_MEM: units}) for name, units in amounts.items())
    admitted = rig.admit(pod("a", *apps, initContainers=[init]))
    for name, units in amounts.items():
        (card,) = rig.start_container(admitted, name).quota().cards
        assert (card.uuid, card.memory) == (rig.uuids[0], units * GIB)
        given = variables(rig, admitted, name)
        assert {given[PREFIX + key] for key in ("CONTAINER", "POD", "DEV")} == {str(units)}
    rig.wait_annotation("a", f"{PREFIX}POD", "3")
    assert rig.run_pod(share_pod("rest", 9, card="0")).quota().cards[0].uuid == rig.uuids[0]


def test_both_families_draw_on_one_cards_memory(rig: Rig) -> None:
    rig.run_pod(gpu_pod("tencent", 50, 32, card="0"))
    assert rig.run_pod(share_pod("fits", 4, card="0")).quota().cards[0].uuid == rig.uuids[0]
    assert rig.run_pod(share_pod("over", 1, card="0")).quota().cards[0].uuid == rig.uuids[1]
    assert "0 B free" in rig.wait_event("GpuPlacementChanged", "over")


def test_a_greedy_pod_stops_at_its_limit_and_its_neighbour_gets_its_own(rig: Rig) -> None:
    greedy = rig.run(rig.run_pod(share_pod("greedy", 1, card="0")), "fill", "hold")
    assert printed(greedy.stdout.readline(), "filled") == [["724"]]
    modest = rig.run(rig.run_pod(share_pod("modest", 5, card="0")), "alloc", "4096")
    assert modest.communicate()[0] == "allocated 4096\n"


def test_a_card_in_the_unhealthy_config_map_keeps_its_pods_and_takes_no_more(rig: Rig) -> None:
    old = rig.admit(share_pod("old", 1, card="0"))
    rig.start_container(old)
    metadata = {"namespace": "kube-system", "name": f"unhealthy-gpu-{NODE}"}
    rig.api.put("configmaps", {"metadata": metadata, "data": {"gpus": "0,7"}})
    rig.wait_health([False, True])
    assert rig.run_pod(share_pod("new", 1, card="0")).quota().cards[0].uuid == rig.uuids[1]
    assert rig.start_container(old).quota().cards[0].uuid == rig.uuids[0]
    rig.api.delete_all("configmaps")
    rig.wait_health([True, True])


def test_sighup_registers_again_and_restores_the_count(rig: Rig) -> None:
    rig.api.patch("nodes", NODE, {"status": {"capacity": {COUNT: "0"}}})
    rig.kubelet.devices.clear()
    rig.manager.process.send_signal(signal.SIGHUP)
    rig.wait_registered()
    wait_for("the count", lambda: rig.api.node["status"]["capacity"][COUNT] == "2")


def test_one_80_gib_card_works_in_mib_and_its_number_is_certain(program: Path) -> None:
    with Rig("80GiB", program) as rig:
        rig.api.label_node({"cgpu.disable.isolation": "true"})
        rig.start("--gpushare", "-memory-unit", "MiB")
        assert len(rig.kubelet.healthy(GPU_MEM)) == 80 * 1024 - 256
        wait_for("the node to be read", rig.published_cards)
        admitted = rig.admit(share_pod("a", 16276))
        assert (
            tenant_of(rig.kubelet.prestart(admitted, "main")).quota().cards[0].memory == 16276 * MIB
        )
        given = variables(rig, admitted)
        assert (given[f"{PREFIX}IDX"], given["CGPU_DISABLE"]) == ("0", "true")


def test_eight_80_gib_cards_in_mib_are_refused_at_start() -> None:
    with Rig("8x80GiB") as rig:
        rig.launch("--gpushare", "--memory-unit=MiB")
        assert rig.manager.process.wait(60) == 2
        assert "use --memory-unit=GiB" in rig.log.read_text().splitlines()[-1]
        assert not rig.kubelet.devices


def test_the_longest_list_that_is_allowed_fits_the_kubelets_limit() -> None:
    assert make_offer(MAX_IDS, 0, set()).message().ByteSize() <= KUBELET_MESSAGE_LIMIT
