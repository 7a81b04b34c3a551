"""Keeping the books and the tenants' files in step with the pods. Nothing here calls the API."""

import threading
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from manager.books import Books
from manager.capacity import WIRED, wired_containers
from manager.events import Events
from manager.grants import Grant, Tenancy
from manager.inventory import Inventory
from manager.kubelet.checkpoint import Checkpoint, Holding
from manager.pods import NodePod, Pods
from manager.state import State
from manager.upstream import answers
from manager.wiring import promised_token
from vcuda import dialects
from vcuda.kube.unreadable import UnreadableError
from vcuda.requests import InvalidRequestError
from vcuda.versions import FormatError

HOUR = 3600


class Upkeep:
    def __init__(
        self,
        state: State,
        checkpoint: Checkpoint,
        pods: Pods,
        books: Books,
        inventory: Inventory,
        events: Events,
    ) -> None:
        self.uncounted: list[str] = []  # pods that run on cards here and cannot be read
        self._state = state
        self._checkpoint = checkpoint
        self._pods = pods
        self._books = books
        self._inventory = inventory
        self._events = events
        self._written: dict[str, Tenancy] = {}  # by token
        self._settling = threading.Lock()

    def settle(self) -> None:
        """Frees the cards of pods that ended, and counts started pods that the books lack."""
        with self._settling:
            grants = self._books.grants  # first: each of these was made from a pod seen by now
            live = self._pods.live
            if live is None:
                return
            for uid in grants.keys() - live.keys():
                if not self._may_still_run(grants[uid]):
                    self._books.release(uid)
            unknown = {
                uid: pod for uid, pod in live.items() if uid not in grants and _may_ask_for_gpu(pod)
            }
            held = defaultdict(list)
            for holding in self._checkpoint.holdings() if unknown else ():
                if holding.pod_uid in unknown and holding.resource in WIRED:
                    held[holding.pod_uid].append(holding)
            uncounted = []
            for uid, holdings in held.items():
                try:
                    self._adopt(unknown[uid], holdings)
                except UnreadableError:
                    uncounted.append(unknown[uid].full_name)
            self.uncounted = uncounted

    def _may_still_run(self, grant: Grant) -> bool:
        """A static pod outlives its mirror. The kubelet forgets it before admitting another."""
        return grant.static and any(h.pod_uid == grant.uid for h in self._checkpoint.holdings())

    def _adopt(self, pod: NodePod, holdings: list[Holding]) -> None:
        cards = self._inventory.cards
        answered = {holding.container: holding.allocation() for holding in holdings}
        if any(map(answers.is_upstreams, answered.values())):
            placement = dict(dialects.recorded_placement(pod))
            for container, answer in answered.items():
                if given := answers.given_minors(answer, self._inventory.gpus):
                    placement[container] = given
            self._books.adopt(pod, cards, placement, inherited=True)
        elif _has_started_on_a_card(pod, answered):
            self._books.adopt(pod, cards, dialects.recorded_placement(pod), inherited=False)
            for container, answer in answered.items():
                self._books.bind(
                    pod.kubelet_uid, container, promised_token(self._state, answer) or ""
                )

    def warn_of_inherited_pods(self) -> None:
        for uid, grant in self._books.grants.items():
            if grant.inherited and (pod := self._pods.get(uid)):
                message = (
                    "this pod was admitted by the device plugin that ran here before: its cards "
                    "are counted, but vcuda's limits do not bind it; recreate it"
                )
                self._events.record(pod, "GpuPodInherited", message, every=HOUR)

    def resize(self) -> None:
        """Takes each pod's core limit into the books. A bad value changes nothing."""
        for uid, grant in self._books.grants.items():
            if (pod := self._pods.get(uid)) is None:
                continue
            try:
                limit = dialects.core_limit(pod)
            except InvalidRequestError as error:
                message = f"{error}; the limit is unchanged"
                self._events.record(pod, "GpuResizeRefused", message, topic=message)
                continue
            if limit != grant.core_limit:
                self._books.set_core_limit(uid, limit)

    def write_quotas(self) -> None:
        """Brings each quota file up to date, whether the pod or --compute-policy changed."""
        tenancies = self._books.tenancies
        for token in list(self._written):
            if token not in tenancies:
                self.doubt_quota(token)
        for token, tenancy in tenancies.items():
            if self._written.get(token) is not tenancy:
                self._written[token] = tenancy  # first, so that `doubt_quota` cannot be overtaken
                try:
                    _write_quota(tenancy)
                except OSError:
                    self.doubt_quota(token)
                    raise

    def doubt_quota(self, token: str) -> None:
        """For whoever else writes the file: a resize may have come in between."""
        self._written.pop(token, None)

    def warn_of_lost_state(self) -> None:
        for tenancy in self._books.tenancies.values():
            pod = self._pods.get(tenancy.uid)
            if pod and pod.is_running(tenancy.container) and not tenancy.tenant.config.exists():
                message = (
                    f"the node lost its GPU state for container {tenancy.container}: running "
                    "processes keep their limits but new ones cannot use CUDA; restart the pod"
                )
                self._events.record(pod, "GpuStateLost", message, topic=tenancy.token, every=HOUR)

    def clean(self) -> None:
        """Deletes the directories of containers whose pods are gone."""
        self._state.create()
        tokens = self._state.tokens()  # first: a directory is made only after its tenancy
        live = self._pods.live
        if live is not None and (unknown := tokens - self._books.tenancies.keys()):
            for holding in self._checkpoint.holdings():
                if holding.pod_uid in live:
                    unknown.discard(promised_token(self._state, holding.allocation()) or "")
            for token in unknown:
                self._state.discard(self._state.tenant(token).directory)
        self._state.empty_trash()


def _write_quota(tenancy: Tenancy) -> None:
    with suppress(FileNotFoundError):  # it is PreStart that makes the directory
        with suppress(FormatError):
            if tenancy.tenant.quota() == tenancy.quota:
                return
        tenancy.tenant.write_quota(tenancy.quota)


def _may_ask_for_gpu(pod: NodePod) -> bool:
    try:
        return bool(pod.lost_fields or wired_containers(pod))
    except UnreadableError:
        return True


def _has_started_on_a_card(pod: NodePod, allocated: Collection[str]) -> bool:
    """Unlike an annotation, this cannot be forged."""
    return any(status.runtime_id and status.name in allocated for status in pod.statuses)
