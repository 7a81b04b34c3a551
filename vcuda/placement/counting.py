"""Counting a node's pods against its cards. The extender and kubectl-vcuda count alike."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import NamedTuple, Self

from msgspec.structs import replace

from vcuda.model.cards import Card
from vcuda.model.requests import NOTHING, Placement, PodRequest, Usage, booking
from vcuda.placement.node import Used, find_cards, misfit


class NodeCapacity(NamedTuple):
    """What a node has to give."""

    cards: Sequence[Card] = ()
    cpu: int = 0  # thousandths of a CPU
    ram: int = 0  # bytes
    memory_unit: int = 0  # for requests that count in the node's unit; 0 if it takes none
    # It runs the plugin that ours replaces, which takes the fullest card and fails a pod that
    # we record on another.
    is_upstream: bool = False

    def without(self, minors: Collection[int]) -> Self:
        """With these cards withdrawn."""
        if not minors:
            return self
        cards = (replace(c, healthy=False) if c.minor in minors else c for c in self.cards)
        return self._replace(cards=tuple(cards))


class NodeInfo(NamedTuple):
    """A node with its pods counted."""

    cards: Sequence[Card] = ()
    used: Used = MappingProxyType({})
    free_cpu: int = 0
    free_ram: int = 0
    memory_unit: int = 0
    is_upstream: bool = False


class PodInfo(NamedTuple):
    """A pod that is charged to a node."""

    name: str
    node: str
    request: PodRequest
    placement: Placement | None  # None for a bound pod whose cards the node has yet to record
    is_assumed: bool = False  # it is not bound, and only its own annotations name this node
    ends_at: datetime | None = None  # the end of a terminating pod's grace period


def count_pods(
    node: NodeCapacity, pods: Mapping[str, PodInfo]
) -> tuple[NodeInfo, dict[str, Placement]]:
    """What is left of the node, and the cards counted for each pod that has any.

    Recorded placements count even if they overbook, since those pods may be running. A pod with no
    record counts where the node will put it. An assumed pod counts last, and only if it fits.
    """
    used: dict[int, Usage] = {}
    counted: dict[str, Placement] = {}
    on_cards = [(key, pod) for key, pod in pods.items() if pod.request.containers]
    on_cards.sort(key=lambda item: (item[1].is_assumed, item[1].placement is None))
    for key, pod in on_cards:
        request, placement = pod.request.in_unit(node.memory_unit), pod.placement
        if placement is None:
            placement = find_cards(request, node.cards, used)
        if placement is None or (pod.is_assumed and misfit(request, placement, node.cards, used)):
            continue
        counted[key] = placement
        for minor, usage in booking(request, placement, node.cards).items():
            used[minor] = used.get(minor, NOTHING).plus(usage)
    cpu = node.cpu - sum(pod.request.cpu for pod in pods.values())
    ram = node.ram - sum(pod.request.ram for pod in pods.values())
    return NodeInfo(node.cards, used, cpu, ram, node.memory_unit, node.is_upstream), counted
