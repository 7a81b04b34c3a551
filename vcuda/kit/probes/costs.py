"""What calls cost on the host and on the card, with no neighbour."""

import ctypes
import functools
import itertools
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vcuda.common.sizes import MIB
from vcuda.kit.probes import card as cards
from vcuda.kit.probes.card import ONE_WARP, card, parameters, timed_ns, typical, widened
from vcuda.kit.probes.kernels import unseen_ptx
from vcuda.selftest import routes

# CUdevice_attribute
_ATTRIBUTES = {
    "multiprocessors": cards.MULTIPROCESSORS,
    "compute_mode": 20,
    "capability_major": 75,
    "capability_minor": 76,
    "preempts_kernels": 90,
    "mps": 133,
}
_BATCH = 50


def attributes() -> dict[str, int]:
    return {name: card().attribute(number) for name, number in _ATTRIBUTES.items()}


def host_ns(name: str, *arguments: Any) -> float:
    """A call's time, less that of ctypes passing the same arguments to a trivial function."""
    card().driver.call(name, *arguments)
    wide = widened(arguments)

    def each_ns(function: Any) -> float:
        start = time.perf_counter_ns()
        for _ in range(_BATCH):
            function(*wide)
        spent = time.perf_counter_ns() - start
        card().finish()
        return spent / _BATCH

    real, trivial = card().driver.function(name), ctypes.CDLL(None).getpagesize
    return typical([each_ns(real) - each_ns(trivial) for _ in range(40)])


def on_the_host() -> dict[str, float]:
    gpu = card()
    first, last, stream = gpu.new_event(), gpu.new_event(), gpu.stream
    gpu.recorder(first)()
    launch = gpu.launch_arguments(gpu.spinner.function, ONE_WARP, 1)
    figures = {
        "launch_ns": host_ns("cuLaunchKernel", *launch),
        "event_ns": host_ns("cuEventRecord", last, stream),
        "event_query_ns": host_ns("cuEventQuery", last),
        "elapsed_time_ns": host_ns(
            "cuEventElapsedTime", ctypes.byref(ctypes.c_float()), first, last
        ),
    }
    return figures | {"query_ns": (figures["event_query_ns"] + figures["elapsed_time_ns"]) / 2}


def launch_ex_ns() -> float:
    # CUlaunchConfig: the grid, the block, shared bytes, the stream, and no attributes.
    config = struct.pack("7IQQI4x", 1, 1, 1, ONE_WARP.threads, 1, 1, 0, card().stream, 0, 0)
    return host_ns("cuLaunchKernelEx", config, card().spinner.function, parameters(1), None)


def on_the_card() -> dict[str, float]:
    """`gap_ns` includes an empty kernel's own time, and `start_ns` the report of its end."""
    gpu = card()
    empty, short = gpu.spin(1), gpu.spin_for(10)
    gap, queued = gpu.back_to_back_ns(empty), gpu.back_to_back_ns(short)
    with_event = gpu.back_to_back_ns(short, gpu.recorder(gpu.new_event()))
    finish, waits = gpu.prepared("cuStreamSynchronize", gpu.stream), []
    for _ in range(500):
        empty()
        waits.append(timed_ns(finish) - timed_ns(finish))  # the second finds nothing to wait for
    return {
        "gap_ns": gap,
        "event_card_ns": with_event - queued,
        "start_ns": typical(waits) - gap,
        "event_bias_ns": gpu.bracket_ns(short, 500) - queued,
    }


def query_latency(other_thread: str, seconds: float) -> dict[str, float]:
    """How long cuEventQuery takes while another thread `allocates` or `loads` modules."""
    gpu, numbers, stop = card(), itertools.count(), threading.Event()
    driver = gpu.driver
    chores: dict[str, Callable[[], None]] = {
        "allocates": lambda: routes.linear(driver, 1024 * MIB)(),
        "loads": lambda: driver.call(
            "cuModuleUnload", driver.get("cuModuleLoadData", unseen_ptx(next(numbers)))
        ),
    }

    def keep_at_it() -> list[int]:
        driver.call("cuCtxSetCurrent", gpu.context)
        lengths = [timed_ns(chores[other_thread])]
        while not stop.is_set():
            lengths.append(timed_ns(chores[other_thread]))
        return lengths

    event, waits = gpu.new_event(), []
    gpu.recorder(event)()
    query = functools.partial(gpu.is_done, event)
    with ThreadPoolExecutor() as pool:
        chore = pool.submit(keep_at_it)
        try:
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                waits.append(timed_ns(query))
                time.sleep(100e-6)
        finally:
            stop.set()
    return {
        "typical_ns": typical(waits),
        "longest_ns": max(waits),
        "other_call_ns": typical(chore.result()),
    }
