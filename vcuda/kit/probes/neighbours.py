"""How the driver shares a card between contexts."""

import ctypes
import itertools
import statistics
import struct
import threading
import time
from collections.abc import Sequence

from vcuda.kit.probes.card import card, timed_ns, typical
from vcuda.kit.probes.kernels import WATCH_PTX

Gap = tuple[float, float]  # when the context was switched out, and for how many ns

_SHORTEST_GAP_NS = 200_000  # a neighbour's slice is longer; an interrupt is shorter
_FEWEST_PERIODS = 5
_WATCH_NS = 300_000_000
_GAP = struct.Struct("QQ")
_ROOM_FOR_GAPS = 4096 * _GAP.size
_CHAIN, _LINK_US = 450, 100

_flood_ends: list[float] = []


def start_flood(microseconds: float, full: bool = False) -> None:
    """Keep two kernels of that length queued, until the process ends."""
    gpu, going = card(), threading.Event()
    launch = gpu.spin_for(microseconds, gpu.shape(full))

    def flood() -> None:
        gpu.driver.call("cuCtxSetCurrent", gpu.context)
        events = [gpu.new_event(), gpu.new_event()]
        for event, previous in itertools.cycle([events, events[::-1]]):
            launch()
            gpu.recorder(event)()
            gpu.driver.call("cuEventSynchronize", previous)
            _flood_ends.append(time.monotonic())
            going.set()

    threading.Thread(target=flood, daemon=True).start()
    going.wait()


def flood_rate(seconds: float) -> float:
    """Kernels finished a second."""
    before = len(_flood_ends)
    time.sleep(seconds)
    ends = _flood_ends[before:]
    return (len(ends) - 1) / (ends[-1] - ends[0]) if len(ends) > 1 else 0.0


def gaps_by_timer(full: bool) -> list[Gap]:
    """The jumps that a running kernel sees in %globaltimer. The simulated card gives none."""
    gpu, found = card(), ctypes.create_string_buffer(_ROOM_FOR_GAPS)
    driver = gpu.driver
    watch = driver.get("cuModuleGetFunction", driver.get("cuModuleLoadData", WATCH_PTX), b"watch")
    gaps = driver.get("cuMemAlloc_v2", _ROOM_FOR_GAPS)
    driver.call("cuMemsetD8Async", gaps, 0, _ROOM_FOR_GAPS, gpu.stream)
    values = (gaps, _ROOM_FOR_GAPS, _WATCH_NS, _SHORTEST_GAP_NS)
    driver.call("cuLaunchKernel", *gpu.launch_arguments(watch, gpu.shape(full), *values))
    gpu.finish()
    driver.call("cuMemcpyDtoH_v2", found, gaps, _ROOM_FOR_GAPS)
    return [gap for gap in _GAP.iter_unpack(found.raw) if gap[1]]


def gaps_by_events(full: bool) -> list[Gap]:
    """The links that take too long, in a chain of short kernels with an event after each."""
    gpu = card()
    launch = gpu.spin_for(_LINK_US, gpu.shape(full))
    events = [gpu.new_event() for _ in range(_CHAIN)]
    for record in [gpu.recorder(event) for event in events]:
        launch()
        record()
    gpu.finish()
    links = list(itertools.pairwise(gpu.elapsed_ns(events[0], event) for event in events))
    usual = statistics.median(end - start for start, end in links)
    gaps = [(start, end - start - usual) for start, end in links]
    return [gap for gap in gaps if gap[1] > _SHORTEST_GAP_NS]


def slice_and_switch(gaps: Sequence[Gap]) -> dict[str, float]:
    """For two like contexts. A gap is a slice and two switches, and a period two of each."""
    periods = [later[0] - earlier[0] for earlier, later in itertools.pairwise(gaps)]
    usual = statistics.median_low(periods) if periods else 0
    # Leave out the rounds in which a stalled host let one of the two run dry.
    regular = [period for period in periods if abs(period - usual) < usual / 4]
    if len(regular) < _FEWEST_PERIODS:
        return {}
    period, gap = statistics.fmean(regular), typical([length for _, length in gaps])
    return {"slice_ns": period - gap, "switch_ns": gap - period / 2}


def kernel_ns(microseconds: float, count: int) -> float:
    """A kernel's time as events tell it."""
    return card().bracket_ns(card().spin_for(microseconds), count)


def round_trip_ns(count: int = 1, kernel: bool = True) -> float:
    """The host's time to queue an empty kernel, or else an event, and to see it done."""
    gpu = card()
    action = gpu.spin(1) if kernel else gpu.recorder(gpu.new_event())
    finish = gpu.prepared("cuStreamSynchronize", gpu.stream)

    def round_trip() -> None:
        action()
        finish()

    return typical([timed_ns(round_trip) for _ in range(count)])


def stay_off_the_card() -> None:
    """Takes the place of a round trip, so that the neighbour pauses as it would for one."""
