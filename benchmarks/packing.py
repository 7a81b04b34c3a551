"""How much of a cluster each policy allocates, on Alibaba's GPU trace and mixes derived from it.

TRACE names the folder that holds the trace's two CSV files (docs/benchmarks-scheduler.md).
"""

import os
import statistics
import sys
import time
from pathlib import Path

from admission.simulate.replay import Replay, inflate, served_share
from admission.simulate.trace import read_nodes, read_pods
from benchmarks._packing_audit import audit
from benchmarks._packing_mixes import a_day, mixes

NODES, PODS = "openb_node_list_gpu_node.csv", "openb_pod_list_default.csv"
ARRIVALS = 1.3
SEEDS = range(42, 52)
FEWER_SEEDS = SEEDS[:3]
TARGET = 95.9
PUBLISHED = {"fgd": 95.39, "bestfit": 93.08}
TOLERANCE = 0.3


def allocated(nodes, pods, policy, seeds, **options) -> list[float]:
    percents = []
    for seed in seeds:
        shuffled, arrivals = inflate(nodes, pods, ARRIVALS, seed)
        outcomes = list(Replay(shuffled, policy, pods, **options).run(arrivals))
        audit(shuffled, outcomes)
        percents.append(100 * outcomes[-1].allocated)
    return percents


def report(label: str, figures: str, met: bool) -> bool:
    print(f"  {label:36}{figures}{'' if met else '  MISSED'}", flush=True)
    return met


def the_trace(nodes, pods) -> bool:
    print(f"GPU allocated at {ARRIVALS:.0%} arrivals, mean and deviation over {len(SEEDS)} seeds")
    met = True
    for policy in ("priced", *PUBLISHED):
        began = time.process_time()
        percents = allocated(nodes, pods, policy, SEEDS)
        mean, seconds = statistics.mean(percents), (time.process_time() - began) / len(SEEDS)
        figures = f"{mean:.2f} ± {statistics.stdev(percents):.2f}, {seconds:.1f} s a replay"
        if policy in PUBLISHED:
            figures += f"; published {PUBLISHED[policy]}"
            met &= report(policy, figures, abs(mean - PUBLISHED[policy]) <= TOLERANCE)
        else:
            met &= report(policy, figures, mean >= TARGET)
    return met


def against_fgd(label, nodes, pods, **options) -> bool:
    ours, theirs = (
        statistics.mean(allocated(nodes, pods, policy, FEWER_SEEDS, **options))
        for policy in ("priced", "fgd")
    )
    return report(label, f"priced {ours:.2f}  fgd {theirs:.2f}", ours > theirs)


def other_mixes(nodes, pods) -> bool:
    print(f"Other mixes, mean of {len(FEWER_SEEDS)} seeds")
    met = [against_fgd(label, nodes, mix) for label, mix in mixes(nodes, pods).items()]
    label = "stock score for pods without a GPU"
    return all([*met, against_fgd(label, nodes, pods, steer_cpu_pods=False)])


def days(nodes, pods) -> bool:
    print(f"A day of arrivals and departures, mean of {len(FEWER_SEEDS)} seeds")
    granted = {"priced": [], "bestfit": []}
    for seed in FEWER_SEEDS:
        cluster, arrivals = a_day(nodes, pods, seed)
        for policy, shares in granted.items():
            outcomes = list(Replay(cluster, policy, arrivals).run(arrivals, departures=True))
            audit(cluster, outcomes, departures=True)
            shares.append(100 * served_share(outcomes))
    ours, theirs = map(statistics.mean, granted.values())
    return report("GPU time granted", f"priced {ours:.2f}  bestfit {theirs:.2f}", ours > theirs)


def main() -> None:
    if not os.environ.get("TRACE"):
        print(f"SKIPPED packing: set TRACE to a folder with {NODES} and {PODS}", file=sys.stderr)
        return
    folder = Path(os.environ["TRACE"])
    nodes, pods = read_nodes(folder / NODES), read_pods(folder / PODS)
    met = [part(nodes, pods) for part in (the_trace, other_mixes, days)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
