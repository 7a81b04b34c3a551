"""How much of each resource the node has, and how much of it is usable now."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from manager.grants import Grant
from manager.kubelet.checkpoint import Holding
from manager.kubelet.offers import MAX_IDS, Offer, make_offer
from vcuda.cards import Card
from vcuda.dialects import gpushare, tencent
from vcuda.dialects.amounts import asks_for
from vcuda.errors import UserError
from vcuda.kube import Container, Pod
from vcuda.kube.unreadable import reader
from vcuda.requests import WHOLE_CARD

# The resources whose plugins wire a container. Any other only counts.
WIRED = frozenset({tencent.CORE, gpushare.MEMORY})


class TooManyUnitsError(UserError):
    pass


@dataclass(frozen=True)
class Resource:
    name: str
    socket: str
    units: Callable[[Sequence[Card]], int]


CORE = Resource(tencent.CORE, tencent.CORE_SOCKET, lambda cards: WHOLE_CARD * len(cards))
MEMORY = Resource(
    tencent.MEMORY,
    tencent.MEMORY_SOCKET,
    lambda cards: sum(card.size for card in cards) // tencent.MEMORY_UNIT,
)


@reader
def wired_containers(pod: Pod) -> list[Container]:
    """Those that cannot start without our PreStartContainer."""
    containers = (container for _, container in pod.containers_in_start_order())
    return [c for c in containers if any(asks_for(c, resource) for resource in WIRED)]


def gpushare_memory(unit: int) -> Resource:
    return Resource(gpushare.MEMORY, gpushare.SOCKET, lambda cards: gpushare.capacity(cards, unit))


def check_size(resource: Resource, cards: Sequence[Card]) -> None:
    """Past its limit the kubelet would drop the whole list, and tell only its own log."""
    if (units := resource.units(cards)) > MAX_IDS:
        raise TooManyUnitsError(
            f"this node has {units} units of {resource.name} and the kubelet takes {MAX_IDS}; "
            "use --memory-unit=GiB, and divide this node's pods' amounts by 1024"
        )


def offer_of(
    resource: Resource,
    cards: Sequence[Card],
    holdings: Iterable[Holding],
    grants: Mapping[str, Grant],
    live: Collection[str] | None,
) -> Offer:
    """All of the healthy cards, and as much of the others as pods still hold.

    Kubernetes subtracts those pods from the node's total, so withdrawing their part as well
    would take it from the healthy cards.
    """
    healthy = [card for card in cards if card.healthy]
    sound = {card.uuid for card in healthy}
    held: set[str] = set()
    stranded: set[str] = set()
    for holding in holdings:
        if holding.resource != resource.name or (live is not None and holding.pod_uid not in live):
            continue
        held.update(ids := holding.ids)
        grant = grants.get(holding.pod_uid)
        for share in grant.shares if grant else ():
            if share.container == holding.container and (bad := set(share.cards) - sound):
                stranded.update(sorted(ids)[: len(ids) * len(bad) // len(share.cards)])
    return make_offer(resource.units(cards), resource.units(healthy) + len(stranded), held)
