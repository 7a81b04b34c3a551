"""Tencent's resource names and annotations. No other module spells them."""

import re

import msgspec

from vcuda.cards import Card, equal_cards
from vcuda.kube.objects import Container, Node, Pod, quantity
from vcuda.requests import (
    WHOLE_CARD,
    ContainerRequest,
    InvalidRequestError,
    Placement,
    ResourceNames,
    validate,
)
from vcuda.sizes import MIB

CORE = "tencent.com/vcuda-core"
MEMORY = "tencent.com/vcuda-memory"
MEMORY_UNIT = 256 * MIB
NAMES = ResourceNames(CORE, MEMORY, "256 MiB")

CORE_LIMIT = "tencent.com/vcuda-core-limit"
CARDS_PREFIX = "tencent.com/predicate-gpu-idx-"
PREDICATE_NODE = "tencent.com/predicate-node"
PREDICATE_TIME = "tencent.com/predicate-time"
ASSIGNED = "tencent.com/gpu-assigned"
MODEL_LABEL = "gaia.tencent.com/gpu-model"

# Upstream has no key for init containers and sidecars.
INIT_CARDS = "vcuda.io/init-cards"
INIT_CARDS_VERSION = 1

_MINORS = re.compile(r" *[0-9]{1,3} *(, *[0-9]{1,3} *){0,63}")


class _InitCards(msgspec.Struct):
    version: int
    containers: dict[str, tuple[int, ...]]


def container_requests(pod: Pod) -> tuple[ContainerRequest, ...]:
    """The pod's GPU containers in start order. Raises InvalidRequestError."""
    found = []
    for role, container in pod.containers_in_start_order():
        core, units = _amount(container, CORE), _amount(container, MEMORY)
        if core or units:
            found.append(ContainerRequest(container.name, core, units * MEMORY_UNIT, role))
            validate(found[-1], NAMES)
    return tuple(found)


def _amount(container: Container, resource: str) -> int:
    value = container.resources.limits.get(resource)
    if value is None:
        return 0
    try:
        amount = quantity(value)
        if amount == int(amount):
            return int(amount)
    except ValueError:
        pass
    raise InvalidRequestError(
        f"container {container.name} asks for {resource} {str(value)[:40]!r}; use a whole number"
    )


def core_limit(pod: Pod) -> int | None:
    """The percent that the pod's slices may burst to, if it says. Raises InvalidRequestError."""
    text = pod.metadata.annotations.get(CORE_LIMIT)
    if text is None:
        return None
    if not re.fullmatch(r"\+?[0-9]{1,18}", text.strip()) or int(text) == 0:
        raise InvalidRequestError(
            f"annotation {CORE_LIMIT} is {text[:40]!r}; use a whole percent from 1 to 100"
        )
    return min(int(text), WHOLE_CARD)


def recorded_placement(pod: Pod) -> Placement:
    """The cards that the pod's annotations name, leaving out what is absent or unreadable.

    Anyone can write these, so check the result with `placement.misfit` before following it.
    """
    annotations = pod.metadata.annotations
    placement = _init_cards(pod) if INIT_CARDS in annotations else {}
    for index, container in enumerate(pod.spec.containers):
        text = annotations.get(f"{CARDS_PREFIX}{index}", "")
        if _MINORS.fullmatch(text):
            placement[container.name] = tuple(map(int, text.split(",")))
    return placement


def _init_cards(pod: Pod) -> dict[str, tuple[int, ...]]:
    try:
        record = msgspec.json.decode(pod.metadata.annotations[INIT_CARDS], type=_InitCards)
    except (msgspec.DecodeError, RecursionError):
        return {}
    if record.version != INIT_CARDS_VERSION:
        return {}
    names = {container.name for container in pod.spec.init_containers}
    return {name: minors for name, minors in record.containers.items() if name in names}


def recorded_node(pod: Pod) -> str:
    return pod.metadata.annotations.get(PREDICATE_NODE, "")


def recorded_time_ns(pod: Pod) -> int:
    text = pod.metadata.annotations.get(PREDICATE_TIME, "")
    return int(text) if re.fullmatch(r"[0-9]{1,19}", text) else 0


def is_assigned(pod: Pod) -> bool:
    return pod.metadata.annotations.get(ASSIGNED) == "true"


def scheduler_annotations(pod: Pod, node: str, placement: Placement, now_ns: int) -> dict[str, str]:
    """What the extender records when it has chosen."""
    choice = {PREDICATE_NODE: node, PREDICATE_TIME: str(now_ns), ASSIGNED: "false"}
    return _card_annotations(pod, placement) | choice


def node_annotations(pod: Pod, placement: Placement) -> dict[str, str]:
    """What the node records when it has given the cards."""
    return _card_annotations(pod, placement) | {ASSIGNED: "true"}


def _card_annotations(pod: Pod, placement: Placement) -> dict[str, str]:
    annotations = {
        f"{CARDS_PREFIX}{index}": ",".join(map(str, placement[container.name]))
        for index, container in enumerate(pod.spec.containers)
        if container.name in placement
    }
    init = {c.name: placement[c.name] for c in pod.spec.init_containers if c.name in placement}
    if init:
        annotations[INIT_CARDS] = msgspec.json.encode(_InitCards(INIT_CARDS_VERSION, init)).decode()
    return annotations


def passed_over_reason(pod: Pod) -> str:
    """What upstream's filter says of each node but the chosen one."""
    return f"pod {pod.metadata.uid} has already been matched to another node"


def cards_from_capacity(node: Node) -> tuple[Card, ...]:
    capacity = node.status.capacity
    return equal_cards(
        int(quantity(capacity.get(CORE, 0))) // WHOLE_CARD,
        int(quantity(capacity.get(MEMORY, 0))) * MEMORY_UNIT,
        node.metadata.labels.get(MODEL_LABEL, ""),
    )
