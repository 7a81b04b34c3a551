"""The node's books: which pod holds what. Anyone can annotate a pod, so these decide."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from manager.grants import Grant, Share, Tenancy, decode_grant
from manager.pods import NodePod
from manager.state import State
from vcuda import dialects
from vcuda.cards import Card
from vcuda.kube.unreadable import UnreadableError
from vcuda.pages import ComputePolicy
from vcuda.placement import misfit, place
from vcuda.requests import InvalidRequestError, Placement, PodRequest, Usage, booking, total_usage
from vcuda.versions import FormatError

log = logging.getLogger(__name__)


class Books:
    """`grants` and `tenancies` are replaced, never changed, so that any thread can hold them."""

    def __init__(self, state: State, policy: ComputePolicy, memory_unit: int) -> None:
        self.memory_unit = memory_unit  # of gpushare's requests
        self.grants: Mapping[str, Grant] = {}  # by pod UID
        self.tenancies: Mapping[str, Tenancy] = {}  # by token
        self._state = state
        self._policy = policy
        self._lock = threading.RLock()
        self._bookings: dict[str, Mapping[int, Usage]] = {}  # by pod UID, for `_booked_on`
        self._booked_on: Sequence[Card] = ()

    def load(self) -> None:
        for path in self._state.stored_grants():
            try:
                self._enter(decode_grant(path.read_bytes()))
            except (OSError, FormatError) as error:
                log.warning(
                    "%s is set aside, and its pod counted from its annotations: %s", path, error
                )
                self._state.discard(path)

    def follow(self, pod: NodePod, cards: Sequence[Card]) -> str | None:
        """Grants the cards recorded on the pod, or says why not. Raises InvalidRequestError."""
        request = dialects.read_request(pod, self.memory_unit)
        recorded = dialects.recorded_placement(pod)
        with self._lock:
            if pod.kubelet_uid in self.grants:
                return None
            problem = misfit(request, recorded, cards, self.used(cards))
            if problem is None:
                self._grant(pod, request, recorded, cards)
            return problem

    def place(self, pod: NodePod, cards: Sequence[Card], neighbours: Iterable[NodePod]) -> Grant:
        """Chooses cards here, sparing those recorded on pods that have yet to start.

        Raises InvalidRequestError or NoRoomError.
        """
        request = dialects.read_request(pod, self.memory_unit)
        with self._lock:
            if pod.kubelet_uid not in self.grants:
                used = self.used(cards)
                for other in neighbours:
                    if (
                        other.kubelet_uid != pod.kubelet_uid
                        and other.kubelet_uid not in self.grants
                    ):
                        used = total_usage([used, self._promised(other, cards, used)])
                self._grant(pod, request, place(request, cards, used), cards)
            return self.grants[pod.kubelet_uid]

    def adopt(
        self, pod: NodePod, cards: Sequence[Card], placement: Placement, *, inherited: bool
    ) -> None:
        """Counts a pod that got its cards under other books, whether or not it fits.

        Raises UnreadableError.
        """
        try:
            request = dialects.read_gpu_amounts(pod, self.memory_unit)
        except UnreadableError:
            raise
        except InvalidRequestError:
            return
        minors = {card.minor for card in cards}
        with self._lock:
            known = tuple(
                container
                for container in request.containers
                if container.is_covered_by(given := placement.get(container.name, ()))
                and minors.issuperset(given)
            )
            if known and pod.kubelet_uid not in self.grants:
                self._grant(pod, PodRequest(known), placement, cards, inherited=inherited)

    def bind(self, uid: str, container: str, token: str) -> Tenancy | None:
        """Ties a container to its directory. None if the books do not have that container."""
        with self._lock:
            if grant := self.grants.get(uid):
                shares = tuple(
                    replace(share, token=token) if share.container == container else share
                    for share in grant.shares
                )
                self._store(replace(grant, shares=shares))
            return self.tenancies.get(token)

    def set_core_limit(self, uid: str, limit: int | None) -> None:
        with self._lock:
            if grant := self.grants.get(uid):
                self._store(replace(grant, core_limit=limit))

    def release(self, uid: str) -> None:
        with self._lock:
            self.grants = {key: grant for key, grant in self.grants.items() if key != uid}
            self.tenancies = {
                key: tenancy for key, tenancy in self.tenancies.items() if tenancy.uid != uid
            }
            self._bookings.pop(uid, None)
            (self._state.grants / quote(uid, safe="")).unlink(missing_ok=True)

    def used(self, cards: Sequence[Card]) -> dict[int, Usage]:
        with self._lock:
            if cards != self._booked_on:
                self._bookings, self._booked_on = {}, cards
            for uid in self.grants.keys() - self._bookings.keys():
                grant = self.grants[uid]
                self._bookings[uid] = booking(grant.request, grant.placement(cards), cards)
            return total_usage(self._bookings.values())

    def _promised(
        self, pod: NodePod, cards: Sequence[Card], used: Mapping[int, Usage]
    ) -> dict[int, Usage]:
        """What the pod will be granted when it starts, if its record can be followed."""
        try:
            request = dialects.read_request(pod, self.memory_unit)
            recorded = dialects.recorded_placement(pod)
        except InvalidRequestError:
            return {}
        return {} if misfit(request, recorded, cards, used) else booking(request, recorded, cards)

    def _grant(
        self,
        pod: NodePod,
        request: PodRequest,
        placement: Placement,
        cards: Sequence[Card],
        *,
        inherited: bool = False,
    ) -> None:
        uuids = {card.minor: card.uuid for card in cards}
        shares = tuple(
            Share(c.name, c.role, c.core, c.memory, tuple(uuids[m] for m in placement[c.name]))
            for c in request.containers
        )
        about = pod.metadata
        grant = Grant(
            pod.kubelet_uid,
            about.namespace,
            about.name,
            shares,
            inherited=inherited,
            static=pod.is_static,
        )
        with suppress(InvalidRequestError):
            grant = replace(grant, core_limit=dialects.core_limit(pod))
        self._enter(grant)  # stored by `bind`, before any container can start on it
        log.debug("granted %s cards %s", pod.full_name, dict(placement))

    def _store(self, grant: Grant) -> None:
        # Not synced: a grant that a power cut damages is rebuilt from the pod's annotations.
        self._state.create()
        path = self._state.grants / quote(grant.uid, safe="")
        self._state.write(path, msgspec.json.encode(grant), 0o600)
        self._enter(grant)

    def _enter(self, grant: Grant) -> None:
        tenancies = {
            token: tenancy for token, tenancy in self.tenancies.items() if tenancy.uid != grant.uid
        }
        for share in grant.shares:
            if share.token:
                tenancies[share.token] = Tenancy(
                    grant.uid,
                    grant.namespace,
                    grant.pod,
                    share.container,
                    self._state.tenant(share.token),
                    share.quota(grant.core_limit, self._policy),
                )
        self.grants, self.tenancies = {**self.grants, grant.uid: grant}, tenancies
