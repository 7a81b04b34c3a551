"""What gpu-manager costs on a busy node, and how fast it answers the kubelet.

The manager, the library and the simulated cards are real; the kubelet and the API server are
the tests' fakes, so their time is next to nothing.
"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from manager.deviceplugin import api_pb2
from tests.e2e.tenant import build_tenant, fetch
from tests.manager.rig import Rig, gpu_pod
from tests.waiting import wait_for
from vcuda.common.sizes import MIB
from vcuda.dialects.tencent import CORE, MEMORY

CARDS = 8
CONTAINERS = (0, 25, 50, 100)
SECONDS = 20
SCRAPE_SECONDS = 10
STARTS = 300
KUBELET_RESTARTS = 20
MOST_PERCENT, MOST_MIB, MOST_START_MS, MOST_REGISTER_SECONDS = 3, 150, 50, 0.3


def report(text: str, met: bool = True) -> None:
    print(f"  {text}{'' if met else '  MISSED'}", flush=True)


def report_cost(rig: Rig, load: str) -> None:
    manager = psutil.Process(rig.manager.process.pid)
    before, began = sum(manager.cpu_times()[:4]), time.monotonic()
    for _ in range(SECONDS // SCRAPE_SECONDS):
        fetch(rig.port, "/metrics").raise_for_status()
        time.sleep(SCRAPE_SECONDS)
    percent = 100 * (sum(manager.cpu_times()[:4]) - before) / (time.monotonic() - began)
    mib = manager.memory_info().rss / MIB
    report(
        f"{load}: {percent:.1f} % of a core, {mib:.0f} MiB",
        percent < MOST_PERCENT and mib < MOST_MIB,
    )


def measure_load(rig: Rig) -> None:
    tenants = []
    for count in CONTAINERS:
        while (n := len(tenants)) < count:
            tenants.append(rig.run_pod(gpu_pod(f"busy-{n}", 7, 4, card=str(n % CARDS))))
            assert rig.run(tenants[-1], "spin", "3600").stdout.readline().startswith("spinning")
        time.sleep(2)
        report_cost(rig, f"{count:3} containers launching kernels")
    rig.stop_programs()
    for tenant in tenants:
        assert rig.run(tenant, "churn", "3600").stdout.readline().startswith("churning")
    report_cost(rig, f"{len(tenants):3} containers allocating and freeing")
    rig.stop_programs()


def measure_starts(rig: Rig) -> None:
    """Beside the 100 pods of `measure_load`, whose programs have ended."""
    times, baseline = [], []
    for n in range(STARTS):
        created = rig.api.create(gpu_pod(f"new-{n}", 5, 2, card=str(n % CARDS)))
        time.sleep(0.05)  # the kubelet takes longer, to make the pod's sandbox
        rig.kubelet.seconds_in_calls = 0
        rig.kubelet.admit(created)
        rig.start_container(created)
        times.append(rig.kubelet.seconds_in_calls * 1000)
        rig.kubelet.seconds_in_calls = 0
        for resource in (CORE, MEMORY) * 2:
            rig.kubelet.call(resource, "GetDevicePluginOptions", api_pb2.Empty())
        baseline.append(rig.kubelet.seconds_in_calls * 1000)
        rig.kubelet.forget(created)
        rig.api.delete("pods", f"new-{n}")
    for what, taken in (
        ("Allocate + PreStart, both resources", times),
        ("Four empty calls", baseline),
    ):
        median, p99 = statistics.median(taken), statistics.quantiles(taken, n=100)[98]
        report(
            f"{what}: median {median:.1f} ms, p99 {p99:.1f} ms",
            taken is baseline or p99 < MOST_START_MS,
        )


def measure_registration(rig: Rig) -> None:
    times = []
    for n in range(KUBELET_RESTARTS):
        rig.kubelet.stop()
        time.sleep(0.3 + n / 100)  # so that it returns at every phase of the manager's polling
        began = time.monotonic()
        rig.kubelet.start()
        wait_for("registration", lambda: len(rig.kubelet.devices) == 2)
        times.append(rig.kubelet.listed_at - began)
    worst = max(times)
    report(
        f"Both plugins listed after a kubelet restart: worst {worst:.2f} s",
        worst < MOST_REGISTER_SECONDS,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        program = build_tenant(Path(directory))
        with Rig(f"{CARDS}x16GiB", program) as rig:
            began = time.monotonic()
            rig.start("--sample-period=1")
            print(f"gpu-manager on {CARDS} simulated cards")
            report(f"From start to both plugins listed: {rig.kubelet.listed_at - began:.1f} s")
            measure_load(rig)
            measure_starts(rig)
            measure_registration(rig)


if __name__ == "__main__":
    main()
