"""Tencent's resource names and annotations. No other module spells them."""

import re

import msgspec

from vcuda.cards import Card, equal_cards
from vcuda.dialects.amounts import limit_of, parse_minors
from vcuda.kube.objects import Node, Pod, quantity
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


class _Versioned(msgspec.Struct):
    version: int


class _InitCards(_Versioned):
    containers: dict[str, tuple[int, ...]]


def container_requests(pod: Pod) -> tuple[ContainerRequest, ...]:
    """The pod's GPU containers in start order. Raises InvalidRequestError."""
    found = []
    for role, container in pod.containers_in_start_order():
        core, units = limit_of(container, CORE), limit_of(container, MEMORY)
        if core or units:
            found.append(ContainerRequest(container.name, core, units * MEMORY_UNIT, role))
            validate(found[-1], NAMES)
    return tuple(found)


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
        if minors := parse_minors(annotations.get(f"{CARDS_PREFIX}{index}", "")):
            placement[container.name] = minors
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


def check_record_version(pod: Pod) -> None:
    """Raises InvalidRequestError if another release wrote a record that this one cannot read."""
    if INIT_CARDS not in pod.metadata.annotations:
        return
    try:
        version = msgspec.json.decode(pod.metadata.annotations[INIT_CARDS], type=_Versioned).version
    except (msgspec.DecodeError, RecursionError):
        return
    if version != INIT_CARDS_VERSION:
        raise InvalidRequestError(
            f"annotation {INIT_CARDS} has format version {version} and this release reads "
            f"{INIT_CARDS_VERSION}; run the same release of gpu-admission and gpu-manager"
        )


def recorded_node(pod: Pod) -> str:
    return pod.metadata.annotations.get(PREDICATE_NODE, "")


def recorded_time_ns(pod: Pod) -> int:
    text = pod.metadata.annotations.get(PREDICATE_TIME, "")
    return int(text) if re.fullmatch(r"[0-9]{1,19}", text) else 0


def is_assigned(pod: Pod) -> bool:
    return pod.metadata.annotations.get(ASSIGNED) == "true"


def scheduler_annotations(pod: Pod, node: str, placement: Placement, now_ns: int) -> dict[str, str]:
    """What the extender records when it has chosen."""
    return _card_annotations(pod, placement) | claim(node, now_ns) | {ASSIGNED: "false"}


def claim(node: str, now_ns: int) -> dict[str, str]:
    """What charges a pod to a node before it is bound."""
    return {PREDICATE_NODE: node, PREDICATE_TIME: str(now_ns)}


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


def no_match_reason(pod: Pod, shortage: str) -> str:
    """What upstream's filter says of a node with no room, and then why."""
    return f"pod {pod.metadata.uid} does not match with this node: {shortage}"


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
