"""Finding the program, running it with each share, and the table."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from vcuda.common.errors import UserError, printable
from vcuda.host.cuda import CudaError, Driver
from vcuda.replay import live, shapes
from vcuda.replay.launches import read_launches
from vcuda.replay.outcomes import Outcome, Party, percentile, simulate
from vcuda.replay.programs import MS, Program, from_launches
from vcuda.simulator.profiles import Profile

USUAL_SHARES = (10, 25, 50, 75)
MOST_NEIGHBOURS = 100
WARM_UP_SECONDS = 0.5
FEWEST_PASSES, SHORTEST_SECONDS = 3, 1
_SHAPES: dict[str, Callable[[], Program]] = {
    "flood": shapes.flood,
    "serving": shapes.serving,
    "training": shapes.training,
}
_ROW = "{:<20} {:>9} {:>6} {:>12} {:>10}"


def find_program(name: str, profile: Profile, host_scale: float = 1) -> Program:
    if name in _SHAPES and host_scale != 1:
        raise UserError(
            f"{name} is not a record, so it has no host time to scale", "leave out --host-scale"
        )
    if name.isalpha() and name not in _SHAPES and not Path(name).exists():
        raise UserError(
            f"there is no program {name[:40]}", f"give a file, or one of {', '.join(_SHAPES)}"
        )
    if name in _SHAPES:
        return _SHAPES[name]()
    return from_launches(read_launches(name), profile.model, host_scale)


def _rows(program: Program, arguments: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    def outcome(*parties: Party) -> Outcome:
        return simulate(arguments.profile.model, parties, arguments.seconds, 1, WARM_UP_SECONDS)[0]

    if len(arguments.beside) > MOST_NEIGHBOURS:
        raise UserError(f"there are over {MOST_NEIGHBOURS} neighbours", "give fewer --beside")
    others = [Party(core, find_program(name, arguments.profile)) for core, name in arguments.beside]
    room = 100 - sum(core for core, _ in arguments.beside)
    if room < 1:
        raise UserError(
            f"the neighbours take {100 - room} of the card", "lower --beside to 99 in all"
        )
    highest = min(room, arguments.core_limit or 100)
    shares = arguments.core or [share for share in USUAL_SHARES if share <= highest] or [1]
    if max(shares) > room:
        raise UserError(
            f"the shares add up to {100 - room + max(shares)}", "lower --core or --beside to 100"
        )
    yield "alone, no limiter", outcome(Party(None, program))
    if others:
        unlimited = [dataclasses.replace(party, core=None) for party in others]
        yield "shared, no limiter", outcome(Party(None, program), *unlimited)
    for core in shares:
        yield f"share {core}", outcome(Party(core, program, arguments.core_limit), *others)


def compare(program: Program, arguments: argparse.Namespace) -> None:
    """Speed is by the card's busy time, which unlike a count of passes is exact at any moment."""
    alone = None
    for name, outcome in _rows(program, arguments):
        if not alone and not arguments.json:
            card = printable(arguments.profile.name)
            print(f"Simulated {card}, {arguments.seconds:g} s of virtual time for each row")
            print(_ROW.format("", "CARD TIME", "SPEED", "PASS, MEDIAN", "P99"))
        alone = alone or outcome
        if outcome.passes < FEWEST_PASSES or arguments.seconds < SHORTEST_SECONDS:
            print(
                f"vcuda: {name} made {outcome.passes:.1f} passes in {arguments.seconds:g} s, too "
                "little for a share to even out; raise --seconds",
                file=sys.stderr,
            )
        speed = outcome.busy / alone.busy if alone.busy else None
        times = [_milliseconds(outcome.samples, rank) for rank in (50, 99)]
        if arguments.json:
            fields = ("row", "card_percent", "speed", "median_ms", "p99_ms")
            print(json.dumps(dict(zip(fields, [name, outcome.busy, speed, *times], strict=True))))
        else:
            shown = ["-" if each is None else f"{each:.2f} ms" for each in times]
            ratio = "-" if speed is None else f"{speed:.2f}"
            print(_ROW.format(name, f"{outcome.busy:.1f} %", ratio, *shown), flush=True)


def play_live(program: Program, seconds: float) -> None:
    driver = Driver()
    try:
        with live.playing(program, driver, live.steps_per_ns(driver)) as playback:
            time.sleep(WARM_UP_SECONDS)
            playback.take_samples()
            start, before = time.monotonic(), playback.passes()
            time.sleep(seconds)
            rate = (playback.passes() - before) / (time.monotonic() - start)
            samples = playback.take_samples()
    except CudaError as error:
        raise UserError(str(error), "check the card with `vcuda selftest`") from None
    median, p99 = (_milliseconds(samples, rank) for rank in (50, 99))
    print(json.dumps({"passes_per_second": rate, "median_ms": median, "p99_ms": p99}))


def _milliseconds(samples: list[int], rank: int) -> float | None:
    return percentile(samples, rank) / MS if samples else None
