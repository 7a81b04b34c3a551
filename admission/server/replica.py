"""One running extender: its cache, the informers that feed it, and its background loop."""

import time
from typing import Any

from admission.cache.cluster import Cache, Reservation
from admission.cache.pending import PendingPods
from admission.cache.stores import NodeStore, PodStore
from admission.server.lease import Lease
from admission.verbs.extender import Extender
from vcuda.common.errors import UserError
from vcuda.common.loops import Loop
from vcuda.dialects.withdrawals import watch_withdrawals
from vcuda.kube import Client, Informer, Node, Pod
from vcuda.kube.client import NODES, PODS, UNFINISHED, pod_path

UPKEEP_SECONDS = 0.5
CATCH_UP_SECONDS = 1.0  # how long a call waits for a listing before it is sent back to the queue


class Replica:
    def __init__(self, client: Client, cache: Cache, lease: tuple[str, str] | None = None) -> None:
        """`lease` is a namespace and a name, where there are several replicas."""
        self.cache = cache
        self._client = client
        self._pending = PendingPods(client, cache)
        self._pods = Informer(client, PODS, Pod, PodStore(cache, self._pending), UNFINISHED)
        self._informers = (
            self._pods,
            Informer(client, NODES, Node, NodeStore(cache)),
            watch_withdrawals(client, cache.see_withdrawn),
        )
        self._lease = Lease(client, *lease, self._pods.relist) if lease else None
        self._threads: list[Informer[Any] | Loop] = [*self._informers]
        self._threads += [self._lease.informer] if self._lease else []
        self._threads.append(Loop("upkeep", self.upkeep, UPKEEP_SECONDS))
        self.extender = Extender(client, cache, self._pending, self._ensure_may_place)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        for thread in reversed(self._threads):
            thread.stop()

    @property
    def ready(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers)

    @property
    def placing(self) -> bool:
        return self.ready and (self._lease is None or self._lease.held)

    def can_decide_at_once(self) -> bool:
        """Whether a decision would need no call to the API server, and no wait for one."""
        return self.ready and not (self._lease and self._lease.renewal_due)

    def _ensure_may_place(self) -> None:
        if self._lease:
            self._lease.ensure_held()
        if self.ready:
            return
        deadline = time.monotonic() + CATCH_UP_SECONDS
        for informer in self._informers:
            if not informer.synced.wait(deadline - time.monotonic()):
                raise UserError(
                    f"gpu-admission is not ready: it is still reading the cluster from "
                    f"{self._client.server}; see its log if this lasts"
                )

    def upkeep(self) -> None:
        doubtful = self.cache.lapse()
        if not self.ready:
            return
        self.cache.learn()
        self._pending.wake_those_with_room()
        for reservation in doubtful:
            self.cache.resolve(reservation, bound=self._is_bound(reservation))
        self._pending.report_invalid()

    def _is_bound(self, reservation: Reservation) -> bool:
        metadata = reservation.pod.metadata
        pod = self._client.find(pod_path(metadata.namespace, metadata.name), Pod)
        return bool(
            pod and pod.metadata.uid == metadata.uid and pod.spec.node_name and not pod.finished
        )
