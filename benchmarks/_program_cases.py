"""The cases of the benchmark of real programs, and the figure that each promise is judged by."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.slicing import programs
from tests.slicing.promises import Result
from vcuda._formats import lib
from vcuda.replay import shapes
from vcuda.replay.launches import read_launches
from vcuda.replay.outcomes import Party, percentile
from vcuda.replay.programs import MS, US, Program, from_launches
from vcuda.simulator.node import Model

# Enough to fill an H100. Some limiters count blocks, and would not notice a kernel of one.
FULL_GRID = 2048


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    parties: Sequence[Party]
    live: bool = True  # two cores are enough to run it in real time
    seconds: float | None = None  # in virtual time, if not a minute


def _full(program: Program) -> Program:
    return [s._replace(blocks=FULL_GRID) if s.kind != lib.REPLAY_DELAY else s for s in program]


def _flood(core: int, length: int = MS) -> Party:
    return Party(core, _full(shapes.flood(length)))


def named_programs(
    folder: Path | None, model: Model, scales: Sequence[float]
) -> dict[str, Program]:
    if folder:
        records = {path.stem: read_launches(path) for path in sorted(folder.glob("*.csv"))}
        if not records:
            raise SystemExit(f"{folder} holds no .csv file: give a folder of launch lists")
    else:
        records = {name: programs.record_like(each) for name, each in programs.OUTLINES.items()}
    return {
        **{
            name + f", host time x {scale:g}" * (scale != 1): from_launches(record, model, scale)
            for scale in scales
            for name, record in records.items()
        },
        "serving loop": _full(shapes.serving()),
        "training with host work": _full(shapes.training()),
    }


def all_cases(named: dict[str, Program]) -> Iterator[Case]:
    others = list(named.items())
    for number, (name, program) in enumerate(named.items()):
        other_name, other = others[number - 1]
        for company, live, *parties in [
            ("alone, with limit 100", True, Party(50, program, 100)),
            ("alone at 10", False, Party(10, program)),
            ("alone at 30", True, Party(30, program)),
            ("70 beside a flood", True, Party(70, program), _flood(30)),
            ("30 beside a flood", False, Party(30, program), _flood(70)),
            ("two at 20", False, *[Party(20, program)] * 2),
            ("two at 50", False, *[Party(50, program)] * 2),
            ("four at 25", False, *[Party(25, program)] * 4),
            ("three at 10 beside a flood", False, *[Party(10, program)] * 3, _flood(70)),
            (f"60 beside {other_name}", False, Party(60, program), Party(40, other)),
        ]:
            yield Case("programs", f"{name}: {company}", parties, live)
    for count in (20, 100):
        for length in (2 * MS, 100 * MS):
            crowd = [_flood(100 // count, length)] * count
            yield Case("crowds", f"{count} of {length // MS} ms kernels", crowd, count == 20, 20)
    for request in (MS, 10 * MS):
        server = Party(30, _full(shapes.server([shapes.kernel(request)], 10 * request)))
        for length in (200 * US, 50 * MS):
            name = f"{request // MS} ms beside {length / MS:g} ms kernels"
            yield Case("servers", name, [server, _flood(70, length)], request == MS)
    for name, behind_delay in {"cuDNN": False, "XLA": True}.items():
        for length in (50 * US, 6 * MS):
            tuner = Party(30, _full(programs.tuner(length, 1, behind_delay)))
            yield Case("tuners", f"as {name}, {length / MS:g} ms", [tuner], length > MS, 10)
    for name, program in {
        "on alternating streams": programs.alternating(5 * US),
        "behind event waits": programs.behind_event_waits(5 * US),
    }.items():
        yield Case("tiny kernels", name, [Party(50, _full(program), 100)], seconds=5)


def _timing_error(result: Result) -> float:
    ours, usual = percentile(result.got.samples, 99), percentile(result.unlimited.samples, 99)
    return 100 * abs(ours / usual - 1)


@dataclass(frozen=True)
class Row:
    title: str
    group: str
    worst: Callable[..., float]
    figures: Callable[[list[Result]], list[float]]  # of one case


ROWS = [
    Row(
        "Alone, within its limit: speed",
        "programs",
        min,
        lambda results: [r.speed for r in results if len(results) == 1 and r.is_within_its_limit],
    ),
    Row(
        "Keeps work queued: points from its share",
        "programs",
        max,
        lambda results: [
            abs(r.use - r.party.core) for r in results if r.keeps_work_queued and not r.party.limit
        ],
    ),
    Row(
        "Any other tenant: part of its due",
        "programs",
        min,
        lambda results: [min(r.of_due, 1) for r in results if not r.keeps_work_queued],
    ),
    Row(
        "Points above its limit",
        "programs",
        max,
        lambda results: [max(r.above_limit, 0) for r in results],
    ),
    Row("A crowd: card busy, %", "crowds", min, lambda results: [sum(r.got.busy for r in results)]),
    Row(
        "A light server: p99 against no limiter",
        "servers",
        max,
        lambda results: [
            percentile(r.got.samples, 99) / percentile(r.unlimited.samples, 99) for r in results[:1]
        ],
    ),
    Row("A tuner's timings: error at p99, %", "tuners", max, lambda rs: [_timing_error(rs[0])]),
    Row("5 us kernels: speed", "tiny kernels", min, lambda results: [results[0].speed]),
]
