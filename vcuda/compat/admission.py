"""gpu-admission's classes, from when its cache was called the books."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from admission.cache import cluster, pending, stores
from admission.server import lease, replica
from admission.simulate import trace
from admission.verbs import extender, inspection, webhook
from vcuda.compat.plumbing import same_as, with_keywords
from vcuda.compat.requests import released, returning_released

Hold = cluster.Reservation


def inspect(books: cluster.Cache, only_node: str | None) -> Any:
    return inspection.inspect(books, only_node)


class Books(cluster.Cache):
    hosts = returning_released(cluster.Cache.hosts)
    residents = returning_released(cluster.Cache.residents)
    states = returning_released(cluster.Cache.states)
    resolve = with_keywords(cluster.Cache.resolve, hold="reserved")


class Extender(extender.Extender):
    __init__ = with_keywords(extender.Extender.__init__, books="cache")


class PendingPods(pending.PendingPods):
    __init__ = with_keywords(pending.PendingPods.__init__, books="cache")


class NodeMirror(stores.NodeStore):
    __init__ = with_keywords(stores.NodeStore.__init__, books="cache")


class PodMirror(stores.PodStore):
    __init__ = with_keywords(stores.PodStore.__init__, books="cache")


class Replica(replica.Replica):
    __init__ = with_keywords(replica.Replica.__init__, books="cache")
    books = same_as("cache")


class Lease(lease.Lease):
    watcher = same_as("informer")


class Webhook(webhook.Webhook):
    def __init__(self, scheduler_name: str, never_fits: Callable[[Any], str | None]) -> None:
        super().__init__(scheduler_name, lambda request: never_fits(released(request)))


def _released_pod(pod: trace.TracePod) -> trace.TracePod:
    return replace(pod, request=released(pod.request))


def make_pod(*args: Any, **kwargs: Any) -> trace.TracePod:
    return _released_pod(trace.make_pod(*args, **kwargs))


def read_pods(*args: Any, **kwargs: Any) -> list[trace.TracePod]:
    return list(map(_released_pod, trace.read_pods(*args, **kwargs)))
