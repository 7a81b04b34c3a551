"""Published policies to compare with, from Weng et al., "Beware of Fragmentation" (ATC 2023).

Their whole-number scores and first-wins ties are part of the published results, so both are kept.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vcuda.placement.fleet import Fleet, Floats, Ints
from vcuda.placement.node import fullest_first
from vcuda.placement.policies import Options
from vcuda.requests import WHOLE_CARD, CardSelector, PodRequest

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
        return cls(request.cpu, sum(c.core for c in request.containers), request.selector)


class FragmentationGradientDescent:
    """FGD: the place where fragmentation grows least. It is told the whole workload in advance."""

    card_order = staticmethod(fullest_first)

    def __init__(self, workload: Iterable[PodRequest]) -> None:
        counts = Counter(map(_Shape.of, workload))
        self._shapes: list[_Shape] = []
        covered = 0
        for shape, count in counts.most_common():
            if covered >= TYPICAL_SHARE * counts.total():
                break
            self._shapes.append(shape)
            covered += count
        self._weights = np.array([counts[shape] / covered for shape in self._shapes])
        self._cpu = np.array([shape.cpu for shape in self._shapes])
        core = np.array([shape.core for shape in self._shapes])
        self._core, self._cards = core.clip(max=WHOLE_CARD), (core // WHOLE_CARD).clip(min=1)
        self._models: Ints | None = None
        # A score holds until its node changes: for each shape, the scores and when each was made.
        self._scores: dict[_Shape, tuple[Floats, Ints]] = {}

    def costs(self, fleet: Fleet, options: Options) -> Floats:
        shape = _Shape.of(options.request)
        if shape not in self._scores:
            self._scores[shape] = np.zeros(fleet.kind.size), np.zeros(fleet.kind.size, np.int64)
        scores, made_at = self._scores[shape]
        stale = made_at[options.cards] < fleet.changed_at[options.rows]
        cards = options.cards[stale]
        scores[cards] = self._score(fleet, options._replace(rows=options.rows[stale], cards=cards))
        made_at[cards] = fleet.clock
        return -scores[options.cards]

    def _score(self, fleet: Fleet, options: Options) -> Floats:
        before, cpu = fleet.free_core[options.rows], fleet.free_cpu[options.rows]
        after = before.copy()
        if options.core == WHOLE_CARD:
            empty = before == WHOLE_CARD
            after[empty & (empty.cumsum(axis=1) <= options.card_count)] = 0
        else:
            after[np.arange(len(after)), options.cards % after.shape[1]] -= options.core
        if self._models is None:
            self._models = np.array(
                [[s.selector.accepts_model(k.model) for s in self._shapes] for k in fleet.kinds]
            )
        models = self._models[fleet.kind[options.rows, 0]]
        growth = self._fragmentation(after, cpu - options.request.cpu, models)
        growth -= self._fragmentation(before, cpu, models)
        scores: Floats = np.floor(100 / (1 + np.exp(growth.round(9) / WHOLE_CARD)))
        return scores

    def _fragmentation(self, free: Ints, cpu: Floats, models: Ints) -> Floats:
        """Free core that a random typical pod could not use, for each node."""
        enough = free[:, :, None] >= self._core
        fits = (self._core > 0) & models & (cpu[:, None] >= self._cpu)
        fits &= enough.sum(axis=1) >= self._cards
        usable = (free[:, :, None] * enough).sum(axis=1) * fits
        fragmentation: Floats = (free.sum(axis=1, keepdims=True) - usable) @ self._weights
        return fragmentation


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
