"""From Kubernetes objects to dialect-free requests and cards."""

from math import ceil

from vcuda.cards import CARDS_ANNOTATION, Card, decode_cards
from vcuda.dialects import tencent
from vcuda.kube.objects import Node, Pod
from vcuda.placement import POLICY_NAMES
from vcuda.requests import ANY_CARD, CardSelector, InvalidRequestError, PodRequest

POLICY = "vcuda.io/policy"
MODELS = "vcuda.io/card-models"
EXCLUDED_MODELS = "vcuda.io/exclude-card-models"
UUIDS = "vcuda.io/card-uuids"
EXCLUDED_UUIDS = "vcuda.io/exclude-card-uuids"

MAX_GPU_CONTAINERS = 64
MAX_SELECTOR_LENGTH = 4096


def read_amounts(pod: Pod) -> PodRequest:
    """What the pod's spec asks for. Unlike annotations, nobody can edit that once it runs.

    `containers` is empty for a pod without a GPU. Raises InvalidRequestError.
    """
    containers = tencent.container_requests(pod)
    if len(containers) > MAX_GPU_CONTAINERS:
        raise InvalidRequestError(
            f"{len(containers)} containers ask for a GPU; use at most {MAX_GPU_CONTAINERS} in a pod"
        )
    try:
        cpu, ram = ceil(pod.requested("cpu") * 1000), ceil(pod.requested("memory"))
    except ValueError as error:
        raise InvalidRequestError(f"{error}; correct the pod's cpu and memory") from error
    return PodRequest(containers, cpu=cpu, ram=ram)


def read_request(pod: Pod) -> PodRequest:
    """The amounts, with the wishes in the pod's annotations. Raises InvalidRequestError."""
    request = read_amounts(pod)
    if not request.containers:
        return request
    tencent.core_limit(pod)  # a bad one is better refused here than on the node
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


def read_cards(node: Node) -> tuple[Card, ...]:
    """The cards that the node publishes, or equal ones from its capacity. Raises UserError."""
    published = node.metadata.annotations.get(CARDS_ANNOTATION)
    return tencent.cards_from_capacity(node) if published is None else decode_cards(published)
