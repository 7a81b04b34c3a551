"""Programs as people run them. Each `with_` module imports its framework, so the kit loads one only
in a process of the Python that has it. In a rehearsal they compute on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Program:
    """A program that has been set up, and is ready for its first pass."""

    run: Callable[[], float]  # one request or step; returns a figure that depends on its results
    card_size: Callable[[], int]  # as the framework sees it
    record: Callable[[Path, int], None]  # writes a trace or a launch list of so many passes
    tuned_ms: Callable[[], float] | None = None  # times a kernel as the framework's tuner does


@dataclass(frozen=True)
class Entry:
    """Where a program is: a function that takes "cuda" or "cpu", and returns a Program."""

    module: str
    function: str
    packages: tuple[str, ...] = ()
    tolerance: float = 1e-4  # between the results of two runs, as a fraction
    has_cpu_form: bool = True


PROGRAMS = {
    # These need only the driver, and run on the simulated card too.
    "spin-request": Entry("with_driver", "request"),
    "spin-decode": Entry("with_driver", "decode"),
    "spin-flood": Entry("with_driver", "flood"),
    # cuDNN's tuner may choose other algorithms in each run, and they round differently.
    "training": Entry("with_torch", "training", ("torch",), tolerance=2e-2),
    "bert": Entry("with_transformers", "bert", ("torch", "transformers")),
    "generate": Entry("with_transformers", "generate", ("torch", "transformers")),
    "decode": Entry("with_torch", "decode", ("torch",), has_cpu_form=False),
    "jax": Entry("with_jax", "convolutions", ("jax",)),
    "triton": Entry("with_triton", "autotuned", ("torch", "triton")),
    "cupy": Entry("with_cupy", "transforms", ("cupy",), has_cpu_form=False),
    "exact-training": Entry("with_torch", "exact_training", ("torch",)),
    "workers": Entry("with_torch", "workers", ("torch",)),
    "graphs": Entry("with_torch", "graphs", ("torch",), has_cpu_form=False),
    "compiled": Entry("with_torch", "compiled", ("torch",)),
}
