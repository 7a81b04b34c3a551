"""From Kubernetes objects to dialect-free requests and cards, and from placements back.

Callers need not know which dialect a pod spoke. `memory_unit` is the node's unit of gpu-mem.
"""

import re
import time
from collections.abc import Sequence
from math import ceil

from vcuda.cards import CARDS_ANNOTATION, Card, decode_cards
from vcuda.dialects import gpushare, tencent
from vcuda.dialects.gpushare import DEFAULT_MEMORY_UNIT
from vcuda.kube.objects import Node, Pod
from vcuda.kube.unreadable import UnreadableError, reader
from vcuda.placement import POLICY_NAMES
from vcuda.placement.occupants import Host
from vcuda.requests import (
    ANY_CARD,
    WHOLE_CARD,
    CardSelector,
    InvalidRequestError,
    Placement,
    PodRequest,
)
from vcuda.versions import UnknownVersionError

POLICY = "vcuda.io/policy"
MODELS = "vcuda.io/card-models"
EXCLUDED_MODELS = "vcuda.io/exclude-card-models"
UUIDS = "vcuda.io/card-uuids"
EXCLUDED_UUIDS = "vcuda.io/exclude-card-uuids"

MAX_GPU_CONTAINERS = 64
MAX_SELECTOR_LENGTH = 4096

# The path of a container's limit, or of anything that holds one.
_LIMITS = re.compile(r"spec(\.(initC|c)ontainers(\.\d+(\.resources(\.limits(\..*)?)?)?)?)?", re.S)


@reader
def read_gpu_amounts(pod: Pod, memory_unit: int = DEFAULT_MEMORY_UNIT) -> PodRequest:
    """What the pod's spec asks of the cards. Nobody can edit that once the pod exists.

    `containers` is empty for a pod without a GPU. Raises InvalidRequestError.
    """
    if lost := next(filter(_LIMITS.fullmatch, pod.lost_fields), None):
        raise UnreadableError(f"the pod's {lost} cannot be decoded", "recreate the pod")
    containers = tencent.container_requests(pod)
    shared = gpushare.container_requests(pod, memory_unit)
    if containers and shared:
        raise InvalidRequestError(
            f"the pod asks for both {gpushare.MEMORY} and {tencent.CORE}; use one of them"
        )
    containers = containers or shared
    if len(containers) > MAX_GPU_CONTAINERS:
        raise InvalidRequestError(
            f"{len(containers)} containers ask for a GPU; use at most {MAX_GPU_CONTAINERS} in a pod"
        )
    if shared:
        return PodRequest(containers, one_card=True, memory_unit=memory_unit)
    return PodRequest(containers)


@reader
def read_amounts(pod: Pod, memory_unit: int = DEFAULT_MEMORY_UNIT) -> PodRequest:
    """The same with its CPU and RAM, which a resize can change. Raises InvalidRequestError."""
    request = read_gpu_amounts(pod, memory_unit)
    try:
        cpu, ram = ceil(pod.requested("cpu") * 1000), ceil(pod.requested("memory"))
    except ValueError as error:
        raise InvalidRequestError(f"{error}; correct the pod's cpu and memory") from error
    return request._replace(cpu=cpu, ram=ram)


@reader
def read_request(pod: Pod, memory_unit: int = DEFAULT_MEMORY_UNIT) -> PodRequest:
    """The amounts, with the wishes in the pod's annotations. Raises InvalidRequestError."""
    request = read_amounts(pod, memory_unit)
    if not request.containers:
        return request
    tencent.core_limit(pod)  # a bad one is better refused here than on the node
    try:
        tencent.init_cards(pod)
    except UnknownVersionError as error:
        raise InvalidRequestError(error.cause, error.fix) from None
    policy = pod.metadata.annotations.get(POLICY)
    if policy is not None and policy not in POLICY_NAMES:
        raise InvalidRequestError(
            f"annotation {POLICY} is {policy[:40]!r}; use one of {', '.join(POLICY_NAMES)}"
        )
    lists = [_names(pod, key) for key in (MODELS, EXCLUDED_MODELS, UUIDS, EXCLUDED_UUIDS)]
    selector = CardSelector(*lists) if any(lists) else ANY_CARD
    return request._replace(selector=selector, policy=policy)


def _names(pod: Pod, key: str) -> tuple[str, ...]:
    text = pod.metadata.annotations.get(key, "")
    if len(text) > MAX_SELECTOR_LENGTH:
        raise InvalidRequestError(
            f"annotation {key} is too long; keep it within {MAX_SELECTOR_LENGTH} characters"
        )
    return tuple(filter(None, map(str.strip, text.split(","))))


@reader
def core_limit(pod: Pod) -> int | None:
    """The percent that the pod's slices may burst to, if any. Raises InvalidRequestError."""
    return tencent.core_limit(pod) or (WHOLE_CARD if gpushare.is_spoken_by(pod) else None)


@reader
def recorded_placement(pod: Pod) -> Placement:
    """The cards that the pod's annotations name, leaving out what is absent or unreadable.

    Anyone can write these, so check the result with `placement.misfit` before following it.
    """
    if gpushare.is_spoken_by(pod):
        return gpushare.recorded_placement(pod)
    return tencent.recorded_placement(pod)


@reader
def is_assigned(pod: Pod) -> bool:
    """Whether the pod's annotations say that the node has given it its cards."""
    return gpushare.is_assigned(pod) if gpushare.is_spoken_by(pod) else tencent.is_assigned(pod)


@reader
def scheduler_annotations(
    pod: Pod, node: str, host: Host, placement: Placement, now_ns: int, *, claim: bool
) -> dict[str, str]:
    """What the extender records. With `claim`, it charges the pod to the node before binding."""
    if not gpushare.is_spoken_by(pod):
        return tencent.scheduler_annotations(pod, node, placement, now_ns)
    request = read_amounts(pod).in_unit(host.memory_unit)
    card = _only_card(placement, host.cards)
    record = gpushare.annotations(request, card, now_ns, assigned=False)
    # gpushare has no claim of its own, and one left naming another node would void the record.
    return record | tencent.claim(node, now_ns) if claim or tencent.recorded_node(pod) else record


@reader
def node_annotations(
    pod: Pod, placement: Placement, cards: Sequence[Card], memory_unit: int = DEFAULT_MEMORY_UNIT
) -> dict[str, str]:
    """What the node records when it has given the cards. Once written, a repeat adds nothing."""
    if not gpushare.is_spoken_by(pod):
        return tencent.node_annotations(pod, placement)
    request, card = read_gpu_amounts(pod, memory_unit), _only_card(placement, cards)
    record = gpushare.annotations(request, card, time.time_ns(), assigned=True)
    if gpushare.is_assigned(pod):
        del record[gpushare.ASSUME_TIME]
    return record


def _only_card(placement: Placement, cards: Sequence[Card]) -> Card:
    (minor,) = next(iter(placement.values()))
    return next((card for card in cards if card.minor == minor), Card(minor=minor, size=0))


@reader
def read_cards(node: Node) -> tuple[Card, ...]:
    """The cards that the node publishes, or equal ones from its capacity. Raises UserError."""
    published = node.metadata.annotations.get(CARDS_ANNOTATION)
    if published is not None:
        return decode_cards(published)
    return tencent.cards_from_capacity(node) or gpushare.cards_from_capacity(node)
