"""What steps call in a program's process."""

import functools
import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from vcuda.kit.programs import PROGRAMS, Program
from vcuda.kit.server import Skipped

RESULT_PASSES = 10
RECORDED_PASSES = 3
# It also spends the credit that a tenant saved while it was idle.
_WARM_UP_SECONDS = 0.5
# The profiler drops work that seems to lie outside its window, and the card's clock may be off.
_PROFILER_MARGIN_SECONDS = 0.05
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1"}

_loaded: list[Program] = []


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{PROGRAMS[name].module}")


def _require(*packages: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Skipped(f"there is no {package}")


def import_framework(name: str, device: str) -> None:
    """This leaves the card alone, so that several processes can do it at once."""
    _require(*PROGRAMS[name].packages)
    if device == "cpu":
        if not PROGRAMS[name].has_cpu_form:
            raise Skipped("it cannot run on the CPU")
        os.environ.update(_ON_THE_CPU)
    _module(name)


def sees_a_card(name: str) -> bool:
    return bool(_module(name).sees_a_card())


def load(name: str, device: str) -> list[float]:
    """Set the program up, and return the results of its first passes, in which it tunes."""
    _loaded.append(getattr(_module(name), PROGRAMS[name].function)(device))
    return [_loaded[0].run() for _ in range(RESULT_PASSES)]


def card_size() -> int:
    return _loaded[0].card_size()


def tuned_ms() -> float | None:
    return _loaded[0].tuned_ms() if _loaded[0].tuned_ms else None


def passes_a_second(seconds: float, in_company: bool = False) -> float:
    """In company it carries on past the end, for neighbours that started late."""

    def rate(duration: float) -> float:
        start, passes = time.monotonic(), 0
        while time.monotonic() - start < duration:
            _loaded[0].run()
            passes += 1
        return passes / (time.monotonic() - start)

    rate(_WARM_UP_SECONDS)
    measured = rate(seconds)
    if in_company:
        rate(_WARM_UP_SECONDS)
    return measured


def record(path: str) -> None:
    _loaded[0].record(Path(path), RECORDED_PASSES)


def profiled(run: Callable[[], object], *, sync: bool = False) -> Callable[[Path, int], None]:
    """A recorder by PyTorch's profiler, which sees all of a process's kernels, whoever launches.

    Of waits it sees only the runtime's. With `sync`, one of those follows each pass.
    """
    return functools.partial(_profile, run, sync)


def _profile(run: Callable[[], object], sync: bool, path: Path, passes: int) -> None:
    _require("torch")
    import torch

    if not torch.cuda.is_available():
        raise Skipped("PyTorch sees no card, so its profiler cannot record the launches")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.cuda.synchronize()
        time.sleep(_PROFILER_MARGIN_SECONDS)
        for _ in range(passes):
            run()
            if sync:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        time.sleep(_PROFILER_MARGIN_SECONDS)
    profiler.export_chrome_trace(str(path))


def host_work(seconds: float) -> None:
    """Keep the CPU busy, as a program's own code does. A sleep would overshoot."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
