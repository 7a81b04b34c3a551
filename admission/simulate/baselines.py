"""Published policies to compare with, from Weng et al., "Beware of Fragmentation" (ATC 2023).

Their whole-number scores and first-wins ties are part of the published results, so both are kept.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vcuda.model.cards import MAX_CARDS
from vcuda.model.requests import WHOLE_CARD, CardSelector, PodRequest
from vcuda.placement.fleet import Fleet, Floats, Ints
from vcuda.placement.node import fullest_first
from vcuda.placement.policies import Options

TYPICAL_SHARE = 0.95  # of the pods, covered by the shapes that FGD guards
BEST_FIT_CPU_SCALE = 256_000
BEST_FIT_CORE_SCALE = 1600


class BestFit:
    """The node with the least CPU and GPU left, then its fullest card."""

    card_order = staticmethod(fullest_first)

    def costs(self, fleet: Fleet, options: Options) -> Floats:
        cpu = fleet.free_cpu[options.rows] - options.request.cpu
        core = fleet.total_free_core[options.rows] - options.core * options.card_count
        score = np.floor(100 * (1 - cpu / BEST_FIT_CPU_SCALE - core / BEST_FIT_CORE_SCALE))
        card = fleet.free_core.take(options.cards) / (WHOLE_CARD + 1)
        costs: Floats = (options.rows + card) / len(fleet) - score
        return costs


class _Shape(NamedTuple):
    cpu: int
    core: int
    selector: CardSelector

    @classmethod
    def of(cls, request: PodRequest) -> "_Shape":
        return cls(request.cpu, sum(c.total_core for c in request.containers), request.selector)


class FragmentationGradientDescent:
    """FGD: the place where fragmentation grows least. It is told the whole workload in advance."""

    card_order = staticmethod(fullest_first)

    def __init__(self, workload: Iterable[PodRequest]) -> None:
        counts = Counter(map(_Shape.of, workload))
        self._typical: dict[_Shape, int] = {}
        covered = 0
        for shape, count in counts.most_common():
            if covered >= TYPICAL_SHARE * counts.total():
                break
            self._typical[shape] = count
            covered += count
        self._cpu_levels = np.unique([0, *(shape.cpu for shape in self._typical)])
        self._chances: Floats | None = None

    def costs(self, fleet: Fleet, options: Options) -> Floats:
        before, cpu = fleet.free_core[options.rows], fleet.free_cpu[options.rows]
        after = before.copy()
        if options.core == WHOLE_CARD:
            empty = before == WHOLE_CARD
            after[empty & (empty.cumsum(axis=1) <= options.card_count)] = 0
        else:
            after[np.arange(len(after)), options.cards % after.shape[1]] -= options.core
        kinds = fleet.kind[options.rows, 0]
        growth = self._fragmentation(fleet, kinds, after, cpu - options.request.cpu)
        growth -= self._fragmentation(fleet, kinds, before, cpu)
        costs: Floats = -np.floor(100 / (1 + np.exp(growth.round(9) / WHOLE_CARD)))
        return costs

    def _fragmentation(self, fleet: Fleet, kinds: Ints, free: Ints, cpu: Floats) -> Floats:
        """Free core that a random typical pod could not use, for each node."""
        if self._chances is None:
            self._chances = self._tabulate(fleet)
        levels = np.searchsorted(self._cpu_levels, cpu, side="right") - 1
        starts = (kinds * len(self._cpu_levels) + levels) * self._chances.shape[2]
        empty = free == WHOLE_CARD
        reach = free + empty * (empty.sum(axis=1, keepdims=True) - 1)
        unusable: Floats = (free * (1 - self._chances.take(starts[:, None] + reach))).sum(axis=1)
        return unusable

    def _tabulate(self, fleet: Fleet) -> Floats:
        """The chance that a typical pod can use a card, by its kind, free CPU and reach.

        A card's reach is its free core, plus the node's other empty cards if it is empty too.
        """
        chances = np.zeros((len(fleet.kinds), len(self._cpu_levels), WHOLE_CARD + MAX_CARDS))
        for (cpu, core, selector), count in self._typical.items():
            if core:
                kinds = [selector.accepts_model(kind.model) for kind in fleet.kinds]
                reach = min(core, WHOLE_CARD - 1 + core // WHOLE_CARD)
                chances[kinds, np.searchsorted(self._cpu_levels, cpu), reach] += count
        within: Floats = chances.cumsum(axis=1).cumsum(axis=2) / sum(self._typical.values())
        return within


class LeastAllocated:
    """kube-scheduler's default score, for pods that it places without asking us."""

    card_order = staticmethod(fullest_first)

    def __init__(self, cpu: Floats, ram: Floats) -> None:
        self._cpu, self._ram = cpu.clip(min=1), ram.clip(min=1)

    def costs(self, fleet: Fleet, options: Options) -> Floats:
        rows, request = options.rows, options.request
        cpu = (fleet.free_cpu[rows] - request.cpu) / self._cpu[rows]
        ram = (fleet.free_ram[rows] - request.ram) / self._ram[rows]
        costs: Floats = -np.floor(50 * (cpu + ram))
        return costs
