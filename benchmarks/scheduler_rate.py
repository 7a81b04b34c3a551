"""Pods bound a second by the real kube-scheduler, with gpu-admission and with no extender.

It starts a cluster of its own, which needs root. The nodes are objects with no kubelet.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import yaml

from tests.e2e.harness import PODS, Cluster, container, pod
from tests.fakes.objects import CORE, MEMORY, cards, node
from tests.waiting import wait_for
from vcuda.kube import Informer, Pod, connect

ROOT = Path(__file__).parents[1]
NODES = 1000
PODS_A_ROUND = 1000
WARM_UP = 100  # binds that are not timed
ROUNDS = 3
MOST_ROUNDS = 8
QUIET_CORES = 0.2  # a round counts only if the rest of the machine used less
SIZES = [(10, 4), (25, 16), (50, 32), (100, 64)]


class Binds:
    """When each pod was first seen bound."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def replace(self, pods) -> None:
        for one in pods:
            self.update(one)

    def update(self, changed: Pod) -> None:
        if changed.spec.node_name:
            self.times.setdefault(changed.metadata.uid, time.monotonic())

    def delete(self, _gone: Pod) -> None:
        pass


def create_all(cluster: Cluster, path: str, manifests) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda one: cluster.request("POST", path, one), manifests))


def gpu_pod(number: int):
    core, memory = SIZES[number % len(SIZES)]
    main = container("main", {CORE: core, MEMORY: memory})
    return pod(f"p{number}", main, tolerations=[{"operator": "Exists"}])


def outside_cpu_seconds() -> float:
    """The machine's, less that of the cluster, whose processes are the only ones visible here."""
    machine = psutil.cpu_times()
    seen = (process.info["cpu_times"] for process in psutil.process_iter(["cpu_times"]))
    return machine.user + machine.nice + machine.system - sum(sum(t[:4]) for t in seen if t)


def rate(cluster: Cluster, config: dict) -> tuple[float, float]:
    """Pods a second, and the cores busy outside. The pods all wait before the scheduler starts."""
    cluster.use_scheduler(config)
    cluster.stop("scheduler")
    create_all(cluster, PODS, map(gpu_pod, range(PODS_A_ROUND)))
    binds = Binds()
    watcher = Informer(connect(str(cluster.kubeconfig)), PODS, Pod, binds)
    watcher.start()
    watcher.synced.wait()
    began, outside = time.monotonic(), outside_cpu_seconds()
    cluster.start("scheduler")
    wait_for("every pod to be bound", lambda: len(binds.times) == PODS_A_ROUND, timeout=300)
    disturbance = (outside_cpu_seconds() - outside) / (time.monotonic() - began)
    watcher.stop()
    cluster.request("DELETE", f"{PODS}?gracePeriodSeconds=0")
    times = sorted(binds.times.values())[WARM_UP:]
    return (len(times) - 1) / (times[-1] - times[0]), disturbance


def measure(cluster: Cluster) -> None:
    for part in ("controllers", "kubelet", "containerd"):
        cluster.stop(part)
    nodes = (node(f"gpu-{n}", cards(*[16] * 8, prefix=f"GPU-{n}-")) for n in range(NODES))
    create_all(cluster, "/api/v1/nodes", nodes)
    ours = yaml.safe_load((ROOT / "deploy" / "scheduler-config.yaml").read_text())
    print(f"Pods bound a second, {NODES} nodes, all scored")
    ratios = []
    for _ in range(MOST_ROUNDS):
        alone, before = rate(cluster, ours | {"extenders": []})
        extender = cluster.daemon("gpu-admission", "--kubeconfig", cluster.kubeconfig)
        extended, during = rate(cluster, ours)
        extender.stop()
        quiet = max(before, during) < QUIET_CORES
        note = "" if quiet else f" (left out: {before:.1f} and {during:.1f} cores busy outside)"
        print(f"  no extender {alone:.0f}, gpu-admission {extended:.0f}{note}", flush=True)
        ratios += [extended / alone] * quiet
        if len(ratios) == ROUNDS:
            break
    print(f"  median ratio {statistics.median(ratios):.2f}" if ratios else "  no round was quiet")


def main() -> None:
    if directory := os.environ.get("CLUSTER_INSIDE"):
        measure(Cluster(Path(directory)))
    elif os.geteuid() != 0:
        print("SKIPPED scheduler_rate: its cluster needs root", file=sys.stderr)
    else:
        inside = [sys.executable, "-m", "benchmarks.scheduler_rate"]
        sys.exit(subprocess.call([ROOT / "tests" / "e2e" / "run", "--exec", *inside]))


if __name__ == "__main__":
    main()
