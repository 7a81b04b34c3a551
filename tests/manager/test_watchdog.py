"""The second wall. tests/e2e has the cases that need a container's cgroup."""

import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from manager.core.grants import Tenancy
from manager.monitoring import processes, watchdog
from manager.monitoring.processes import Origin
from manager.monitoring.sampling import UsageSample, UsageSampler, Use
from tests.e2e.harness import NODE
from tests.manager.rig import Rig, gpu_pod
from tests.waiting import wait_for
from vcuda.common.sizes import GIB
from vcuda.model.cards import Card
from vcuda.tenants.directory import Tenant
from vcuda.tenants.pages import CardQuota, ComputePolicy, Quota

UID, ID = "0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0", "ab" * 32
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    "text",
    [
        f"4:memory:/kubepods/burstable/pod{UID}/{ID}\n0::/",
        f"4:memory:/kubepods.slice/kubepods-burstable.slice/{SLICE}/docker-{ID}.scope",
        f"4:memory:/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
        f"0::/kubepods/pod{UID}/{ID}",
        f"0::/kubepods/besteffort/pod{UID}/crio-{ID}",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/../../{SLICE}/crio-{ID}.scope/container",
        f"0::/docker/{'cd' * 32}/kubepods/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/{ID}/pod{'0' * 32}/{'cd' * 32}",
    ],
)
def test_a_container_is_known_under_every_cgroup_layout(text: str) -> None:
    origin = processes.parse_cgroups(text)
    assert origin == Origin(UID, ID, text[3:] if text.startswith("0::") else None)


def test_a_host_process_is_in_no_container() -> None:
    assert processes.parse_cgroups(f"0::/system.slice/docker-{ID}.scope\n1:cpu:/") is None


def test_a_cgroup_is_found_from_a_private_namespace(tmp_path: Path) -> None:
    leaf = tmp_path / "kubepods.slice" / "kubepods-burstable.slice" / SLICE / f"crio-{ID}.scope"
    leaf.mkdir(parents=True)
    assert processes.cgroup_directory(f"/../../{SLICE}/{leaf.name}", tmp_path) == leaf
    assert processes.cgroup_directory(f"/{leaf.relative_to(tmp_path)}", tmp_path) == leaf
    assert processes.cgroup_directory("/../gone", tmp_path) is None


def cheat(rig: Rig, honest: Tenant, card: CardQuota, *words: str) -> None:
    """Runs a process that reports on `honest`'s socket but obeys a quota of its own making."""
    forged = Tenant(rig.directory / "forged")
    shutil.rmtree(forged.directory, ignore_errors=True)
    forged.prepare("forged", Quota((card,), managed=True))
    forged.socket.symlink_to(honest.socket)
    rig.run(forged, *words)


@pytest.mark.parametrize(
    ("kind", "card", "words", "message"),
    [
        (
            "memory",
            0,
            ("alloc", "3000", "hold"),
            "holds 3.22 GiB of GPU memory, and its cap is 1 GiB",
        ),
        ("share", 0, ("spin", "600"), "and its limit is 5%"),
        ("other_card", 1, ("alloc", "2", "hold"), "which is not its own"),
    ],
)
def test_an_overrun_gets_an_event_and_a_metric(
    rig: Rig, kind: str, card: int, words: tuple[str, ...], message: str
) -> None:
    name = kind.replace("_", "-")
    cheat(
        rig, rig.run_pod(gpu_pod(name, 5, 4, "0")), CardQuota(rig.uuids[card], 99, 8 * GIB), *words
    )
    assert message in rig.wait_event("GpuQuotaViolated", name)
    assert rig.metric("vcuda_container_violations_total", pod=name, kind=kind) == 1


def test_a_process_from_the_host_is_counted_and_reported_on_the_node(rig: Rig) -> None:
    rig.run(None, "alloc", "2", "hold")
    wait_for("the count", lambda: rig.metric("vcuda_card_processes_without_quota", card="0") == 1)
    wait_for("the event", lambda: f"{NODE}: GpuUsedWithoutQuota" in rig.log.read_text())


def test_a_manager_that_cannot_see_pids_says_so_and_blames_nobody() -> None:
    nvml, events, tenancy = Mock(), Mock(), tenancy_of(CardQuota("card", 30, GIB))
    nvml.process_memory.return_value = {4242: 9 * GIB}
    tenancies, cards = {tenancy.token: tenancy}, [Card(minor=0, size=GIB, uuid="card")]
    sample = UsageSampler(nvml, Mock()).take(cards, tenancies, {tenancy.token: {0}})
    assert not (sample.uses or sample.unmanaged)
    watchdog.QuotaWatchdog(Mock(), events, None).review(sample, tenancies)
    assert "hostPID: true" in events.record.call_args.args[2]


def review(tenancy: Tenancy, uses: list[Use]) -> set[str]:
    dog = watchdog.QuotaWatchdog(Mock(), Mock(), None)
    for use in uses:
        dog.review(UsageSample({(tenancy.token, "card"): use}), {tenancy.token: tenancy})
    return {kind for _, _, kind in dog.violations}


def tenancy_of(card: CardQuota, policy: ComputePolicy = ComputePolicy.TURNS) -> Tenancy:
    return Tenancy(UID, "default", "a", "main", Tenant(Path("t")), Quota((card,), policy))


def test_no_finding_comes_of_a_moment_a_burst_or_an_unknown() -> None:
    hard = CardQuota("card", 30, GIB)
    busy = [Use(GIB, 95)] * 100
    assert review(tenancy_of(hard), busy) == {"share"}
    assert review(tenancy_of(hard), [Use(GIB, 100), Use(GIB, 0), Use(GIB, 0)] * 40) == set()
    assert review(tenancy_of(hard), [Use(2 * GIB, 0), Use(GIB, 0)] * 50) == set()
    assert review(tenancy_of(hard), [Use(None, None)] * 100) == set()
    assert review(tenancy_of(hard, ComputePolicy.OFF), busy) == set()
    assert review(tenancy_of(CardQuota("card", 30, GIB, 100)), busy) == set()
    assert review(tenancy_of(CardQuota("card", 100, None)), [Use(9 * GIB, 99, [1])] * 100) == set()


def test_a_long_rest_does_not_hide_a_flood() -> None:
    uses = [Use(GIB, 0)] * 600 + [Use(GIB, 100)] * 60
    assert review(tenancy_of(CardQuota("card", 20, GIB)), uses) == {"share"}


def test_a_long_kernel_that_is_paid_for_is_no_offence() -> None:
    uses = [Use(GIB, 30)] * 600 + [Use(GIB, 100)] * 30 + [Use(GIB, 0)] * 70
    assert review(tenancy_of(CardQuota("card", 30, GIB)), uses) == set()


@pytest.mark.parametrize(("percent", "found"), [(50, set()), (66, {"share"})])
def test_samples_that_each_go_to_one_process_accuse_no_honest_pod(percent, found) -> None:
    chance = random.Random(1)
    hours = [Use(GIB, 100 * (chance.uniform(0, 100) < percent)) for _ in range(3 * 3600)]
    assert review(tenancy_of(CardQuota("card", 50, GIB)), hours) == found
