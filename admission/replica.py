"""One running extender: its books, the watches that feed them, and their upkeep."""

import logging
import threading
import time
from http import HTTPStatus

from admission.books import Books, Hold
from admission.extender import Extender
from admission.lease import Lease
from admission.mirrors import NodeMirror, PodMirror, WithdrawalMirror
from admission.pending import PendingPods
from vcuda.dialects.gpushare import UNHEALTHY_NAMESPACE
from vcuda.errors import UserError
from vcuda.kube import ApiError, Client, Node, Pod, Watcher
from vcuda.kube.client import NODES, PODS, UNFINISHED, config_maps_path
from vcuda.kube.objects import ConfigMap

UPKEEP_SECONDS = 0.5
CATCH_UP_SECONDS = 1.0  # how long a call waits for a listing before it is sent back to the queue

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, client: Client, books: Books, lease: tuple[str, str] | None = None) -> None:
        """`lease` is a namespace and a name, where there are several replicas."""
        self.books = books
        self._client = client
        self._pending = PendingPods(client, books)
        self._pods = Watcher(client, PODS, Pod, PodMirror(books, self._pending), UNFINISHED)
        config_maps = config_maps_path(UNHEALTHY_NAMESPACE)
        self._watchers = (
            self._pods,
            Watcher(client, NODES, Node, NodeMirror(books)),
            # Optional, because the account of Tencent's extender need not read ConfigMaps.
            Watcher(client, config_maps, ConfigMap, WithdrawalMirror(books), optional=True),
        )
        self._lease = Lease(client, *lease, self._pods.relist) if lease else None
        self._stopped = threading.Event()
        self.extender = Extender(client, books, self._pending, self._ensure_may_place)

    def start(self) -> None:
        for watcher in self._watchers:
            watcher.start()
        if self._lease:
            self._lease.watcher.start()
        threading.Thread(target=self._keep_up, name="upkeep", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        for watcher in self._watchers:
            watcher.stop()
        if self._lease:
            self._lease.watcher.stop()

    @property
    def ready(self) -> bool:
        return all(watcher.synced.is_set() for watcher in self._watchers)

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
        for watcher in self._watchers:
            if not watcher.synced.wait(deadline - time.monotonic()):
                raise UserError(
                    f"gpu-admission is not ready: it is still reading the cluster from "
                    f"{self._client.server}; see its log if this lasts"
                )

    def _keep_up(self) -> None:
        while not self._stopped.wait(UPKEEP_SECONDS):
            try:
                self.upkeep()
            except ApiError as error:
                log.warning("%s", error)
            except Exception:
                log.exception("upkeep failed")

    def upkeep(self) -> None:
        doubtful = self.books.lapse()
        if not self.ready:
            return
        self.books.learn()
        self._pending.wake_those_with_room()
        for hold in doubtful:
            self.books.resolve(hold, bound=self._is_bound(hold))
        self._pending.report_invalid()

    def _is_bound(self, hold: Hold) -> bool:
        metadata = hold.pod.metadata
        try:
            pod = self._client.get_pod(metadata.namespace, metadata.name)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return False
            raise
        return pod.metadata.uid == metadata.uid and bool(pod.spec.node_name) and not pod.finished
