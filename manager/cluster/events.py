"""Kubernetes events, sent in the background and limited in rate."""

import logging
import threading
import time
from collections import deque

from vcuda.kube import ApiError, Client, Metadata, Node, Pod

SOURCE = "gpu-manager"
REPEAT_SECONDS = 60
MAX_WAITING = 256  # beyond it, the oldest are dropped

log = logging.getLogger(__name__)


class Events:
    def __init__(self, client: Client, node: str) -> None:
        # As the kubelet does, so that `kubectl describe node` finds them.
        self.node = Node(metadata=Metadata(name=node, uid=node))
        self._client = client
        self._lock = threading.Lock()
        self._quiet_until: dict[tuple[str, str, str], float] = {}
        self._waiting: deque[tuple[Pod | Node, str, str, bool]] = deque(maxlen=MAX_WAITING)

    def record(
        self,
        about: Pod | Node,
        reason: str,
        message: str,
        *,
        topic: str = "",
        every: float = REPEAT_SECONDS,
        warning: bool = True,
    ) -> None:
        """Never blocks. One object, reason and topic get one event in `every` seconds."""
        key, now = (about.metadata.uid, reason, topic), time.monotonic()
        with self._lock:
            if self._quiet_until.get(key, now) > now:
                return
            self._quiet_until[key] = now + every
        name = about.full_name if isinstance(about, Pod) else about.metadata.name
        log.log(logging.WARNING if warning else logging.INFO, "%s: %s: %s", name, reason, message)
        self._waiting.append((about, reason, message, warning))

    def send(self) -> None:
        """Sends what waits. Raises ApiError, and keeps the event if the server may yet take it."""
        now = time.monotonic()
        with self._lock:
            self._quiet_until = {key: end for key, end in self._quiet_until.items() if end > now}
        for _ in range(len(self._waiting)):
            about, reason, message, warning = event = self._waiting.popleft()
            try:
                self._client.record_event(about, reason, message, source=SOURCE, warning=warning)
            except ApiError as error:
                if not error.refused:
                    self._waiting.appendleft(event)
                raise
