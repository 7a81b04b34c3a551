"""What shares do to recorded programs and the usual awkward loads, on a simulated card."""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import _real_time
from benchmarks._peer import NOBODY, Limiter, add_peer_flags, limiters
from benchmarks._program_cases import ROWS, Case, all_cases, named_programs
from tests.slicing import promises
from tests.slicing.promises import Result
from vcuda.replay.programs import MS, US
from vcuda.simulator.profiles import Profile, find_profile

Results = dict[str, list[Result]]  # of one case, by limiter
Measured = tuple[Results, dict[str, int]]  # with each limiter's longest idle time


def in_virtual_time(chosen: Sequence[Limiter], profile: Profile, case: Case) -> Measured:
    results, idle = {}, {}
    seconds = case.seconds or promises.SECONDS
    for limiter in chosen:
        parties = [dataclasses.replace(p, library=Path(limiter.library)) for p in case.parties]
        results[limiter.name], idle[limiter.name] = promises.run(profile.model, parties, seconds)
    return results, idle


def with_no_limiter(results: Results) -> Results:
    free = [
        dataclasses.replace(each, got=each.unlimited, switches=0, spare_switches=0)
        for each in next(iter(results.values()))
    ]
    return results | {NOBODY.name: free}


def report(cases: Sequence[Case], measured: Iterable[Measured], verbose: bool) -> None:
    figures: dict[str, dict[str, list[float]]] = {row.title: {} for row in ROWS}
    pauses = figures["A tenant with credit waits: card idle, ms"] = {}
    for case, (results, idle) in zip(cases, measured, strict=True):
        for name, each in with_no_limiter(results).items():
            for row in ROWS:
                if row.group == case.group:
                    figures[row.title].setdefault(name, []).extend(row.figures(each))
            if name in idle:
                pauses.setdefault(name, []).append(idle[name] / MS)
            if verbose:
                uses = ", ".join(f"{r.use:.1f} at speed {r.speed:.3f}" for r in each[:4])
                print(f"  {name:<11}{case.name}: {uses}", flush=True)
        if case.group == "programs":
            for broken in promises.broken_promises(results["vcuda"], idle.get("vcuda", 0)):
                print(f"  MISSED     {case.name}: {broken}", flush=True)
    worst = {row.title: row.worst for row in ROWS}
    for title, columns in figures.items():
        cells = [
            f"{name} {statistics.median(values):.3f}, {worst.get(title, max)(values):.3f}"
            for name, values in columns.items()
            if values
        ]
        if cells:
            print(f"{title:<44}{'   '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="of launch lists (default: made-up ones like them)"
    )
    parser.add_argument("--profile", type=find_profile, default="h100", help="default h100")
    parser.add_argument("--switch-us", type=float, help="in place of the profile's")
    parser.add_argument("--host-scale", type=float, action="append", help="default 1 and 0.5")
    parser.add_argument("--real-time", type=float, metavar="SECONDS", help="for each case")
    parser.add_argument("--match", default="", help="run only the cases with this in their names")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    add_peer_flags(parser)
    arguments = parser.parse_args()
    profile = arguments.profile
    if arguments.switch_us is not None:
        model = dataclasses.replace(profile.model, switch_ns=round(arguments.switch_us * US))
        profile = dataclasses.replace(profile, model=model)
    named = named_programs(arguments.folder, profile.model, arguments.host_scale or (1, 0.5))
    cases = [case for case in all_cases(named) if arguments.match in f"{case.group}: {case.name}"]
    chosen = [limiter for limiter in limiters(arguments) if limiter is not NOBODY]
    print(f"Simulated {profile.name}, {profile.model.switch_ns / US:g} us a switch: median, worst")
    if seconds := arguments.real_time:
        cases = [case for case in cases if case.live]
        runs = ((_real_time.run(chosen, profile, case.parties, seconds), {}) for case in cases)
        report(cases, runs, arguments.verbose)
        return
    ours = [limiter for limiter in chosen if limiter.reads_quota]
    if ours != chosen:
        print("The peer does not run in virtual time: add --real-time.")
    with ProcessPoolExecutor() as pool:
        runs = pool.map(functools.partial(in_virtual_time, ours, profile), cases)
        report(cases, runs, arguments.verbose)


if __name__ == "__main__":
    main()
