"""What each command reports. `-o json` prints these structs as they are."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from vcuda.dialects import read_request
from vcuda.dialects.records import UNKNOWN_CARDS, read_host, read_occupant
from vcuda.errors import UserError
from vcuda.kube import ApiError, Client, Node, Pod
from vcuda.kube.client import NODES, PODS, UNFINISHED, namespaced_path
from vcuda.placement.explain import nodes_with_room, why_no_room
from vcuda.placement.fleet import NodeState
from vcuda.placement.occupants import Host, Occupant, settle
from vcuda.requests import NOTHING, InvalidRequestError, Placement, PodRequest
from vcuda.withdrawals import read_withdrawals

JSON_VERSION = 1


class CardReport(Struct):
    minor: int
    uuid: str
    model: str
    healthy: bool
    memory_bytes: int
    booked_memory_bytes: int
    booked_core: int
    pods: list[str]


class NodeReport(Struct):
    name: str
    cards: list[CardReport]
    problem: str | None


class ContainerReport(Struct):
    name: str
    role: str
    core: int
    memory_bytes: int | None  # None for whole cards, which are not capped
    cards: list[int]


class PodReport(Struct):
    namespace: str
    name: str
    status: str
    node: str | None
    containers: list[ContainerReport]
    problem: str | None


class _CountedNode(NamedTuple):
    node: Node
    state: NodeState
    placements: dict[str, Placement]  # by namespace/name
    problem: str | None


def _counted_nodes(client: Client, *, without: str = "") -> Iterator[_CountedNode]:
    occupants: dict[str, dict[str, Occupant]] = defaultdict(dict)
    now = time.time_ns()
    for pod in client.items(PODS, Pod, UNFINISHED):
        if pod.full_name != without and (occupant := read_occupant(pod, now)):
            occupants[occupant.node][pod.full_name] = occupant
    withdrawn = read_withdrawals(client)
    for node in client.items(NODES, Node):
        try:
            host, problem = read_host(node).without(withdrawn.get(node.metadata.name, ())), None
        except UserError as error:
            host, problem = Host(), str(error)
        yield _CountedNode(node, *settle(host, occupants[node.metadata.name]), problem)


def node_reports(client: Client) -> list[NodeReport]:
    return [
        NodeReport(node.metadata.name, list(_card_reports(state, placements)), problem)
        for node, state, placements, problem in _counted_nodes(client)
        if state.cards or problem
    ]


def _card_reports(state: NodeState, placements: dict[str, Placement]) -> Iterator[CardReport]:
    for card in state.cards:
        core, memory = state.used.get(card.minor, NOTHING)
        pods = sorted(
            name
            for name, placement in placements.items()
            if any(card.minor in minors for minors in placement.values())
        )
        yield CardReport(
            card.minor, card.uuid, card.model, card.healthy, card.size, memory, core, pods
        )


def pod_reports(client: Client, namespace: str | None) -> list[PodReport]:
    pods = client.items(namespaced_path(namespace, "pods") if namespace else PODS, Pod, UNFINISHED)
    units = cache(lambda: _memory_units(client))
    reports = (_pod_report(pod, units) for pod in pods if not pod.finished)
    return [report for report in reports if report.containers or report.problem]


def _memory_units(client: Client) -> dict[str, int]:
    """Each node's unit of gpu-mem. Someone who may not list nodes sees the default."""
    units = {}
    with suppress(ApiError):
        for node in client.items(NODES, Node):
            with suppress(UserError):
                units[node.metadata.name] = read_host(node).memory_unit
    return {name: unit for name, unit in units.items() if unit}


def _pod_report(pod: Pod, units: Callable[[], dict[str, int]]) -> PodReport:
    metadata = pod.metadata
    status = "Terminating" if metadata.deletion_timestamp else pod.status.phase
    report = PodReport(metadata.namespace, metadata.name, status, None, [], None)
    report.node = pod.spec.node_name or None
    occupant = read_occupant(pod, time.time_ns()) if report.node else None
    try:
        request = read_request(pod)
    except InvalidRequestError as error:
        request, report.problem = occupant.request if occupant else PodRequest(), str(error)
    if request.memory_unit:
        request = request.in_unit(units().get(pod.spec.node_name, min(units().values(), default=0)))
    placement = (occupant and occupant.placement) or {}
    if placement == UNKNOWN_CARDS:
        report.problem = report.problem or "it cannot be read, and counts as holding every card"
        return report
    for one in request.containers:
        memory, cards = None if one.whole else one.memory, list(placement.get(one.name, ()))
        report.containers.append(ContainerReport(one.name, one.role.value, one.core, memory, cards))
    return report


def why(client: Client, pod: Pod) -> str:
    """The rest of a sentence that begins with the pod's name."""
    if pod.status.phase not in ("", "Pending"):
        return f"is not Pending: it is {pod.status.phase} on {pod.spec.node_name or 'no node'}"
    try:
        request = read_request(pod)
    except InvalidRequestError as error:
        return f"has an invalid request: {error}"
    if pod.spec.node_name:
        return f"is bound to {pod.spec.node_name} and has not started; its events say why"
    if not request.containers:
        return f"asks for no GPU; {_scheduler_says(pod)}"
    nodes = {
        node.metadata.name: state
        for node, state, _, _ in _counted_nodes(client, without=pod.full_name)
        if not node.spec.unschedulable
        and pod.spec.node_selector.items() <= node.metadata.labels.items()
    }
    if pod.spec.node_selector and not any(state.cards for state in nodes.values()):
        return "has a nodeSelector that matches no schedulable node with a GPU"
    roomy = nodes_with_room(request, nodes)
    if not roomy:
        return why_no_room(request, nodes)
    others = f" and {len(roomy) - 1} more" if len(roomy) > 1 else ""
    return f"would fit the cards of {roomy[0]}{others}; {_scheduler_says(pod)}"


def _scheduler_says(pod: Pod) -> str:
    for condition in pod.status.conditions:
        if condition.type == "PodScheduled" and condition.message:
            return f"kube-scheduler says: {condition.message}"
    name = pod.spec.scheduler_name or "default-scheduler"
    return f"no scheduler has tried it yet, so check that {name} runs"
