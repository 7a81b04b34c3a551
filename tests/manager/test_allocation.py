"""From the kubelet's calls to a wired container."""

import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from manager.deviceplugin.checkpoint import FILE_NAME
from tests.e2e.harness import container, pod
from tests.e2e.tenant import seen_cards
from tests.fakes.objects import Json
from tests.manager.rig import Rig, gpu_pod, tenant_of
from tests.waiting import wait_for
from vcuda.common.libraries import INTERPOSER
from vcuda.common.sizes import GIB
from vcuda.dialects.tencent import ASSIGNED, CARDS_PREFIX, CORE, CORE_LIMIT, MEMORY
from vcuda.tenants.directory import Tenant
from vcuda.tenants.pages import CardQuota


def cards_of(rig: Rig, tenant: Tenant) -> list[int]:
    return [rig.uuids.index(card.uuid) for card in tenant.quota().cards]


def refusal(rig: Rig, admitted: Json) -> str:
    with pytest.raises(grpc.RpcError) as caught:
        rig.kubelet.prestart(admitted, "main")
    return caught.value.details()


def test_a_fresh_node_offers_its_cards_less_what_the_driver_reserves(rig: Rig) -> None:
    assert len(rig.kubelet.healthy(CORE)) == 200
    assert len(rig.kubelet.healthy(MEMORY)) == 2 * 63


def test_allocate_creates_nothing_and_prestart_keeps_every_promise(rig: Rig) -> None:
    before = set(rig.state.iterdir())
    admitted = rig.admit(gpu_pod("a", 50, 30, card="1"))
    assert set(rig.state.iterdir()) <= before

    allocation = rig.kubelet.prestart(admitted, "main")
    tenant = tenant_of(allocation)
    assert tenant.quota().cards == (CardQuota(rig.uuids[1], 50, 30 * GIB // 4),)
    assert tenant.name() == "default/a/main"
    nodes = {path.name for path in (tenant.directory / "dev").iterdir()}
    assert nodes == {"nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
    mounts = {mount.container_path: Path(mount.host_path) for mount in allocation.mounts}
    assert all(path.stat().st_mode & stat.S_IROTH for path in mounts.values())
    assert stat.S_IMODE(rig.state.stat().st_mode) == 0o700
    preloaded = mounts[mounts["/etc/ld.so.preload"].read_text().strip()]
    assert preloaded.read_bytes() == INTERPOSER.read_bytes()
    assert not {"PATH", "LD_LIBRARY_PATH"} & {variable.name for variable in allocation.variables}
    assert seen_cards(rig.run(tenant, "cards").communicate()[0]) == [(rig.uuids[1], 7680)]
    rig.wait_annotation("a", ASSIGNED, "true")


def test_pods_started_in_reverse_order_get_their_own_cards_and_limits(rig: Rig) -> None:
    restarting = rig.admit(gpu_pod("third", 10, 4, card="1"))
    first = rig.start_container(restarting)
    small, large = (
        rig.api.create(gpu_pod("small", 10, 4, "0")),
        rig.api.create(gpu_pod("large", 10, 40, "1")),
    )
    rig.kubelet.admit(large)
    rig.kubelet.admit(small)
    with ThreadPoolExecutor() as pool:
        tenants = list(pool.map(rig.start_container, (large, restarting, small)))
    found = [(cards_of(rig, t), t.quota().cards[0].memory) for t in tenants]
    assert found == [([1], 10 * GIB), ([1], GIB), ([0], GIB)]
    assert tenants[1] == first


def test_twenty_pods_start_though_the_watch_has_shown_none(rig: Rig) -> None:
    rig.api.hold_events()
    admitted = [rig.admit(gpu_pod(f"p{n}", 1, 1, card=str(n % 2))) for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        tenants = list(pool.map(rig.start_container, admitted))
    assert [cards_of(rig, tenant) for tenant in tenants] == [[n % 2] for n in range(20)]


def test_a_recorded_card_is_followed_beside_a_foreign_process(rig: Rig) -> None:
    assert rig.run(None, "alloc", "1024", "hold").stdout.readline() == "allocated 1024\n"
    assert cards_of(rig, rig.run_pod(gpu_pod("a", 10, 4, card="0"))) == [0]


def test_a_pod_with_no_record_spares_the_card_promised_to_another(rig: Rig) -> None:
    promised = rig.admit(gpu_pod("promised", 60, 4, card="0"))
    assert cards_of(rig, rig.run_pod(gpu_pod("direct", 60, 4))) == [1]
    assert cards_of(rig, rig.start_container(promised)) == [0]
    rig.wait_annotation("direct", f"{CARDS_PREFIX}0", "1")


@pytest.mark.parametrize("forged", ["0", "7", "0,1", "../../etc"])
def test_a_forged_record_takes_nobody_elses_share(rig: Rig, forged: str) -> None:
    rig.run_pod(gpu_pod("owner", 80, 4, card="0"))
    manifest = gpu_pod("forger", 80, 4, card=forged)
    manifest["metadata"]["annotations"][ASSIGNED] = "true"
    assert cards_of(rig, rig.run_pod(manifest)) == [1]
    rig.wait_annotation("forger", f"{CARDS_PREFIX}0", "1")


def test_an_init_container_with_a_limit_of_0_takes_its_pod_past_no_check(rig: Rig) -> None:
    def after_init(manifest: Json) -> Json:
        manifest["spec"]["initContainers"] = [container("free", {CORE: 0})]
        admitted = rig.admit(manifest)
        ran = {"initContainerStatuses": [{"name": "free", "containerID": "containerd://1"}]}
        rig.api.patch("pods", manifest["metadata"]["name"], {"status": ran})
        return admitted

    rig.run_pod(gpu_pod("owner", 100, 0, card="0"))
    over_the_library = [{"name": "v", "mountPath": "/etc/ld.so.preload"}]
    covering = after_init(gpu_pod("covering", 5, 1, card="1", volumeMounts=over_the_library))
    forger = after_init(gpu_pod("forger", 80, 4, card="0"))
    rig.run_pod(gpu_pod("later", 1, 1))  # by now the manager has seen both
    assert cards_of(rig, rig.start_container(forger)) == [1]
    assert "would cover" in refusal(rig, covering)


def test_a_static_pod_keeps_its_card_until_the_kubelet_forgets_it(rig: Rig) -> None:
    manifest = gpu_pod("static", 80, 4, card="0")
    manifest["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "hash"
    static = rig.api.create(manifest)
    static["metadata"]["uid"] = "hash"
    rig.kubelet.admit(static)
    tenant = rig.start_container(static)
    rig.api.delete("pods", "static")
    assert cards_of(rig, rig.run_pod(gpu_pod("second", 80, 4, card="0"))) == [1]
    assert cards_of(rig, tenant) == [0]
    rig.kubelet.forget(static)
    assert cards_of(rig, rig.run_pod(gpu_pod("third", 80, 4, card="0"))) == [0]


def test_editing_a_running_pods_record_moves_nothing(rig: Rig) -> None:
    admitted = rig.admit(gpu_pod("a", 80, 4, card="0"))
    rig.start_container(admitted)
    rig.api.annotate("a", {f"{CARDS_PREFIX}0": "1"})
    assert cards_of(rig, rig.start_container(admitted)) == [0]
    rig.wait_annotation("a", f"{CARDS_PREFIX}0", "0")


def test_a_pod_that_fits_no_card_waits_until_one_is_free(rig: Rig) -> None:
    rig.run_pod(gpu_pod("a", 60, 4, card="0"))
    rig.run_pod(gpu_pod("b", 60, 4, card="1"))
    waiting = rig.admit(gpu_pod("c", 60, 4, card="1"))
    assert "no card has 60% core" in refusal(rig, waiting)
    assert "no card has 60% core" in rig.wait_event("GpuNotGranted", "c")
    rig.api.hold_events()
    rig.api.patch("pods", "b", {"status": {"phase": "Succeeded"}})
    assert cards_of(rig, rig.start_container(waiting)) == [1]


def test_whole_cards_are_uncapped_and_admit_nobody_else(rig: Rig) -> None:
    whole = rig.run_pod(gpu_pod("whole", 100, 1, card="0"))
    assert whole.quota().cards == (CardQuota(rig.uuids[0], 100, None),)
    assert cards_of(rig, rig.run_pod(gpu_pod("slice", 1, 1, card="0"))) == [1]


def test_each_container_of_a_pod_has_its_own_quota(rig: Rig) -> None:
    def asking(name: str, core: int) -> Json:
        return container(name, {CORE: core, MEMORY: 4})

    apps = container("plain"), asking("one", 60), asking("two", 70)
    admitted = rig.admit(pod("a", *apps, initContainers=[asking("init", 50)]))
    init, one, two = (rig.start_container(admitted, name) for name in ("init", "one", "two"))
    assert [tenant.quota().cards[0].core for tenant in (init, one, two)] == [50, 60, 70]
    assert sorted(cards_of(rig, one) + cards_of(rig, two)) == [0, 1]
    rig.wait_annotation("a", f"{CARDS_PREFIX}2", str(cards_of(rig, two)[0]))


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (gpu_pod("a", 0, 3), f"without {CORE}"),
        (gpu_pod("b", 50, 0), f"without {MEMORY}"),
        (gpu_pod("c", 150, 3), "use 1 to 99"),
        (
            gpu_pod("d", 5, 3, volumeMounts=[{"name": "v", "mountPath": "/etc/vcuda"}]),
            "would cover",
        ),
    ],
)
def test_a_pod_that_cannot_be_served_is_told_why(rig: Rig, manifest: Json, cause: str) -> None:
    assert cause in refusal(rig, rig.admit(manifest))
    assert cause in rig.wait_event("GpuNotGranted", manifest["metadata"]["name"])


def test_a_dead_pods_entry_with_the_same_ids_is_passed_over(rig: Rig) -> None:
    admitted = rig.admit(gpu_pod("a", 10, 4, card="1"))
    entries = rig.kubelet.entries
    rig.kubelet.entries = [entry | {"PodUID": "dead"} for entry in entries] + entries
    rig.kubelet.write_checkpoint()
    rig.kubelet.entries = entries
    assert cards_of(rig, rig.start_container(admitted)) == [1]


def test_a_damaged_checkpoint_is_reported_and_read_again(rig: Rig) -> None:
    admitted = rig.admit(gpu_pod("a", 10, 4, card="1"))
    checkpoint = rig.kubelet.directory / FILE_NAME
    checkpoint.write_bytes(checkpoint.read_bytes()[:100])
    assert "is damaged" in refusal(rig, admitted)
    rig.kubelet.write_checkpoint()
    assert cards_of(rig, rig.start_container(admitted)) == [1]


def test_a_restart_mends_what_the_container_spoiled_and_overwrites_no_library(rig: Rig) -> None:
    admitted = rig.admit(gpu_pod("a", 10, 4))
    tenant = rig.start_container(admitted)
    for page in tenant.shared.iterdir():
        page.unlink()
        page.symlink_to(rig.log)
    with (tenant.directory / "libvcuda.so").open("rb") as mapped:
        rig.start_container(admitted)
        assert not Path(mapped.name).samefile(f"/proc/self/fd/{mapped.fileno()}")
    assert len(seen_cards(rig.run(tenant, "cards").communicate()[0])) == 1


def test_the_core_limit_follows_its_annotation_but_not_a_bad_value(rig: Rig) -> None:
    tenant = rig.run_pod(gpu_pod("a", 30, 4))

    def set_limit(text: str | None) -> None:
        rig.api.annotate("a", {CORE_LIMIT: text})

    set_limit("80")
    wait_for("the new limit", lambda: tenant.quota().cards[0].core_limit == 80)
    set_limit("lots\n\x1b[2J")
    assert rig.wait_event("GpuResizeRefused", "a").isprintable()
    assert tenant.quota().cards[0].core_limit == 80
    set_limit(None)
    wait_for("no limit", lambda: tenant.quota().cards[0].core_limit is None)


def test_a_pod_that_is_gone_leaves_nothing_however_deep_it_dug(rig: Rig) -> None:
    tenant = rig.run_pod(gpu_pod("a", 30, 4))
    deepest = tenant.shared
    for _ in range(1200):
        (deepest := deepest / "d").mkdir()
    rig.delete_pods()
    wait_for("the directory to go", lambda: not tenant.directory.exists())
    wait_for("the rest to go", lambda: not [*rig.state.glob("trash/*"), *rig.state.glob("pods/*")])
