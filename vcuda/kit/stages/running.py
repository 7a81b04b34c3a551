"""A program in a process, as the stages `programs` and `limits` both run it."""

import math
import sys
import time
from collections.abc import Sequence

from vcuda.kit.process import Process
from vcuda.kit.programs import PROGRAMS, harness
from vcuda.kit.server import Skipped
from vcuda.kit.steps import Lab
from vcuda.replay.launches import Launch, read_launches

CHARGED = ("kernel", "memset", "copy")  # the calls that the library hooks and times
# What XLA logs when the kernel that its tuner queues first gives up waiting for the host.
_TUNER_TIMEOUT = "Delay kernel timed out"


class Running:
    def __init__(self, lab: Lab, name: str, core: int | None) -> None:
        self.name, self._lab = name, lab
        frameworks = bool(PROGRAMS[name].packages)
        self.on_card = not (frameworks and lab.setting.simulated)
        self.device = "cuda" if self.on_card else "cpu"
        self.process: Process = lab.start(
            core, lab.setting.frameworks if frameworks else sys.executable
        )
        self.results: list[float] = []
        self.load_seconds = math.nan

    def load(self) -> None:
        start = time.monotonic()
        self.results = self.process.call(harness.load, self.name, self.device)
        self.load_seconds = time.monotonic() - start

    def speed(self) -> float:
        """Passes a second."""
        return self.process.call(harness.passes_a_second, self._lab.setting.seconds)

    def launches(self) -> list[Launch]:
        """Those of a few passes. Do this last: a profiler slows the process from then on."""
        path = self.process.log.with_suffix(".json" if PROGRAMS[self.name].packages else ".csv")
        self.process.call(harness.record, str(path))
        launches = read_launches(path)
        while [launch.call for launch in launches[-2:]] == ["wait", "wait"]:
            launches.pop()  # the profiler's own, as it stopped
        return launches

    def said(self) -> list[str]:
        """The library's first messages."""
        return self.process.lines_with("vcuda: ")[:5]

    def against(self, unlimited: "Running") -> dict[str, object]:
        """How its start under the library compares with one without."""
        figures: dict[str, object] = {
            "library_said": self.said(),
            "load_seconds": [unlimited.load_seconds, self.load_seconds],
        }
        if PROGRAMS[self.name].packages:  # the others compute nothing
            pairs = list(zip(unlimited.results, self.results, strict=True))
            tolerance = PROGRAMS[self.name].tolerance
            figures["same_results"] = all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)
            figures["results"] = [f"{a:.7g} {b:.7g}" for a, b in pairs]
        if "jax" in PROGRAMS[self.name].packages and self.on_card:
            timeouts = [len(each.process.lines_with(_TUNER_TIMEOUT)) for each in (unlimited, self)]
            figures["tuner_timeouts"] = timeouts
        return figures


def start(lab: Lab, tenants: Sequence[tuple[str, int]]) -> tuple[list[Running], list[Running]]:
    """For each program and share, a process without the library and one with, not yet loaded."""
    unlimited = [Running(lab, name, None) for name, _ in tenants]
    limited = [Running(lab, name, core) for name, core in tenants]
    imports = [
        each.process.begin(harness.import_framework, each.name, each.device)
        for each in (*unlimited, *limited)
    ]
    for wait in imports:
        wait()
    # Asked only without the library: with it, a missing card would be our fault, and no skip.
    for each in unlimited:
        if each.on_card and not each.process.call(harness.sees_a_card, each.name):
            raise Skipped("its framework sees no card")
    return unlimited, limited
