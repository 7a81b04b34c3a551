"""From Kubernetes objects to dialect-free requests and cards, and from placements back.

Callers need not know which dialect a pod spoke. gpu-manager passes `dialects` as its own settings
have them; everyone else takes the defaults.
"""

import re
from collections.abc import Sequence
from math import ceil

from vcuda.common.errors import UnknownVersionError
from vcuda.dialects import gpushare, tencent
from vcuda.dialects.protocol import Dialect
from vcuda.kube.objects import Container, Node, Pod
from vcuda.kube.unreadable import UnreadableError, reader
from vcuda.model.cards import CARDS_ANNOTATION, Card, decode_cards
from vcuda.model.requests import CardSelector, InvalidRequestError, Placement, PodRequest
from vcuda.placement import POLICY_NAMES
from vcuda.placement.counting import NodeCapacity

# A pod that speaks none of the others is read in the first.
DIALECTS: list[Dialect] = [tencent.Tencent(), gpushare.Gpushare()]

POLICY = "vcuda.io/policy"
MODELS = "vcuda.io/card-models"
EXCLUDED_MODELS = "vcuda.io/exclude-card-models"
UUIDS = "vcuda.io/card-uuids"
EXCLUDED_UUIDS = "vcuda.io/exclude-card-uuids"

MAX_GPU_CONTAINERS = 64
MAX_SELECTOR_LENGTH = 4096

# The path of a container's limit, or of anything that holds one.
_LIMITS = re.compile(r"spec(\.(initC|c)ontainers(\.\d+(\.resources(\.limits(\..*)?)?)?)?)?", re.S)


def _dialect_of(pod: Pod, dialects: Sequence[Dialect] = DIALECTS) -> Dialect:
    return next((one for one in dialects[1:] if one.is_spoken_by(pod)), dialects[0])


@reader
def gpu_amounts_of(pod: Pod, dialects: Sequence[Dialect] = DIALECTS) -> PodRequest:
    """What the pod's spec asks of the cards. Nobody can edit that once the pod exists.

    `containers` is empty for a pod without a GPU. Raises InvalidRequestError.
    """
    if lost := next(filter(_LIMITS.fullmatch, pod.lost_fields), None):
        raise UnreadableError(f"the pod's {lost} cannot be decoded", "recreate the pod")
    asked = {
        dialect.resources[0].name: request
        for dialect in dialects
        if (request := dialect.read_request(pod)).containers
    }
    if len(asked) > 1:
        one, other, *_ = sorted(asked)
        raise InvalidRequestError(f"the pod asks for both {one} and {other}; use one of them")
    request = next(iter(asked.values()), PodRequest())
    if (count := len(request.containers)) > MAX_GPU_CONTAINERS:
        raise InvalidRequestError(
            f"{count} containers ask for a GPU; use at most {MAX_GPU_CONTAINERS} in a pod"
        )
    return request


@reader
def amounts_of(pod: Pod, dialects: Sequence[Dialect] = DIALECTS) -> PodRequest:
    """The same with its CPU and RAM, which a resize can change. Raises InvalidRequestError."""
    request = gpu_amounts_of(pod, dialects)
    try:
        cpu, ram = ceil(pod.requested("cpu") * 1000), ceil(pod.requested("memory"))
    except ValueError as error:
        raise InvalidRequestError(f"{error}; correct the pod's cpu and memory") from error
    return request._replace(cpu=cpu, ram=ram)


@reader
def request_of(pod: Pod, dialects: Sequence[Dialect] = DIALECTS) -> PodRequest:
    """The amounts, with the wishes in the pod's annotations. Raises InvalidRequestError."""
    request = amounts_of(pod, dialects)
    if not request.containers:
        return request
    tencent.core_limit(pod)  # a bad one is better refused here than on the node
    try:
        tencent.init_cards(pod)
    except UnknownVersionError as error:
        raise InvalidRequestError(error.cause, error.fix) from None
    policy = pod.metadata.annotations.get(POLICY, request.policy)
    if policy is not None and policy not in POLICY_NAMES:
        raise InvalidRequestError(
            f"annotation {POLICY} is {policy[:40]!r}; use one of {', '.join(POLICY_NAMES)}"
        )
    lists = [_names(pod, key) for key in (MODELS, EXCLUDED_MODELS, UUIDS, EXCLUDED_UUIDS)]
    selector = CardSelector(*lists) if any(lists) else request.selector
    return request._replace(selector=selector, policy=policy)


def _names(pod: Pod, key: str) -> tuple[str, ...]:
    text = pod.metadata.annotations.get(key, "")
    if len(text) > MAX_SELECTOR_LENGTH:
        raise InvalidRequestError(
            f"annotation {key} is too long; keep it within {MAX_SELECTOR_LENGTH} characters"
        )
    return tuple(filter(None, map(str.strip, text.split(","))))


@reader
def gpu_containers(pod: Pod) -> list[Container]:
    """Those that gpu-manager must prepare before they start, whether or not they are valid."""
    containers = (container for _, container in pod.containers_in_start_order())
    return [c for c in containers if any(dialect.is_used_by(c) for dialect in DIALECTS)]


@reader
def core_limit(pod: Pod) -> int | None:
    """The percent that the pod's slices may burst to, if any. Raises InvalidRequestError."""
    return tencent.core_limit(pod) or _dialect_of(pod).default_core_limit(pod)


@reader
def recorded_placement(pod: Pod) -> Placement:
    """The cards that the pod's annotations name, leaving out what is absent or unreadable.

    Anyone can write these, so check the result with `placement.misfit` before following it.
    """
    return _dialect_of(pod).read_placement(pod)


@reader
def is_assigned(pod: Pod) -> bool:
    """Whether the pod's annotations say that the node has given it its cards."""
    return _dialect_of(pod).is_assigned(pod)


@reader
def scheduled_record(
    pod: Pod, node: str, capacity: NodeCapacity, placement: Placement, now_ns: int, *, assume: bool
) -> dict[str, str]:
    """What the extender records. With `assume`, it charges the pod to the node before binding."""
    record = _dialect_of(pod).scheduled_record(pod, node, capacity, placement, now_ns)
    # An earlier assumption is replaced too, since one that named another node would void this.
    if assume or tencent.recorded_node(pod):
        record |= tencent.assumption(node, now_ns)
    return record


@reader
def assigned_record(
    pod: Pod, placement: Placement, cards: Sequence[Card], dialects: Sequence[Dialect] = DIALECTS
) -> dict[str, str]:
    """What the node records when it has given the cards. Once written, a repeat adds nothing."""
    return _dialect_of(pod, dialects).assigned_record(pod, placement, cards)


@reader
def read_cards(node: Node) -> tuple[Card, ...]:
    """The cards that the node publishes, or equal ones from its capacity. Raises UserError."""
    published = node.metadata.annotations.get(CARDS_ANNOTATION)
    if published is not None:
        return decode_cards(published)
    return next(filter(None, (dialect.cards_from_capacity(node) for dialect in DIALECTS)), ())
