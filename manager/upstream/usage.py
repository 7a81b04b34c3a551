"""Tencent's /usage and /metric, with its names and units: cards, percent and MiB."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric

from manager.cards.nvml import Gpu
from manager.cluster.pods import NodePod
from manager.core.grants import ContainerGrant, Grant
from manager.monitoring.sampling import UsageSample
from vcuda.common.sizes import MIB
from vcuda.model.requests import WHOLE_CARD

_LABELS = ("pod_name", "namespace", "node", "container_name")


class _Device(msgspec.Struct):
    id: str
    card_idx: str
    gpu: float | None
    mem: int | None
    pids: list[int]
    device_mem: int


class _Stat(msgspec.Struct):
    dev: list[_Device]


class _Spec(msgspec.Struct):
    gpu: float = 0
    mem: int = 0


class _PodUsage(msgspec.Struct):
    project: str
    user: str
    cluster: str
    stat: dict[str, _Stat]
    spec: dict[str, _Spec]


class TencentUsage:
    """One moment's use by each pod whose containers have been prepared."""

    def __init__(
        self,
        pods: Mapping[str, NodePod],
        grants: Mapping[str, Grant],
        gpus: Iterable[Gpu],
        sample: UsageSample,
    ) -> None:
        self._pods = pods
        self._gpus = {gpu.uuid: gpu for gpu in gpus}
        self._sample = sample
        self._by_uid = {
            uid: self._pod_usage(pods[uid], grant)
            for uid, grant in grants.items()
            if uid in pods and any(part.token for part in grant.parts)
        }

    def json(self) -> bytes:
        return msgspec.json.encode(_without_empty(msgspec.to_builtins({"usage": self._by_uid})))

    def collect(self) -> Iterator[Metric]:
        def family(name: str, text: str, label: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"container_{name}", text, labels=(*_LABELS, label))

        busy = family("gpu_utilization", "Percent of a card's time in use", "gpu")
        memory = family("gpu_memory_total", "MiB in use", "gpu_memory")
        asked_cards = family("request_gpu_utilization", "Cards requested", "req_of_gpu")
        asked_memory = family("request_gpu_memory", "MiB requested", "req_of_gpu_memory")
        for uid, usage in self._by_uid.items():
            pod = self._pods[uid]
            where = (pod.metadata.name, pod.metadata.namespace, pod.spec.node_name)
            for name, stat in usage.stat.items():
                _add_cards(busy, (*where, name), {d.card_idx: d.gpu for d in stat.dev})
                _add_cards(memory, (*where, name), {d.card_idx: d.mem for d in stat.dev})
            for name, spec in usage.spec.items():
                asked_cards.add_metric((*where, name, "total"), spec.gpu)
                asked_memory.add_metric((*where, name, "total"), spec.mem)
        yield from (busy, memory, asked_cards, asked_memory)

    def _pod_usage(self, pod: NodePod, grant: Grant) -> _PodUsage:
        stat, spec = {}, {container.name: _Spec() for container in pod.spec.containers}
        for part in grant.parts:
            devices = [self._device(part, self._gpus[u]) for u in part.cards if u in self._gpus]
            if part.token and devices:
                stat[part.request.name] = _Stat(devices)
                asked = sum(part.caps) or part.request.preferred_memory
                memory = asked // MIB or sum(device.device_mem for device in devices)
                spec[part.request.name] = _Spec(part.request.total_core / WHOLE_CARD, memory)
        variables = {v.name: v.value for first in pod.spec.containers[:1] for v in first.env}
        user, cluster = variables.get("SUBMITTER"), pod.metadata.annotations.get("clusterName")
        return _PodUsage(pod.metadata.namespace, user or "", cluster or "", stat, spec)

    def _device(self, part: ContainerGrant, gpu: Gpu) -> _Device:
        use = self._sample.uses.get((part.token, gpu.uuid))
        return _Device(
            id=gpu.bus_id,
            card_idx=str(gpu.index),
            gpu=use.percent if use else None,
            mem=use.memory // MIB if use and use.memory is not None else None,
            pids=use.pids if use else [],
            device_mem=gpu.total // MIB,
        )


def _add_cards(
    family: GaugeMetricFamily, labels: tuple[str, ...], by_index: Mapping[str, float | None]
) -> None:
    known = {index: value for index, value in by_index.items() if value is not None}
    for index, value in known.items():
        family.add_metric((*labels, f"gpu{index}"), value)
    if len(known) == len(by_index):
        family.add_metric((*labels, "total"), sum(known.values()))


def _without_empty(value: object) -> object:
    """As protobuf's JSON has it: no zero or empty field, though a map keeps an empty message."""
    if isinstance(value, dict):
        return {key: _without_empty(inner) for key, inner in value.items() if inner}
    return [_without_empty(inner) for inner in value] if isinstance(value, list) else value
