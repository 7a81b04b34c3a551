"""A process's card, with the few moves of which every probe is made."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vcuda.host.cuda import NOT_READY, CudaError, Driver
from vcuda.workload import Spinner

Action = Callable[[], None]

# CUdevice_attribute
MULTIPROCESSORS, _THREADS_EACH, _SHARED_BYTES_EACH = 16, 39, 81
_NON_BLOCKING = 1
_BLOCK_THREADS = 512  # divides what a multiprocessor holds, on every card
_MOST_SHARED_BYTES, _RESERVED_SHARED_BYTES = 48 << 10, 1 << 10  # for a block
_WARM_UP_SECONDS = 0.2
_BLOCKER_US = 10_000


class Shape(NamedTuple):
    blocks: int = 1
    threads: int = 32
    shared_bytes: int = 0


ONE_WARP = Shape()


def typical(samples: Sequence[float]) -> float:
    """The mean of the middle half: finer than the clock's tick, and blind to a host's stalls."""
    quarter = len(samples) // 4
    return statistics.fmean(sorted(samples)[quarter : len(samples) - quarter])


def timed_ns(action: Callable[[], object]) -> int:
    start = time.perf_counter_ns()
    action()
    return time.perf_counter_ns() - start


def widened(arguments: Sequence[Any]) -> list[Any]:
    return [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]


def parameters(*values: int) -> Any:
    """A kernel's 64-bit arguments, as the launch calls take them."""
    pointers = [ctypes.pointer(ctypes.c_uint64(value)) for value in values]
    return (ctypes.POINTER(ctypes.c_uint64) * len(values))(*pointers)


class Card:
    def __init__(self) -> None:
        self.driver = Driver()
        self.context = self.driver.open_card()
        self.spinner = Spinner(self.driver)
        self.stream = self.new_stream()
        # A kernel's first launch loads it, and may wait for other work: get that over with.
        self.spin(1)()
        self.finish()

    def attribute(self, number: int) -> int:
        return self.driver.get("cuDeviceGetAttribute", number, 0)

    def shape(self, full: bool) -> Shape:
        """One warp, or all the threads and most of the shared memory that the card holds."""
        if not full:
            return ONE_WARP
        blocks_each = self.attribute(_THREADS_EACH) // _BLOCK_THREADS
        shared = self.attribute(_SHARED_BYTES_EACH) // blocks_each - _RESERVED_SHARED_BYTES
        shared = min(max(shared, 0), _MOST_SHARED_BYTES)
        return Shape(self.attribute(MULTIPROCESSORS) * blocks_each, _BLOCK_THREADS, shared)

    def new_stream(self) -> int:
        return self.driver.get("cuStreamCreate", _NON_BLOCKING)

    def new_event(self) -> int:
        return self.driver.get("cuEventCreate", 0)

    def prepared(self, name: str, *arguments: Any) -> Action:
        """A driver call with its arguments made ready, so that Python adds little to it."""
        function, wide = self.driver.function(name), widened(arguments)

        def call() -> None:
            if code := function(*wide):
                raise CudaError(name, code)

        return call

    def launch_arguments(self, function: int, shape: Shape, *values: int) -> tuple[Any, ...]:
        sides = (shape.blocks, 1, 1, shape.threads, 1, 1)
        return (function, *sides, shape.shared_bytes, self.stream, parameters(*values), None)

    def spin(self, steps: int, shape: Shape = ONE_WARP) -> Action:
        arguments = self.launch_arguments(self.spinner.function, shape, steps)
        return self.prepared("cuLaunchKernel", *arguments)

    def spin_for(self, microseconds: float, shape: Shape = ONE_WARP) -> Action:
        """The length is that for one warp. A full card of them takes a few times longer."""
        return self.spin(round(microseconds * self.steps_per_us), shape)

    @functools.cached_property
    def steps_per_us(self) -> float:
        """Measured at its first use, which should be before a neighbour starts."""
        until = time.monotonic() + _WARM_UP_SECONDS  # an idle card's clock is slow
        while time.monotonic() < until:
            self.spinner.steps_per_second()
        return self.spinner.steps_per_second() / 1e6

    def recorder(self, event: int) -> Action:
        return self.prepared("cuEventRecord", event, self.stream)

    def finish(self) -> None:
        self.driver.call("cuStreamSynchronize", self.stream)

    def is_done(self, event: int) -> bool:
        code = self.driver.function("cuEventQuery")(ctypes.c_uint64(event))
        if code not in (0, NOT_READY):
            raise CudaError("cuEventQuery", code)
        return not code

    def elapsed_ns(self, first: int, last: int) -> float:
        milliseconds = ctypes.c_float()
        self.driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), first, last)
        return milliseconds.value * 1e6

    def bracket_ns(self, action: Action, count: int) -> float:
        """The time between an event before the action and one after it, on an idle stream."""
        first, last = self.new_event(), self.new_event()
        begin, end, samples = self.recorder(first), self.recorder(last), []
        for _ in range(count):
            begin()
            action()
            end()
            self.finish()
            samples.append(self.elapsed_ns(first, last))
        return typical(samples)

    def back_to_back_ns(self, *actions: Action, count: int = 100) -> float:
        """The card's time for one round of the actions, when it never waits for the host.

        Python launches more slowly than short kernels run, so all is queued behind a long kernel.
        A sample in which that one ended too soon is dropped, and the next gets a longer one.
        """
        first, last = self.new_event(), self.new_event()
        samples: list[float] = []
        blocker_us = _BLOCKER_US
        while len(samples) < 7:
            self.spin_for(blocker_us)()
            self.recorder(first)()
            for action in actions * count:
                action()
            self.recorder(last)()
            in_time = not self.is_done(first)
            self.finish()
            if in_time:
                samples.append(self.elapsed_ns(first, last) / count)
            elif (blocker_us := 2 * blocker_us) > 100 * _BLOCKER_US:
                raise RuntimeError("launches do not queue: is CUDA_LAUNCH_BLOCKING set?")
        return typical(samples)


@functools.cache
def card() -> Card:
    return Card()


def get_ready() -> None:
    """Make the context, and measure the kernel's speed while the card is ours alone."""
    card().spin_for(1)
