"""Allocation against arrivals, for several policies."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from admission.simulate.replay import Outcome
from vcuda.common.errors import UserError

FORMATS = (".png", ".svg", ".pdf")
MAX_POINTS = 400
CLOSE_UP_POINTS = 15  # of allocation, below the highest that any policy reaches


class Curve(NamedTuple):
    """Both in percent of the cluster's GPUs."""

    arrived: list[float]
    allocated: list[float]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Curve":
        sample = [*outcomes[:: len(outcomes) // MAX_POINTS + 1], *outcomes[-1:]]
        return cls([100 * one.arrived for one in sample], [100 * one.allocated for one in sample])


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"cannot draw {path}; end its name with one of {', '.join(FORMATS)}")
    if not find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib; run: pip install 'vcuda[plot]'")


def plot_allocation(path: Path, curves: Mapping[str, Curve]) -> None:
    from matplotlib.figure import Figure  # optional, and slow to import

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    whole, close_up = figure.subplots(1, 2)
    points = [point for curve in curves.values() for point in zip(*curve, strict=True)]
    top = max((allocated for _, allocated in points), default=0)
    floor = top - CLOSE_UP_POINTS
    for axes in (whole, close_up):
        for name, curve in curves.items():
            axes.plot(curve.arrived, curve.allocated, label=name, linewidth=1.3)
        axes.set_xlabel("GPU requested so far (% of the cluster)")
        axes.grid(alpha=0.3)
    whole.set_ylabel("GPU allocated (%)")
    whole.legend()
    close_up.set_title("Close-up", fontsize="medium")
    close_up.set_xlim(left=min((x for x, y in points if y >= floor), default=0))
    close_up.set_ylim(floor, top + 1)
    figure.savefig(path, dpi=110)
