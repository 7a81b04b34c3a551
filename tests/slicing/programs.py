"""Programs for virtual time: made-up records like those of real cards, and awkward loads."""

import math
import random
from typing import NamedTuple

from vcuda._formats import lib
from vcuda.replay.launches import Launch
from vcuda.replay.programs import MS, US, Step
from vcuda.replay.shapes import WAIT, kernel


class Outline(NamedTuple):
    kernels: int
    layers: int  # the same sequence of kernels comes so many times
    median_us: float
    card_ms: float
    host_ms: float


# The sizes of five PyTorch programs' profiles, on an H100, a B200, a V100 and an A100.
OUTLINES = {
    "vision": Outline(154, 12, 8, 1.2, 7.7),
    "eager LLM": Outline(767, 32, 6, 11.6, 84),
    "small LLM": Outline(1465, 24, 29, 45.6, 33),
    "training": Outline(4350, 12, 28, 472, 384),
    "slow-fed training": Outline(2679, 8, 16, 118, 661),
}


def record_like(outline, seed=1):
    """One kernel in five shares its function and grid with another of a different length."""
    chance, count = random.Random(seed), outline.kernels // outline.layers
    mean_us = 1000 * outline.card_ms / outline.kernels
    spread = math.sqrt(2 * math.log(max(mean_us / outline.median_us, 1.1)))
    layer = [
        (
            chance.randrange(max(n, 1)) if chance.random() < 0.2 else n,
            math.exp(min(chance.gauss(0, spread), 3.7)),
            chance.lognormvariate(0, 0.6),
        )
        for n in range(count)
    ]
    card, host = (sum(each[column] for each in layer) * outline.layers for column in (1, 2))
    return [
        *(
            Launch(
                gap * 1000 * outline.host_ms / host * chance.uniform(0.8, 1.2),
                "kernel",
                function % 40,
                1 + function,
                length * 1000 * outline.card_ms / card * chance.uniform(0.95, 1.05),
            )
            for _ in range(outline.layers)
            for function, length, gap in layer
        ),
        Launch(50, "wait", 0, 0, 0),
    ]


def record(event, stream=0, host_ns=0):
    return Step(lib.REPLAY_RECORD, host_ns=host_ns, what=event, stream=stream)


def launch_and_wait(length):
    return [kernel(length, host_ns=2 * US), WAIT]


def paced(length, gap):
    """It works on the host between launches, and never waits for the card."""
    return [kernel(length, host_ns=gap)]


def on_and_off(work, pause, kernels=1):
    return [*[kernel(work // kernels)] * kernels, WAIT, Step(lib.REPLAY_SLEEP, pause)]


def alternating(length, streams=2):
    return [kernel(length, stream=1 + n) for n in range(streams)]


def behind_event_waits(length, timing=False):
    """Two streams take turns, each waiting for the other's event."""
    first = lib.REPLAY_FIRST_TIMING_EVENT if timing else 0
    return [
        step
        for n in (0, 1)
        for step in (
            kernel(length, n, stream=1 + n),
            record(first + n, 1 + n),
            Step(lib.REPLAY_STREAM_WAITS, what=first + n, stream=2 - n),
        )
    ]


def behind_callbacks(wait, length):
    """As a loader's copy holds up the kernels that follow it."""
    return [Step(lib.REPLAY_CALLBACK, wait), *[kernel(length)] * 4, WAIT]


def changing_at_random(lengths):
    """One function and grid."""
    return [kernel(length) for length in random.Random(2).choices(lengths, k=5000)]


def changing_in_phases(lengths, phase=400 * MS):
    return [kernel(length) for length in lengths for _ in range(phase // length)]


def new_shapes(length):
    return [kernel(length)._replace(blocks=blocks) for blocks in range(1, 40_000)]


def on_own_stream(program, stream):
    """As a thread of a server runs it, which waits for its own stream alone."""
    own_wait = [record(0, stream), Step(lib.REPLAY_HOST_WAITS)]
    return [
        each
        for step in program
        for each in (own_wait if step.kind == lib.REPLAY_WAIT else [step._replace(stream=stream)])
    ]


def after_one_thread(*lengths):
    """Each of these sizes of one function follows a kernel that looks like XLA's timer."""
    tiny = kernel(2 * US, 1, 60 * US)._replace(threads=1)
    return [
        step
        for blocks, length in enumerate(lengths, 1)
        for step in (tiny, kernel(length, 0, 60 * US)._replace(blocks=blocks))
    ]


def tuner(length, kernels=1, behind_delay=False):
    """Times a candidate between two events, as cuDNN does. XLA also queues it behind a kernel that
    spins until the host lets it go, or for 101 ms."""
    start = lib.REPLAY_FIRST_TIMING_EVENT
    return [
        *[Step(lib.REPLAY_DELAY, 101 * MS)] * behind_delay,
        record(start, host_ns=10 * US),
        *(kernel(length, n % 10, 5 * US) for n in range(kernels)),
        record(start + 1),
        *[Step(lib.REPLAY_RELEASE)] * behind_delay,
        Step(lib.REPLAY_HOST_WAITS, what=start + 1),
        Step(lib.REPLAY_ELAPSED, what=start),
    ]
