"""What nodes and pods put on the books, read from their objects alone."""

from contextlib import suppress

from vcuda.cards import CARDS_ANNOTATION, EVERY_MINOR
from vcuda.dialects import (
    gpushare,
    is_assigned,
    read_amounts,
    read_cards,
    read_gpu_amounts,
    read_request,
    recorded_placement,
    tencent,
)
from vcuda.errors import UserError
from vcuda.kube.objects import Node, Pod, quantity
from vcuda.kube.unreadable import UnreadableError, reader, report
from vcuda.placement.occupants import Host, Occupant
from vcuda.requests import (
    WHOLE_CARD,
    ContainerRequest,
    InvalidRequestError,
    Placement,
    PodRequest,
    Role,
)

# How long a choice holds for a pod that is not bound yet. The API server gives up on a write after
# a minute, so no Binding that was sent can land later.
HOLD_NS = 60 * 10**9

# Where a bound pod that cannot be read is counted. No real container has an empty name.
UNKNOWN_CARDS: Placement = {"": EVERY_MINOR}


@reader
def read_host(node: Node) -> Host:
    """Raises UserError if the node's description cannot be trusted."""
    if node.lost_fields:
        raise UnreadableError(f"its {node.lost_fields[0]} cannot be decoded", "correct the node")
    allocatable = node.status.allocatable
    try:
        cpu, ram = quantity(allocatable.get("cpu", 0)), quantity(allocatable.get("memory", 0))
        cards = read_cards(node)
        unit = gpushare.memory_unit_of(node, len(cards))
        upstream = CARDS_ANNOTATION not in node.metadata.annotations
        return Host(cards, int(cpu * 1000), int(ram), unit, insists=upstream)
    except ValueError as error:
        raise UserError(f"{error}; correct the node's status") from error


def read_occupant(pod: Pod, now_ns: int) -> Occupant | None:
    if pod.finished:
        return None
    return bound_occupant(pod) if pod.spec.node_name else claiming_occupant(pod, now_ns)


def bound_occupant(pod: Pod) -> Occupant:
    """Never raises. A pod that cannot be read may hold any card, so it is charged for them all."""
    try:
        request, record = _read_bound(pod)
    except UnreadableError:
        report(pod, f"is counted as holding every card of {pod.spec.node_name}")
        request, record = PodRequest((ContainerRequest("", WHOLE_CARD, 0),)), UNKNOWN_CARDS
    ends_at = pod.metadata.deletion_timestamp
    return Occupant(pod.full_name, pod.spec.node_name, request, record, ends_at=ends_at)


@reader
def _read_bound(pod: Pod) -> tuple[PodRequest, Placement | None]:
    request = _request_as_it_runs(pod)
    if not request.containers:
        return request, None
    # A record made for another node was overtaken by an earlier Binding.
    trusted = is_assigned(pod) or tencent.recorded_node(pod) in ("", pod.spec.node_name)
    return request, _record(pod, request) if trusted else None


def claiming_occupant(pod: Pod, now_ns: int) -> Occupant | None:
    """The place that an unbound pod's annotations claim, unless that has lapsed. Never raises."""
    try:
        return _read_claim(pod, now_ns)
    except UnreadableError:
        return None  # it holds nothing yet, and counts once it is bound


@reader
def _read_claim(pod: Pod, now_ns: int) -> Occupant | None:
    if not tencent.recorded_node(pod) or abs(now_ns - tencent.recorded_time_ns(pod)) >= HOLD_NS:
        return None
    request = _request_as_it_runs(pod)
    record = _record(pod, request)
    node = tencent.recorded_node(pod)
    return Occupant(pod.full_name, node, request, record, claim_only=True) if record else None


def _request_as_it_runs(pod: Pod) -> PodRequest:
    """Spoiling an annotation, or resizing the CPU, must not take a running pod off the books."""
    try:
        return read_request(pod)
    except InvalidRequestError as error:
        report(pod, f"has an invalid request: {error}")
    with suppress(InvalidRequestError):
        return read_amounts(pod)
    try:
        return read_gpu_amounts(pod)
    except UnreadableError:
        raise
    except InvalidRequestError:
        return PodRequest()  # no node starts such a pod


def _record(pod: Pod, request: PodRequest) -> Placement | None:
    """The recorded cards, if they cover the app containers. Upstream records no others."""
    if not request.containers:
        return None
    recorded = recorded_placement(pod)
    placement = {}
    for container in request.containers:
        minors = recorded.get(container.name, ())
        if container.is_covered_by(minors):
            placement[container.name] = minors
        elif container.role is Role.APP:
            return None
    return placement or None
