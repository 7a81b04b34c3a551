"""Holding a stream on a word of host memory, as the library does to time a short kernel."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Iterator

from vcuda.kit.probes.card import Action, card, timed_ns, typical
from vcuda.kit.probes.costs import host_ns

_PORTABLE_AND_MAPPED = 0x01 | 0x02
_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ
_SAMPLES = 200


class Gate:
    def __init__(self) -> None:
        size = ctypes.sizeof(ctypes.c_uint32)
        host = card().driver.get("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED)
        self.address = card().driver.get("cuMemHostGetDevicePointer_v2", host, 0)
        self.word = ctypes.c_uint32.from_address(host)
        self.word.value = 0

    def waiting_for(self, value: int) -> tuple[str, int, int, int, int]:
        return "cuStreamWaitValue32_v2", card().stream, self.address, value, _AT_LEAST

    def shut(self) -> None:
        card().driver.call(*self.waiting_for(self.word.value + 1))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.shut()
        try:
            yield
        finally:
            self.word.value += 1

    def bracket_ns(self, action: Action) -> float:
        """By [wait, event, action, event, store]."""
        gpu, samples = card(), []
        first, last = gpu.new_event(), gpu.new_event()
        begin, end = gpu.recorder(first), gpu.recorder(last)
        for _ in range(_SAMPLES):
            with self.held():
                begin()
                action()
                end()
            gpu.finish()
            samples.append(gpu.elapsed_ns(first, last))
        return typical(samples)


@functools.cache
def _gate() -> Gate:
    return Gate()


def costs() -> dict[str, float]:
    """Call it first, since it watches the word being made."""
    free, _ = card().driver.free_and_total()
    gate = _gate()
    with gate.held():
        pass
    card().finish()
    return {
        "card_bytes": free - card().driver.free_and_total()[0],
        "wait_call_ns": host_ns(*gate.waiting_for(gate.word.value)),
    }


def release(held_seconds: float, count: int) -> dict[str, float]:
    """The time from the store until the host sees the event behind the gate."""
    gpu, event = card(), card().new_event()
    waits, leaks = [], 0

    def poll() -> None:
        while not gpu.is_done(event):
            pass

    for _ in range(count):
        with _gate().held():
            gpu.recorder(event)()
            time.sleep(held_seconds)
            leaks += gpu.is_done(event)
        waits.append(timed_ns(poll))
    return {"typical_ns": typical(waits), "longest_ns": max(waits), "leaks": leaks}


def accuracy(microseconds: float) -> dict[str, float]:
    kernel = card().spin_for(microseconds)
    empty = _gate().bracket_ns(lambda: None)
    return {
        "empty_ns": empty,
        "gated_ns": _gate().bracket_ns(kernel) - empty,
        "back_to_back_ns": card().back_to_back_ns(kernel),
    }


def hold() -> None:
    """Leave a kernel behind the shut gate, until `let_go`."""
    _gate().shut()
    card().spin(1)()


def let_go() -> None:
    _gate().word.value += 1
    card().finish()
