"""What the library and the simulated card assume of the driver, measured."""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

import native
from tests.native import loads
from tests.native.addresses import look_up_all, owner, plain_name
from vcuda.cuda import OUT_OF_MEMORY
from vcuda.sizes import MIB
from vcuda.tenants import TENANT_VARIABLE, Tenant


def test_the_selftest_passes(simulated):
    words = ["--simulate", "--seconds", "3"] if simulated else []
    assert subprocess.call([sys.executable, "-m", "vcuda.main", "selftest", *words]) == 0


def test_after_cuinit_each_address_handed_out_is_still_an_export(start):
    def unhooked(program, names):
        library = ctypes.CDLL("libcuda.so.1")

        def is_hooked(name):
            found = hasattr(library, name) and ctypes.cast(library[name], ctypes.c_void_p).value
            return found and owner(found)[0] == "ours"

        answers = look_up_all(program, [name for name in names if is_hooked(name)])
        theirs = {(key[1], a[2][1]) for key, a in answers.items() if a[2] and a[2][0] == "theirs"}
        return len(answers), {pair for pair in theirs if not pair[1] or is_hooked(pair[1])}

    mentioned = re.findall(rb"cu[A-Z]\w+", native.INTERPOSER.read_bytes())
    count, escaped = start(50).open().run(unhooked, {plain_name(n.decode()) for n in mentioned})
    assert count > 1000
    assert escaped == set()


def books_of(process):
    return Tenant(Path(process.run(lambda _: os.environ[TENANT_VARIABLE]))).usage()[0].memory


def test_the_runtimes_context_and_modules_reach_the_hooks(start, simulated, figures):
    roots = [Path(each) for each in [*sys.path, "/usr/local"] if each]
    patterns = ("nvidia/*/lib/libcudart.so.1?", "cuda/lib64/libcudart.so.1?")
    path = next(
        (str(p) for root in roots for pattern in patterns for p in root.glob(pattern)), None
    )
    if simulated or not path:
        pytest.skip("needs libcudart, and a real card for it to run on")
    module = (
        b".version 7.0\n.target sm_75\n.address_size 64\n.visible .global .b8 big[268435456];\n"
    )

    def load_module(_):
        runtime, library, address = ctypes.CDLL(path), ctypes.c_void_p(), ctypes.c_void_p()
        runtime.cudaLibraryLoadData(ctypes.byref(library), module, None, None, 0, None, None, 0)
        return runtime.cudaLibraryGetGlobal(ctypes.byref(address), None, library, b"big")

    process = start(50)
    assert process.run(lambda _: ctypes.CDLL(path).cudaFree(None)) == 0
    figures["runtime context, MiB on the books"] = (context := books_of(process)) / MIB
    assert context > 50 * MIB
    assert process.run(load_module) == 0
    time.sleep(1)
    assert books_of(process) >= context + 256 * MIB
    refusal = process.run(lambda _: ctypes.CDLL(path).cudaMalloc(bytes(8), ctypes.c_size_t(2**34)))
    assert refusal == OUT_OF_MEMORY


def bracket_times(program, nanoseconds, launches=1, count=50):
    """Microseconds by events, and by the host's clock, for kernels of about that length."""
    driver, elapsed = program.driver, ctypes.c_float()
    launch = loads.kernel(program, int(nanoseconds * program.speed))
    first, last = (driver.get("cuEventCreate", 0) for _ in range(2))
    by_events, by_clock = [], []
    for _ in range(count):
        began = time.perf_counter()
        driver.call("cuEventRecord", first, 0)
        for _ in range(launches):
            launch()
        driver.call("cuEventRecord", last, 0)
        driver.call("cuEventSynchronize", last)
        by_clock.append((time.perf_counter() - began) * 1e6)
        driver.call("cuEventElapsedTime", ctypes.byref(elapsed), first, last)
        by_events.append(elapsed.value * 1000)
    return statistics.median(by_events), statistics.median(by_clock)


@pytest.fixture
def timer(start):
    process = start(None).open(kernels=True)
    process.run(lambda program: setattr(program, "speed", program.spinner.steps_per_second() / 1e9))
    return process


def test_events_count_time_switched_out_and_the_slice_is_in_the_tested_range(start, timer, figures):
    alone, _ = timer.run(bracket_times, 20 * loads.MS, count=9)
    speed = timer.run(lambda program: program.speed)
    start(None).open(kernels=True).begin(loads.flood, int(20 * loads.MS * speed))
    time.sleep(0.2)
    beside, _ = timer.run(bracket_times, 20 * loads.MS, count=9)
    _, waited = timer.run(bracket_times, 10 * loads.US)
    figures["event time beside a flood / alone"] = round(beside / alone, 2)
    figures["the driver's slice, ms"] = round(waited / 1000, 2)
    assert beside / alone > 1.5
    assert 500 < waited < 4500


def test_events_add_little_to_a_short_kernel(timer, figures):
    single, _ = timer.run(bracket_times, 10 * loads.US, count=500)
    batch, _ = timer.run(bracket_times, 10 * loads.US, launches=200, count=9)
    figures["event bias at 10 us, us"] = round(single - batch / 200, 1)
    assert single - batch / 200 < 40  # the most that the library takes off


def test_nvml_shows_a_process_its_memory(bench, start, figures):
    def listed():
        card = pynvml.nvmlDeviceGetHandleByUUID(bench.card)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        return {each.pid: each.usedGpuMemory or 0 for each in processes}

    before, process = sum(listed().values()), start(50).open()
    context = sum(listed().values()) - before
    process.get("cuMemAlloc_v2", 256 * MIB)
    figures["NVML uses our PIDs"] = process.pid in listed()
    figures["a context by NVML, MiB"] = context / MIB
    figures["a context on the books, MiB"] = books_of(process) / MIB - 256
    assert sum(listed().values()) - before - context == pytest.approx(256 * MIB, abs=4 * MIB)
    assert books_of(process) >= 0.9 * context + 256 * MIB
