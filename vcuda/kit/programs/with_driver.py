"""Loads in the shapes of real programs, made of the kernel that only takes time.

Lengths are in its steps, of about a nanosecond, so that every process does the same work.
"""

import ctypes
import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vcuda.kit.probes.card import Action, card
from vcuda.kit.programs import Program
from vcuda.kit.programs.harness import host_work
from vcuda.replay.launches import Launch, write_launches

_THREAD_LOCAL_CAPTURE = 1


class _Call(NamedTuple):
    launch: Action
    card_us: float
    host_seconds: float  # of other work, before it


def sees_a_card() -> bool:
    return bool(card().driver.get("cuDeviceGetCount"))


def request(_: str) -> Program:
    """A small model at batch 1: short kernels with longer pauses, then a wait for the answer."""
    return _program([_kernel(9000, host_seconds=40e-6)] * 150, overlapped=False)


def decode(_: str) -> Program:
    """A serving engine's step: a graph, a projection and small kernels, behind the last step."""
    graph = _graph(_kernel(50_000), 100, host_seconds=3e-3)
    return _program([graph, _kernel(350_000), *[_kernel(5000)] * 12], overlapped=True)


def flood(_: str) -> Program:
    return _program([_kernel(1_000_000)] * 10, overlapped=True)


def _kernel(steps: int, host_seconds: float = 0) -> _Call:
    return _Call(card().spin(steps), steps / card().steps_per_us, host_seconds)


def _graph(kernel: _Call, count: int, host_seconds: float) -> _Call:
    driver, stream, graph = card().driver, card().stream, ctypes.c_uint64()
    driver.call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_CAPTURE)
    for _ in range(count):
        kernel.launch()
    driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    executable = driver.get("cuGraphInstantiateWithFlags", graph.value, 0)
    launch = card().prepared("cuGraphLaunch", executable, stream)
    return _Call(launch, count * kernel.card_us, host_seconds)


def _program(calls: Sequence[_Call], overlapped: bool) -> Program:
    """An overlapped pass ends by waiting for the pass before it, and any other for itself."""
    gpu = card()
    events = [gpu.new_event(), gpu.new_event()]
    turns = itertools.cycle([events, events[::-1]])

    def run() -> float:
        for call in calls:
            host_work(call.host_seconds)
            call.launch()
        this, previous = next(turns)
        gpu.driver.call("cuEventRecord", this, gpu.stream)
        gpu.driver.call("cuEventSynchronize", previous if overlapped else this)
        return 0.0

    return Program(run, lambda: gpu.driver.free_and_total()[1], functools.partial(_record, calls))


def _record(calls: Sequence[_Call], path: Path, passes: int) -> None:
    """These programs need no profiler: they know their own launches."""
    rows, functions = [], list(dict.fromkeys(calls))
    for _ in range(passes):
        for call in calls:
            start = time.perf_counter()
            host_work(call.host_seconds)
            call.launch()
            host_us = (time.perf_counter() - start) * 1e6
            rows.append(Launch(host_us, "kernel", functions.index(call), 1, call.card_us))
        card().finish()
        rows.append(Launch(0, "wait", 0, 0, 0))
    write_launches(path, rows)
