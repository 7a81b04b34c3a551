"""The mix of requests that a cluster has seen lately."""

from typing import NamedTuple

from vcuda.model.requests import WHOLE_CARD, CardSelector, PodRequest
from vcuda.placement.fleet import Kind

HALF_LIFE = 4000  # containers
MAX_SHAPES = 2000


class Shape(NamedTuple):
    core: int  # of one slice, or 100 for each of a group of whole cards
    memory: int
    selector: CardSelector  # models only

    def cards(self, card_size: int) -> float:
        """How much of such cards it takes, by core or by memory, whichever is more."""
        return max(self.core / WHOLE_CARD, min(self.memory / max(card_size, 1), 1))

    def can_use(self, kind: Kind) -> bool:
        return self.memory <= kind.size and self.selector.accepts_model(kind.model)


class Mix:
    def __init__(self) -> None:
        self.seen = 0  # GPU containers
        self.weights: dict[Shape, float] = {}
        self.cpu = self.ram = 0.0  # what the pods asked for beside their cards

    def observe(self, request: PodRequest) -> None:
        selector = CardSelector(request.selector.models, request.selector.excluded_models)
        for container in request.containers:
            if container.exclusive:
                shape, count = Shape(container.total_core, 0, selector), 1
            else:  # a percentage of memory has no size until it has a card, so only core counts
                shape = Shape(container.core_per_card, container.memory_per_card, selector)
                count = container.card_count
            self.weights[shape] = self.weights.get(shape, 0) + count
            self.cpu += request.cpu / len(request.containers)
            self.ram += request.ram / len(request.containers)
            self.seen += 1
            if self.seen % (HALF_LIFE // 4) == 0:
                self._fade(0.5**0.25)

    def _fade(self, factor: float) -> None:
        kept = sorted(self.weights.items(), key=lambda item: -item[1])[:MAX_SHAPES]
        self.weights = {shape: weight * factor for shape, weight in kept}
        self.cpu *= factor
        self.ram *= factor
