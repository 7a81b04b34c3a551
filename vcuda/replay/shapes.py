"""Programs of the shapes that people run, for when there is no record of one."""

import random

from vcuda._formats import lib
from vcuda.replay.programs import MS, US, Program, Step

WAIT, BEGIN, END = Step(lib.REPLAY_WAIT), Step(lib.REPLAY_ARRIVAL), Step(lib.REPLAY_ANSWER)


def kernel(length: int, what: int = 0, host_ns: int = 0, stream: int = 0) -> Step:
    return Step(lib.REPLAY_KERNEL, length, host_ns, what, stream)


def flood(length: int = MS) -> list[Step]:
    return [kernel(length)]


def serving(graph: int = 10 * MS, host: int = 5 * MS) -> list[Step]:
    """A decode loop like vLLM's. It queues a step, waits for the one before, and works on the host
    while the card runs."""
    step = [
        Step(lib.REPLAY_GRAPH, graph, host),
        kernel(350 * US, 1, 10 * US),
        *(kernel(5 * US, what, 10 * US) for what in range(2, 14)),
    ]
    return [
        each
        for event in (0, 1)
        for each in (
            BEGIN,
            *step,
            Step(lib.REPLAY_RECORD, what=event),
            Step(lib.REPLAY_HOST_WAITS, what=1 - event),
            END,
        )
    ]


def training(host: int = 40 * MS) -> list[Step]:
    """It queues 60 ms of kernels, prepares the next batch on the host, and waits for the loss."""
    lengths = [50 * US, 100 * US, 250 * US, 600 * US]
    kernels = [kernel(lengths[n % 4], n % 4, 10 * US) for n in range(240)]
    return [BEGIN, *kernels, WAIT._replace(host_ns=host), END]


def server(request: Program, mean_gap: int, count: int = 1000) -> list[Step]:
    """Requests arrive at random, whether or not the last is answered. Each sample is a latency."""
    chance = random.Random(count)
    return [
        each
        for _ in range(count)
        for each in (
            Step(lib.REPLAY_ARRIVAL, round(mean_gap * chance.uniform(0.5, 1.5))),
            *(step for step in request if step not in (BEGIN, END)),
            WAIT,
            END,
        )
    ]
