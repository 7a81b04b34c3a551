"""What the library adds to calls and to processes, on a simulated card whose work is free."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks._peer import NOBODY, VCUDA, Limiter, add_peer_flags, limiters
from tests.native.loads import MS
from tests.native.programs import compile_c
from tests.native.rig import Guest, Node
from vcuda.common.libraries import SIMULATED_CUDA
from vcuda.common.sizes import GIB, KIB, MIB, TIB

RUNS = 5
CROWD = 200


def timed_calls(program: Path, guest: Guest, *words: object) -> tuple[float, float]:
    """Nanoseconds and driver calls for one round."""
    command = [program, *map(str, words)]
    output = subprocess.check_output(command, env=guest.environment(), text=True, timeout=30)
    nanoseconds, calls = map(float, output.split())
    return nanoseconds, calls


def start_microseconds(guest: Guest) -> float:
    environment, times = guest.environment(), []
    for _ in range(100):
        start = time.perf_counter()
        os.waitpid(os.posix_spawn("/bin/true", ["true"], environment), 0)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def resident_kib(guest: Guest, uses_cuda: bool) -> float:
    process = guest.open(kernels=True) if uses_cuda else guest.start()
    process.run(lambda p: uses_cuda and [p.spinner.launcher(1, 0, n)() for n in range(1, 999)])
    resident = psutil.Process(process.pid).memory_info().rss
    process.kill()
    return float(resident / KIB)


def crowd_milliseconds(program: Path, guest: Guest) -> float:
    start, environment = time.perf_counter(), guest.environment()
    crowd = [subprocess.Popen([program, "context"], env=environment) for _ in range(CROWD)]
    if {process.wait() for process in crowd} != {0}:
        raise RuntimeError("a process got no context")
    return (time.perf_counter() - start) * 1000


def compare(
    title: str, node: Node, chosen: list[Limiter], measure: Callable[[Guest], float]
) -> None:
    """Runs alternate, so that a change in the machine's speed falls on all alike."""
    figures: dict[Limiter, list[float]] = {limiter: [] for limiter in chosen}
    for _ in range(RUNS):
        for limiter in list(figures):
            try:
                figures[limiter].append(measure(limiter.guest(node, 50, memory=512 * GIB)))
            except Exception as error:
                if limiter in (VCUDA, NOBODY):
                    raise
                print(f"  the peer failed: {str(error)[:200]!r}")
                del figures[limiter]
    base = statistics.median(figures.pop(NOBODY))
    added = (f"{each.name} {statistics.median(f) - base:+.2f}" for each, f in figures.items())
    print(f"{title:<58} no limiter {base:9.2f}   {'   '.join(added)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    add_peer_flags(parser)
    chosen = limiters(parser.parse_args())
    print(f"Overhead (simulated), the median of {RUNS} runs")
    with (
        tempfile.TemporaryDirectory(prefix="vcuda-bench-") as name,
        Node(Path(name), f"{TIB}B", zero_cost=True) as node,
    ):
        source = Path(__file__).with_suffix(".c")
        program = compile_c(Path(name) / "overhead", source, SIMULATED_CUDA)
        for column, title in enumerate(("ns", "other driver calls")):
            compare(
                f"a launch, {title}",
                node,
                chosen,
                lambda g, c=column: timed_calls(program, g, "launch")[c],
            )
        for live in (1_000, 100_000):
            for size in (4 * KIB, 2 * MIB):
                words = ("allocate", live, size)
                title = f"allocate and free {size // KIB} KiB beside {live} others, ns"
                compare(title, node, chosen, lambda g, w=words: timed_calls(program, g, *w)[0])
        compare("starting /bin/true, us", node, chosen, start_microseconds)
        compare("resident without CUDA, KiB", node, chosen, lambda g: resident_kib(g, False))
        compare("resident after 1000 kernels, KiB", node, chosen, lambda g: resident_kib(g, True))
        node.simulator.configure(context_ns=300 * MS)
        title = f"{CROWD} processes at once, a context taking 300 ms, ms"
        compare(title, node, chosen, lambda guest: crowd_milliseconds(program, guest))


if __name__ == "__main__":
    main()
