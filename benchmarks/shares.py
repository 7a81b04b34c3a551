"""Time shares, by the simulated card's own count: `python -m benchmarks.shares --help`."""

import argparse
import itertools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from benchmarks._awake import cpus_awake
from benchmarks._peer import NOBODY, VCUDA, Limiter, add_peer_flags, limiters
from benchmarks._share_cases import Bench, Case, Figures, all_cases
from tests.native.loads import MS

UNLIMITED_SECONDS = 3  # nothing steers then, so there is nothing to settle
HOST_BOUND = {"needs less"}  # groups whose speed is that of a loop on the host
Results = dict[str, dict[str, dict[str, Figures]]]  # by group, limiter and case


def pairs(figures: Figures) -> list[tuple[float, float]]:
    numbers = [name.removeprefix("asked") for name in figures if name.startswith("asked")]
    return [(figures[f"asked{number}"], figures[f"got{number}"]) for number in numbers]


def describe(figures: Figures) -> str:
    if shares := pairs(figures):
        return " ".join(f"{got:.1f} of {asked:.0f}," for asked, got in shares).rstrip(",")
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items()) or "did not run"


def attempt(case: Case, bench: Bench) -> Figures:
    try:
        return case.measure(bench)
    except Exception as error:
        if bench.limiter in (VCUDA, NOBODY):
            raise
        print(f"  the peer failed: {str(error)[:200]!r}")
        return {}


def measure(
    cases: list[Case], limiter: Limiter, arguments: argparse.Namespace
) -> dict[str, Figures]:
    seconds = min(arguments.seconds, UNLIMITED_SECONDS) if limiter is NOBODY else arguments.seconds
    model = {"slice_ns": int(arguments.slice_ms * MS), "eager_events": arguments.eager_events}
    bench = Bench(limiter, seconds, model)
    awake = nullcontext() if cases[0].group in HOST_BOUND else cpus_awake()
    with awake, ThreadPoolExecutor(cases[0].at_once) as pool:
        measured = list(pool.map(lambda case: attempt(case, bench), cases))
    for case, figures in zip(cases, measured, strict=True):
        print(f"  {limiter.name:<11}{case.name:<34}{describe(figures)}", flush=True)
    if errors := [abs(got - asked) for figures in measured for asked, got in pairs(figures)]:
        print(
            f"  {limiter.name:<11}mean error {statistics.mean(errors):.2f}, worst {max(errors):.2f}"
        )
    return {case.name: figures for case, figures in zip(cases, measured, strict=True)}


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    groups = {"alone": "Alone on a card", "20/30/50": "Three tenants on a card"}
    for axes, (group, title) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        axes.plot([0, 60], [0, 60], color="0.8", zorder=0)
        for (name, cases), marker in zip(results.get(group, {}).items(), "ox+", strict=False):
            points = [pair for figures in cases.values() for pair in pairs(figures)]
            axes.scatter([p[0] for p in points], [p[1] for p in points], marker=marker, label=name)
        axes.set(title=f"{title} (simulated)", xlabel="asked, %", ylabel="obtained, %")
        axes.set(xlim=(0, 60), ylim=(0, 104))
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.shares", description=__doc__)
    parser.add_argument("groups", nargs="*", help="run only the groups whose names begin so")
    parser.add_argument("--seconds", type=float, default=20, help="for each case (default 20)")
    parser.add_argument("--slice-ms", type=float, default=2, help="the driver's (default 2)")
    parser.add_argument("--eager-events", action="store_true", help="stamped without the card")
    parser.add_argument(
        "--only", action="append", choices=["vcuda", "no limiter", "released", "peer"]
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="asked against obtained")
    add_peer_flags(parser)
    arguments = parser.parse_args()
    chosen = [each for each in limiters(arguments) if each.name in (arguments.only or [each.name])]
    results: Results = {}
    for group, members in itertools.groupby(all_cases(), lambda case: case.group):
        if group.startswith(tuple(arguments.groups or [""])):
            print(f"{group} (simulated)")
            cases = list(members)
            results[group] = {each.name: measure(cases, each, arguments) for each in chosen}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
