"""Many more mixes than `make test` draws: `make soak`."""

import argparse
import functools
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.slicing import mixes
from tests.slicing.promises import broken_promises, run
from vcuda.replay.launches import read_launches


def misses(records, seed):
    description, model, tenants = mixes.draw(seed, records)
    broken = broken_promises(*run(model, tenants, seed=seed))
    return "\n    ".join([f"seed {seed}: {description}", *broken]) if broken else None


def main():
    parser = argparse.ArgumentParser("python -m tests.slicing.soak", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of launch lists to draw from")
    parser.add_argument("--mixes", type=int, default=300)
    parser.add_argument(
        "--most-missed",
        type=float,
        default=4,
        metavar="PERCENT",
        help="of the mixes (default 4): docs/benchmarks.md says which kinds miss today",
    )
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.csv")) if arguments.folder else []
    records = {path.stem: read_launches(path) for path in paths}
    missed = 0
    with ProcessPoolExecutor() as pool:
        for report in pool.map(functools.partial(misses, records), range(arguments.mixes)):
            if report:
                missed += 1
                print(report, flush=True)
    print(f"{missed} of {arguments.mixes} mixes missed a promise")
    sys.exit(100 * missed > arguments.most_missed * arguments.mixes)


if __name__ == "__main__":
    main()
