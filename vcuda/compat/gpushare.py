"""The functions that became the methods of `Gpushare`."""

from collections.abc import Mapping
from typing import Any

from vcuda.compat.requests import released
from vcuda.dialects.gpushare import Gpushare
from vcuda.kube import Pod
from vcuda.model.cards import Card

_DIALECT = Gpushare()

is_spoken_by = _DIALECT.is_spoken_by
recorded_placement = _DIALECT.read_placement
is_assigned = _DIALECT.is_assigned
memory_unit_of = _DIALECT.memory_unit_of
cards_from_capacity = _DIALECT.cards_from_capacity


def container_requests(pod: Pod, memory_unit: int) -> Any:
    return released(Gpushare(memory_unit).read_request(pod).containers)


def container_variables(
    units: int, certain_minor: int | None, node_labels: Mapping[str, str]
) -> dict[str, str]:
    cards = [] if certain_minor is None else [Card(minor=certain_minor, size=0)]
    return _DIALECT.container_variables(units, cards, node_labels)
