"""The kubelet's two calls for a container, in their order.

Allocate names no pod, so it only promises paths under a fresh token. PreStartContainer learns whose
token that is, grants the pod its cards, and wires the container.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from manager.books import Books
from manager.capacity import WIRED, wired_containers
from manager.events import Events
from manager.grants import Grant
from manager.inventory import Inventory
from manager.kubelet import wire
from manager.kubelet.checkpoint import Checkpoint, Holding
from manager.monitoring.reports import Reports
from manager.pods import NodePod, Pods
from manager.publishing import NodeRecord
from manager.state import State
from manager.upkeep import Upkeep
from manager.upstream import answers
from manager.wiring import Wiring, check_volumes, promised_token
from vcuda import dialects
from vcuda.dialects import gpushare, tencent
from vcuda.errors import UserError


class PodGoneError(UserError):
    pass


@dataclass(frozen=True, kw_only=True)
class Allocator:
    state: State
    checkpoint: Checkpoint
    pods: Pods
    books: Books
    inventory: Inventory
    wiring: Wiring
    upkeep: Upkeep
    reports: Reports
    events: Events
    node: NodeRecord
    allow_slices: bool
    on_wired: Callable[[], None]

    def allocate(self, resource: str, ids: Sequence[str]) -> wire.Message:
        if resource == gpushare.MEMORY:
            cards = self.inventory.cards
            minor = cards[0].minor if len(cards) == 1 else None
            variables = gpushare.container_variables(len(ids), minor, self.node.labels)
            return self.wiring.promise(variables)
        return self.wiring.promise({}) if resource in WIRED else wire.Allocation()

    def prestart(self, resource: str, ids: Sequence[str]) -> None:
        """Raises UserError to keep the container waiting; the kubelet then tries again."""
        serve = self._wire if resource in WIRED else self._require_core
        served = False
        for holding in self.checkpoint.holders(resource, ids):
            try:
                serve(holding)
                served = True
            except PodGoneError:
                continue  # the checkpoint can still list the pod that had these IDs before
            except (UserError, OSError) as error:
                if pod := self.pods.get(holding.pod_uid):
                    self.events.record(pod, "GpuNotGranted", str(error), topic=str(error))
                raise UserError(str(error)) from None
        if not served:
            raise UserError(f"no live pod holds these {resource} IDs in the kubelet's checkpoint")

    def _require_core(self, holding: Holding) -> None:
        """Only the core plugin wires a container, so memory alone would start it with no card."""
        wanted = (holding.pod_uid, holding.container, tencent.CORE)
        if all((h.pod_uid, h.container, h.resource) != wanted for h in self.checkpoint.holdings()):
            dialects.read_amounts(self._pod(holding.pod_uid))
            raise UserError(f"the kubelet gave no {tencent.CORE} to this pod; recreate it")

    def _wire(self, holding: Holding) -> None:
        promise = holding.allocation()
        if answers.is_upstreams(promise):
            return  # the kubelet replays all that it needs, and Upkeep counts it
        # A restart is served from the books alone, so it works while the API server is down.
        grant = self.books.grants.get(holding.pod_uid) or self._grant(holding.pod_uid)
        token = promised_token(self.state, promise)
        tenancy = self.books.bind(grant.uid, holding.container, token) if token else None
        if tenancy is None:
            raise UserError(
                "this pod was admitted by another device plugin, or with another "
                "--virtual-manager-path; recreate it"
            )
        working = self.inventory.working
        for card in tenancy.quota.cards:
            if card.uuid not in working:
                # A static pod's UID is a hash of its manifest, so it would come back as itself.
                renew = "change the pod's manifest" if grant.static else "recreate the pod"
                raise UserError(
                    f"this pod's card {card.uuid} is unhealthy or gone; "
                    f"wait for it, or {renew} to get another"
                )
        minors = [working[card.uuid] for card in tenancy.quota.cards]
        is_same_driver = self.wiring.fill(tenancy, minors, promise)
        self.reports.open(tenancy)
        self.upkeep.doubt_quota(tenancy.token)
        self.on_wired()
        if not is_same_driver and (pod := self.pods.get(grant.uid)):
            advice = "some of its libraries are only in /usr/local/nvidia/lib64; recreate the pod"
            self.events.record(pod, "GpuDriverChanged", f"the driver was upgraded, and {advice}")

    def _grant(self, uid: str) -> Grant:
        pod = self._pod(uid)
        for container in wired_containers(pod):
            check_volumes(container)
        if not self.allow_slices and not all(
            c.whole for c in dialects.read_amounts(pod).containers
        ):
            raise UserError("this node runs with --share-mode=false; ask for whole cards")
        self._count_the_others(uid)
        problem = self.books.follow(pod, self.inventory.cards)
        if problem is None and (grant := self.books.grants.get(uid)):
            return grant
        # The extender may know of a pod's end, or of a pod's arrival, before we do.
        neighbours = self.pods.catch_up()
        self._count_the_others(uid)
        pod = self._pod(uid)
        problem = self.books.follow(pod, self.inventory.cards)
        grant = self.books.place(pod, self.inventory.cards, neighbours.values())
        if problem and dialects.recorded_placement(pod):
            message = f"the cards recorded on the pod were not followed: {problem}"
            self.events.record(pod, "GpuPlacementChanged", message)
        return grant

    def _count_the_others(self, uid: str) -> None:
        self.upkeep.settle()
        if (uncounted := self.upkeep.uncounted) and uid not in self.books.grants:
            raise UserError(
                f"pod {uncounted[0]} runs on this node's cards and cannot be read, so no card is "
                "known to be free; see gpu-manager's log, and correct or delete that pod"
            )

    def _pod(self, uid: str) -> NodePod:
        pod = self.pods.get(uid) or self.pods.catch_up().get(uid)
        if pod is None:
            raise PodGoneError(uid)
        return pod
