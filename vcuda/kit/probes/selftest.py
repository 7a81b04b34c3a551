"""`vcuda selftest`, a check at a time."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from vcuda.selftest.bench import Bench
from vcuda.selftest.checks import Checks, Result
from vcuda.selftest.command import CAP


@functools.cache
def _results(state: str, uuid: str, seconds: float) -> Iterator[Result]:
    # If the card is a simulated one, this process's own environment already leads to it.
    return Checks(Bench(Path(state), uuid, CAP, {}), seconds).results()


def next_result(state: str, uuid: str, seconds: float) -> dict[str, str] | None:
    result = next(_results(state, uuid, seconds), None)
    return dataclasses.asdict(result) if result else None
