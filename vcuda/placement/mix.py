"""The mix of requests that a cluster has seen lately."""

from typing import NamedTuple

from vcuda.placement.fleet import Kind
from vcuda.requests import WHOLE_CARD, CardSelector, PodRequest

HALF_LIFE = 4000  # containers
MAX_SHAPES = 2000


class Shape(NamedTuple):
    core: int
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
            shape = Shape(container.core, 0 if container.whole else container.memory, selector)
            self.weights[shape] = self.weights.get(shape, 0) + 1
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
