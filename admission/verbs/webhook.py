"""The admission webhook: refuses invalid requests, and steers GPU pods to our scheduler."""

import base64
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus

import msgspec

from admission.verbs.protocol import Json, MalformedError, decode
from vcuda.common.sizes import MIB
from vcuda.dialects import request_of
from vcuda.kube import Pod
from vcuda.kube.objects import Toleration
from vcuda.kube.unreadable import UnreadableError
from vcuda.model.requests import InvalidRequestError, PodRequest

MAX_REVIEW = 8 * MIB  # an object and its former self; the API server takes 3 MiB of each
GPU_TAINT = "nvidia.com/gpu"
STOCK_SCHEDULER = "default-scheduler"

_NULL = msgspec.Raw(b"null")


class _Kind(msgspec.Struct):
    kind: str


class _Request(msgspec.Struct, rename="camel"):
    uid: str
    kind: _Kind
    operation: str
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL


class _Review(msgspec.Struct, rename="camel"):
    request: _Request
    api_version: str = "admission.k8s.io/v1"


class _WorkloadSpec(msgspec.Struct, rename="camel"):
    template: Pod | None = None
    job_template: "_Workload | None" = None


class _Workload(msgspec.Struct):
    """A Deployment, Job, CronJob or anything else that holds a pod template as they do."""

    spec: _WorkloadSpec

    def pod(self) -> Pod | None:
        return self.spec.job_template.pod() if self.spec.job_template else self.spec.template


class Webhook:
    def __init__(self, scheduler_name: str, never_fits: Callable[[PodRequest], str | None]) -> None:
        """An empty `scheduler_name` leaves pods to the cluster's own scheduler."""
        self._scheduler_name = scheduler_name
        self._never_fits = never_fits

    def review(self, body: bytes) -> Json:
        review: _Review = decode(body, _Review, "the body")
        response = {"uid": review.request.uid, "allowed": True} | self._judge(review.request)
        return {"apiVersion": review.api_version, "kind": "AdmissionReview", "response": response}

    def _judge(self, asked: _Request) -> Json:
        is_pod = asked.kind.kind == "Pod"
        pod = _pod_in(asked.object, is_pod)
        if pod is None or (is_pod and asked.operation != "CREATE"):
            return {}
        try:
            request = request_of(pod)
        except InvalidRequestError as error:
            if isinstance(error, UnreadableError):
                return {"warnings": [str(error)]}  # the fault is ours, and the pod may have no GPU
            if _was_invalid(_pod_in(asked.old_object, is_pod)):
                return {"warnings": [str(error)]}  # it must stay possible to scale or delete it
            status = {"code": HTTPStatus.BAD_REQUEST, "message": str(error)}
            return {"allowed": False, "status": status}
        if not request.containers:
            return {}
        # Only a warning, since a node with larger cards may yet join.
        too_large = self._never_fits(request)
        verdict: Json = {"warnings": [f"the pod {too_large}"]} if too_large else {}
        if is_pod and (changes := list(self._changes(pod))):
            patch = base64.b64encode(msgspec.json.encode(changes)).decode()
            verdict |= {"patchType": "JSONPatch", "patch": patch}
        return verdict

    def _changes(self, pod: Pod) -> Iterator[Json]:
        spec = pod.spec
        if spec.node_name:
            return
        if self._scheduler_name and spec.scheduler_name in ("", STOCK_SCHEDULER):
            yield {"op": "add", "path": "/spec/schedulerName", "value": self._scheduler_name}
        if not any(map(_tolerates_gpu_nodes, spec.tolerations)):
            toleration = {"key": GPU_TAINT, "operator": "Exists", "effect": "NoSchedule"}
            if spec.tolerations:
                yield {"op": "add", "path": "/spec/tolerations/-", "value": toleration}
            else:
                yield {"op": "add", "path": "/spec/tolerations", "value": [toleration]}


def _pod_in(manifest: msgspec.Raw, is_pod: bool) -> Pod | None:
    """None for what we cannot read, which is for the API server's own validation to judge."""
    with suppress(MalformedError):
        found: Pod | _Workload = decode(manifest, Pod if is_pod else _Workload, "the object")
        return found if isinstance(found, Pod) else found.pod()
    return None


def _was_invalid(pod: Pod | None) -> bool:
    try:
        request_of(pod or Pod())
    except InvalidRequestError:
        return True
    return False


def _tolerates_gpu_nodes(toleration: Toleration) -> bool:
    return (
        toleration.operator == "Exists"
        and toleration.key in ("", GPU_TAINT)
        and toleration.effect in ("", "NoSchedule")
    )
