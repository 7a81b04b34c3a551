"""Programs side by side in real time, each in a process with the library preloaded."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks._peer import NOBODY, Limiter
from tests.native.inside import Program as Inside
from tests.native.rig import Node
from tests.slicing.promises import Result, SwitchMeter, need
from vcuda.host.cuda import Driver
from vcuda.replay import live
from vcuda.replay.outcomes import Outcome, Party
from vcuda.replay.programs import Program
from vcuda.simulator.profiles import Profile

WARM_UP = 2  # a peer may steer by NVML's samples, which come slowly
_Measured = tuple[list[Outcome], list[float], list[float]]


def _play(inside: Inside, program: Program) -> None:
    inside.stack = contextlib.ExitStack()
    inside.playback = inside.stack.enter_context(live.playing(program, Driver(), steps_per_ns=1))


def _samples(inside: Inside) -> list[int]:
    return inside.playback.take_samples()


def _measure(
    limiter: Limiter, profile: Profile, parties: Sequence[Party], needs: list[float], seconds: float
) -> _Measured:
    model = dataclasses.asdict(profile.model)
    with (
        tempfile.TemporaryDirectory(prefix="vcuda-bench-") as folder,
        Node(Path(folder), "1x80GiB", profile.multiprocessors, **model) as node,
    ):
        # A peer has no burst, so it is given the limit as its share.
        guests = [
            limiter.guest(node, p.core if limiter.reads_quota else p.limit or p.core, p.limit)
            for p in parties
        ]
        processes = [guest.open() for guest in guests]
        for process, party in zip(processes, parties, strict=True):
            process.run(_play, party.program)
        time.sleep(WARM_UP)
        for process in processes:
            process.run(_samples)
        before, meter = node.simulator.counts(), SwitchMeter(node.simulator, guests, needs)
        time.sleep(seconds)
        busy = node.shares_since(before, guests)
        switches = meter.percents([party.core for party in parties])
        samples = [process.run(_samples) for process in processes]
        return [Outcome(*each) for each in zip(busy, samples, strict=True)], *switches


def run(
    limiters: Sequence[Limiter], profile: Profile, parties: Sequence[Party], seconds: float
) -> dict[str, list[Result]]:
    """By the limiter's name. A peer that fails is left out."""
    needs, results = [need(profile.model, tuple(party.program)) for party in parties], {}
    free = _measure(NOBODY, profile, parties, needs, seconds)[0]
    for limiter in limiters:
        try:
            got, *switches = _measure(limiter, profile, parties, needs, seconds)
        except Exception as error:
            if limiter.reads_quota:
                raise
            print(f"  the peer failed: {str(error)[:200]!r}")
            continue
        columns = zip(parties, needs, got, free, *switches, strict=True)
        results[limiter.name] = [Result(*each) for each in columns]
    return results
