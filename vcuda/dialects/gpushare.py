"""gpushare's resource names, annotations and variables. No other module spells them."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from vcuda.cards import EVERY_MINOR, MAX_CARD_SIZE, Card, equal_cards
from vcuda.dialects.amounts import asks_for, limit_of, parse_minors
from vcuda.kube.objects import ConfigMap, Node, Pod, quantity
from vcuda.kube.unreadable import UnreadableError, reader
from vcuda.requests import ContainerRequest, InvalidRequestError, Placement, PodRequest
from vcuda.sizes import GIB, MIB

MEMORY = "aliyun.com/gpu-mem"
COUNT = "aliyun.com/gpu-count"
SOCKET = "aliyungpushare.sock"  # of the device plugin
NODE_SELECTOR = {"gpushare": "true"}  # of the DaemonSet
MEMORY_UNITS = {"GiB": GIB, "MiB": MIB}
DEFAULT_MEMORY_UNIT = GIB
CORE = 1  # percent that each container books; it may burst to the whole card

# Each is a container variable. All but CONTAINER_UNITS are pod annotations too.
CARD = "ALIYUN_COM_GPU_MEM_IDX"
POD_UNITS = "ALIYUN_COM_GPU_MEM_POD"
CARD_UNITS = "ALIYUN_COM_GPU_MEM_DEV"
CONTAINER_UNITS = "ALIYUN_COM_GPU_MEM_CONTAINER"

ASSIGNED = "ALIYUN_COM_GPU_MEM_ASSIGNED"
ASSUME_TIME = "ALIYUN_COM_GPU_MEM_ASSUME_TIME"
FOREIGN_ALLOCATION = "scheduler.framework.gpushare.allocation"

NO_CGPU_LABEL = "cgpu.disable.isolation"
NO_CGPU_VARIABLE = "CGPU_DISABLE"

UNHEALTHY_NAMESPACE = "kube-system"
UNHEALTHY_PREFIX = "unhealthy-gpu-"  # and the node's name
UNHEALTHY_KEY = "gpus"

NO_ROOM_REASON = "Insufficient GPU Memory in one device"

# No card has this many GiB, or this few MiB.
_FEWEST_MIB = 1024

_LISTED_MINOR = re.compile(r"(?<![\w-])[0-9]{1,3}(?![\w-])")
_Units = Annotated[int, msgspec.Meta(le=MAX_CARD_SIZE)]


def is_spoken_by(pod: Pod) -> bool:
    containers = (*pod.spec.containers, *pod.spec.init_containers)
    return any(asks_for(container, MEMORY) for container in containers)


def container_requests(pod: Pod, memory_unit: int) -> tuple[ContainerRequest, ...]:
    """The pod's GPU containers in start order. Raises InvalidRequestError."""
    found = []
    for role, container in pod.containers_in_start_order():
        units = limit_of(container, MEMORY)
        if units < 0:
            raise InvalidRequestError(
                f"container {container.name} asks for a negative amount; set {MEMORY} above 0"
            )
        if units:
            found.append(ContainerRequest(container.name, CORE, units * memory_unit, role))
    return tuple(found)


def recorded_card(pod: Pod) -> int | None:
    minors = parse_minors(pod.metadata.annotations.get(CARD, ""))
    return minors[0] if len(minors) == 1 else None


def recorded_placement(pod: Pod) -> Placement:
    card = recorded_card(pod)
    return {
        container.name: (card,)
        for _, container in pod.containers_in_start_order()
        if card is not None and asks_for(container, MEMORY)
    }


@reader
def foreign_allocation(pod: Pod) -> dict[int, int]:
    """Units by card, as Aliyun's own scheduler records them. Only its kubectl plugin reads this."""
    text = pod.metadata.annotations.get(FOREIGN_ALLOCATION, "{}")
    try:
        by_container = msgspec.json.decode(text, type=dict[int, dict[int, _Units]])
    except (msgspec.DecodeError, UnicodeError):
        return {}
    units: dict[int, int] = {}
    for by_card in by_container.values():
        for minor, amount in by_card.items():
            units[minor] = units.get(minor, 0) + max(amount, 0)
    return units


def is_assigned(pod: Pod) -> bool:
    return pod.metadata.annotations.get(ASSIGNED) == "true"


def annotations(request: PodRequest, card: Card, now_ns: int, *, assigned: bool) -> dict[str, str]:
    """The record of a pod's card: by the extender at bind, then by the node as `assigned`."""
    (total,) = request.merged().containers
    return {
        CARD: str(card.minor),
        POD_UNITS: str(total.memory // request.memory_unit),
        CARD_UNITS: str(card.size // request.memory_unit),
        ASSIGNED: "true" if assigned else "false",
        ASSUME_TIME: str(now_ns),
    }


def container_variables(
    units: int, certain_minor: int | None, node_labels: Mapping[str, str]
) -> dict[str, str]:
    """What Allocate gives a container that asked for `units`.

    Programs take CONTAINER_UNITS / CARD_UNITS of the total that CUDA reports. That total is the
    slice here, so the three amounts are equal.
    """
    variables = dict.fromkeys((CONTAINER_UNITS, POD_UNITS, CARD_UNITS), str(units))
    if certain_minor is not None:
        variables[CARD] = str(certain_minor)
    if node_labels.get(NO_CGPU_LABEL) == "true":
        variables[NO_CGPU_VARIABLE] = "true"
    return variables


def capacity(cards: Sequence[Card], memory_unit: int) -> int:
    """The node's gpu-mem. Each card is rounded down, since no pod spans two."""
    return sum(card.size // memory_unit for card in cards)


def booked_units(card: Card, booked: int, memory_unit: int) -> int:
    """What `booked` bytes take from the card's gpu-mem, whichever dialect booked them."""
    return card.size // memory_unit - (card.size - booked) // memory_unit


def memory_unit_of(node: Node, card_count: int) -> int:
    """The bytes in one of this node's gpu-mem, or 0 if it has none. Nothing records the unit."""
    units = int(quantity(node.status.capacity.get(MEMORY, 0)))
    if units <= 0 or card_count <= 0:
        return 0
    return MIB if units >= _FEWEST_MIB * card_count else GIB


def cards_from_capacity(node: Node) -> tuple[Card, ...]:
    units, count = (int(quantity(node.status.capacity.get(name, 0))) for name in (MEMORY, COUNT))
    unit = memory_unit_of(node, count)
    return equal_cards(count, units // count * count * unit) if unit else ()


def withdrawn_cards(config_map: ConfigMap) -> tuple[str, frozenset[int]] | None:
    """A node's name and the minors that an operator has withdrawn, if this ConfigMap says.

    If the list cannot be read, any of the cards may be the faulty one, so all are withdrawn.
    """
    name = config_map.metadata.name
    if not name.startswith(UNHEALTHY_PREFIX):
        return None
    try:
        minors = _listed_minors(config_map)
    except UnreadableError:
        minors = EVERY_MINOR
    return name.removeprefix(UNHEALTHY_PREFIX), frozenset(minors)


@reader
def _listed_minors(config_map: ConfigMap) -> tuple[int, ...]:
    if {"data", f"data.{UNHEALTHY_KEY}"}.intersection(config_map.lost_fields):
        raise UnreadableError("the list of cards cannot be decoded")
    return tuple(map(int, _LISTED_MINOR.findall(config_map.data.get(UNHEALTHY_KEY, ""))))


def not_served_reason(node: str) -> str:
    return f"The node {node} is not for GPU share, need skip"
