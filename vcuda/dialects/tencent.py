"""Tencent's resource names and annotations. No other module spells them."""

import re
from contextlib import suppress

import msgspec

from vcuda.cards import Card, equal_cards
from vcuda.dialects.amounts import limit_of, parse_minors
from vcuda.kube.objects import Node, Pod, quantity
from vcuda.kube.unreadable import reader
from vcuda.requests import (
    WHOLE_CARD,
    ContainerRequest,
    InvalidRequestError,
    Placement,
    ResourceNames,
    validate,
)
from vcuda.sizes import MIB
from vcuda.versions import FormatError, UnknownVersionError, Versioned, decode_versioned

CORE = "tencent.com/vcuda-core"
MEMORY = "tencent.com/vcuda-memory"
MEMORY_UNIT = 256 * MIB
NAMES = ResourceNames(CORE, MEMORY, "256 MiB")
CORE_SOCKET, MEMORY_SOCKET = "vcore.sock", "vmemory.sock"  # of the device plugins
NODE_SELECTOR = {"nvidia-device-enable": "enable"}  # of the DaemonSet

CORE_LIMIT = "tencent.com/vcuda-core-limit"
CARDS_PREFIX = "tencent.com/predicate-gpu-idx-"
PREDICATE_NODE = "tencent.com/predicate-node"
PREDICATE_TIME = "tencent.com/predicate-time"
ASSIGNED = "tencent.com/gpu-assigned"
MODEL_LABEL = "gaia.tencent.com/gpu-model"

# Upstream has no key for init containers and sidecars.
INIT_CARDS = "vcuda.io/init-cards"
INIT_CARDS_VERSION = 1

# Python counts the four ASCII separators as white space, which Unicode does not.
_PERCENT = re.compile(r"[^\S\x1c-\x1f]*+\+?([0-9]{1,18})[^\S\x1c-\x1f]*+")


class _InitCards(Versioned):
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
    found = _PERCENT.fullmatch(text)
    if not found or int(found[1]) == 0:
        raise InvalidRequestError(
            f"annotation {CORE_LIMIT} is {text[:40]!r}; use a whole percent from 1 to 100"
        )
    return min(int(found[1]), WHOLE_CARD)


def recorded_placement(pod: Pod) -> Placement:
    annotations = pod.metadata.annotations
    placement = {}
    with suppress(UnknownVersionError):
        placement = init_cards(pod)
    for index, container in enumerate(pod.spec.containers):
        if minors := parse_minors(annotations.get(f"{CARDS_PREFIX}{index}", "")):
            placement[container.name] = minors
    return placement


def init_cards(pod: Pod) -> dict[str, tuple[int, ...]]:
    """A damaged record names no card. Raises UnknownVersionError."""
    text = pod.metadata.annotations.get(INIT_CARDS)
    if text is None:
        return {}
    try:
        record = decode_versioned(f"annotation {INIT_CARDS}", text, _InitCards, INIT_CARDS_VERSION)
    except UnknownVersionError:
        raise
    except FormatError:
        return {}
    names = {container.name for container in pod.spec.init_containers}
    return {name: minors for name, minors in record.containers.items() if name in names}


def recorded_node(pod: Pod) -> str:
    return pod.metadata.annotations.get(PREDICATE_NODE, "")


@reader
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
