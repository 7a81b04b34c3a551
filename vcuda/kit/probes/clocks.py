"""Events against each other, and against the host's clock."""

import time
from typing import NamedTuple

from vcuda.kit.probes.card import card

_TRIES = 100


class Stamp(NamedTuple):
    """An event that was stamped between two readings of CLOCK_MONOTONIC."""

    event: int
    earliest_ns: int
    latest_ns: int


def _stamp(stream: int) -> Stamp:
    """Of many tries, the one whose time the host knows best."""
    gpu, stamps = card(), []
    for _ in range(_TRIES):
        event = gpu.new_event()
        record = gpu.prepared("cuEventRecord", event, stream)
        wait = gpu.prepared("cuEventSynchronize", event)
        earliest = time.monotonic_ns()
        record()
        wait()
        stamps.append(Stamp(event, earliest, time.monotonic_ns()))
    return min(stamps, key=lambda stamp: stamp.latest_ns - stamp.earliest_ns)


def _disagreement_ns(first: Stamp, last: Stamp) -> tuple[float, float]:
    """Event time less host time between two stamps, and how far the host's may be out."""
    most, least = last.latest_ns - first.earliest_ns, last.earliest_ns - first.latest_ns
    return card().elapsed_ns(first.event, last.event) - (most + least) / 2, (most - least) / 2


def across_streams() -> dict[str, float]:
    """Events in streams that never wait for each other, compared in both orders."""
    first, last = _stamp(card().new_stream()), _stamp(card().new_stream())
    error, doubt = _disagreement_ns(first, last)
    reversed_error, _ = _disagreement_ns(last, first)
    return {"error_ns": max(abs(error), abs(reversed_error)), "doubt_ns": doubt}


def drift(seconds: float) -> dict[str, float]:
    first = _stamp(card().stream)
    time.sleep(seconds)
    last = _stamp(card().stream)
    error, doubt = _disagreement_ns(first, last)
    span = last.earliest_ns - first.earliest_ns
    return {"drift_ppm": error / span * 1e6, "doubt_ppm": doubt / span * 1e6}
