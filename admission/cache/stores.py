"""The informers' stores, which feed nodes and pods into the cache."""

from collections.abc import Iterator

from admission.cache.cluster import Cache
from admission.cache.pending import PendingPods
from vcuda.kube import Node, Pod


class NodeStore:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def replace(self, nodes: Iterator[Node]) -> None:
        missing = self._cache.node_names()
        for node in nodes:
            self.update(node)
            missing.discard(node.metadata.name)
        self._cache.forget_nodes(missing)
        self._cache.recount()

    def update(self, node: Node) -> None:
        self._cache.see_node(node)

    def delete(self, node: Node) -> None:
        self._cache.forget_nodes([node.metadata.name])


class PodStore:
    def __init__(self, cache: Cache, pending: PendingPods) -> None:
        self._cache = cache
        self._pending = pending

    def replace(self, pods: Iterator[Pod]) -> None:
        missing = self._cache.pod_uids()
        for pod in pods:
            self.update(pod)
            if pod.unschedulable:
                self._pending.refused_earlier(pod)
            missing.discard(pod.metadata.uid)
        self._cache.forget_pods(missing)
        self._cache.recount()

    def update(self, pod: Pod) -> None:
        self._cache.see_pod(pod)
        if not pod.spec.node_name and not pod.finished:
            self._pending.seen(pod)

    def delete(self, pod: Pod) -> None:
        self._cache.forget_pods([pod.metadata.uid])
