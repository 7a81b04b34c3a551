"""What ten times the usual size costs: of a container, of a node, and of a cluster.

Each row gives a figure at both sizes, and their ratio. None should grow faster than the size.
"""

import gc
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import scheduler_latency
from benchmarks._share_cases import Figures
from benchmarks.node import report
from benchmarks.overhead import timed_calls
from tests.e2e.tenant import build_tenant, fetch
from tests.fakes.apiserver import ApiServer
from tests.manager.rig import Rig, gpu_pod
from tests.native.programs import compile_c
from tests.native.rig import Node
from tests.waiting import eventually
from vcuda.common.libraries import SIMULATED_CUDA
from vcuda.common.sizes import MIB, TIB

SECONDS = 10
SHARE = 50
MOST_GROWTH = 11  # ten, and the noise of one run
SMALL_CONTEXT = 4 * MIB  # so that a hundred fit a card


def cpu_seconds(pids: Iterable[int]) -> float:
    """From the scheduler's count, since ticks are too coarse for processes that mostly sleep."""
    threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(pids: Iterable[int]) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / MIB


def container(tenant: Path, timer: Path, processes: int) -> Figures:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        node = stack.enter_context(Node(directory, context_bytes=SMALL_CONTEXT))
        guest = node.tenant(SHARE, TIB, managed=True)  # so it does not list processes in NVML

        def start_all(running: ExitStack, *words: str) -> None:
            options = {"env": guest.environment(), "stdout": subprocess.PIPE}
            crowd = [subprocess.Popen([tenant, *words], **options) for _ in range(processes)]
            for process in crowd:
                running.enter_context(process)
                running.callback(process.kill)
            assert not any(process.stdout.readline().startswith(b"failed") for process in crowd)
            guest.pids[:] = [process.pid for process in crowd]

        with ExitStack() as holding:
            node.simulator.configure(zero_cost=True)
            start_all(holding, "alloc", "2", "hold")
            figures = {
                "CPU time to start them all, ms": 1000 * cpu_seconds(guest.pids),
                "Resident MiB of them all": resident_mib(guest.pids),
            }
            figures["Allocating and freeing, ns"] = timed_calls(timer, guest, "allocate", 0, MIB)[0]
            figures["Asking for the free memory, us"] = timed_calls(timer, guest, "ask")[0] / 1000
            node.simulator.configure(zero_cost=False)
        start_all(stack, "spin", "3600")
        time.sleep(3)
        before = cpu_seconds(guest.pids)
        (share,) = node.shares([guest], SECONDS)
        figures["All launching: % of a core"] = 100 * (cpu_seconds(guest.pids) - before) / SECONDS
        return figures | {f"All launching: share, of {SHARE}": share}


def node(tenant: Path, containers: int) -> Figures:
    with Rig("8x32GiB", tenant) as rig:
        rig.simulator.configure(context_bytes=SMALL_CONTEXT)
        manager = [rig.start("--sample-period=1").manager.process.pid]
        starts = []
        for n in range(containers):
            rig.kubelet.seconds_in_calls = 0
            owner = rig.run_pod(gpu_pod(f"p{n}", 1, 2, card=str(n % 8)))
            starts.append(1000 * rig.kubelet.seconds_in_calls)
            assert rig.run(owner, "alloc", "2", "hold").stdout.readline() == "allocated 2\n"
        time.sleep(3)
        before = cpu_seconds(manager)
        fetch(rig.port, "/metrics").raise_for_status()
        time.sleep(SECONDS)
        return {
            "Starting one of the last, ms": statistics.median(starts[-10:]),
            "% of a core, with one scrape": 100 * (cpu_seconds(manager) - before) / SECONDS,
            "Resident MiB": resident_mib(manager),
        }


def cluster(nodes: int) -> Figures:
    api = ApiServer()
    names = scheduler_latency.fill(api, nodes, 10 * nodes)
    with scheduler_latency.extender(api) as (connection, pid):
        eventually(lambda: scheduler_latency.is_ready(connection), timeout=300)
        figures = {"CPU time until ready, s": cpu_seconds([pid])}
        filters = list(scheduler_latency.schedule(api, connection, names, 200))
        figures |= {"Filter, ms": statistics.median(filters), "Resident MiB": resident_mib([pid])}
    api.close()
    return figures


def compare(title: str, measure: Callable[[int], Figures], usual: int) -> None:
    few, many = measure(usual), measure(10 * usual)
    print(f"{title:<42}{usual:>9}{10 * usual:>9}")
    for name in few:
        ratio = many[name] / few[name]
        report(f"{name:<40}{few[name]:9.1f}{many[name]:9.1f}   x {ratio:.1f}", ratio <= MOST_GROWTH)


def main() -> None:
    gc.disable()  # collecting the mocks' objects would be timed as the daemons' work
    with tempfile.TemporaryDirectory() as name:
        tenant, source = build_tenant(Path(name)), Path(__file__).with_name("overhead.c")
        timer = compile_c(Path(name) / "overhead", source, SIMULATED_CUDA)
        compare("Processes in a container", lambda count: container(tenant, timer, count), 10)
        compare("Containers on a node", lambda count: node(tenant, count), 25)
    compare("Nodes in a cluster, with ten pods each", cluster, 500)


if __name__ == "__main__":
    main()
