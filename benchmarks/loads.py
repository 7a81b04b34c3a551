"""What the library adds to calls that only NVML can size, when NVML's process list takes 4.5 ms.

The library and the manager's code for the report socket are real; the card is simulated.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from manager.monitoring.reports import Reports
from tests.native.measuring import InPod, WithoutManager
from tests.native.programs import compile_c
from tests.native.rig import Node
from vcuda.common.libraries import INTERPOSER, SIMULATED_CUDA
from vcuda.common.sizes import GIB

NVML_NS = 4_500_000
ROUNDS = 100
CASES = {
    "load": "Load a module",
    "unload": "Unload it",
    "update": "Update a graph",
    "release": "Release exported memory",
    "look": "cuMemGetInfo after an unload",
    "poll": "cuMemGetInfo, polled",
    "reuse": "Allocate what was just released, at the cap",
    "refusal": "A refusal, in a loop",
    "exit": "Unload ten modules at exit, and end",
}


def milliseconds(program: Path, case: str, environment: dict[str, str]) -> list[float] | None:
    """Each round's time, or None if a call had the wrong outcome."""
    run = subprocess.run(
        [program, case, str(ROUNDS)], env=environment, stdout=subprocess.PIPE, check=False
    )
    ended = time.monotonic() * 1000
    times = [float(word) / 1e6 for word in run.stdout.split()]
    if run.returncode:
        return None
    return [ended - times[0]] if case == "exit" else times


def summary(times: list[float] | None) -> str:
    if not times:
        return "failed"
    return f"{statistics.median(times):.3f}, {statistics.fmean(times):.3f}, {max(times):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loads", description=__doc__)
    parser.add_argument("--library", type=Path, default=INTERPOSER, help="a libvcuda.so")
    parser.add_argument("--reports", help="another version's manager/monitoring/reports.py")
    options = parser.parse_args()
    reports = runpy.run_path(options.reports)["Reports"] if options.reports else Reports
    limited = {"LD_PRELOAD": os.fspath(options.library.resolve())}
    print(f"Milliseconds a call (simulated): the median, mean and worst of {ROUNDS}")
    print(f"{'':<46}{'no limiter':>24}{'in a pod':>30}{'vcuda run':>30}")
    with (
        tempfile.TemporaryDirectory(prefix="vcuda-bench-") as name,
        Node(Path(name)) as node,
        InPod(node, NVML_NS, reports) as pod,
    ):
        alone = WithoutManager(node, NVML_NS)
        source = Path(__file__).with_suffix(".c")
        program = compile_c(Path(name) / "loads", source, SIMULATED_CUDA)
        for case, title in CASES.items():
            time.sleep(1)  # the manager regains its allowance
            environments = (
                node.unlimited().environment(),
                pod.tenant(memory=2 * GIB).environment(**limited),
                alone.tenant(memory=2 * GIB).environment(**limited),
            )
            free, in_pod, run = (summary(milliseconds(program, case, e)) for e in environments)
            print(f"{title:<46}{free:>24}{in_pod:>30}{run:>30}", flush=True)


if __name__ == "__main__":
    main()
