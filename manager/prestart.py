"""PreStartContainer: from device IDs to the pod, its cards, and a wired container."""

from collections.abc import Callable, Sequence

from manager.books import Books
from manager.capacity import WIRED
from manager.events import Events
from manager.grants import Grant, Lease
from manager.inventory import Inventory
from manager.kubelet.checkpoint import Checkpoint, Holding
from manager.pods import NodePod, Pods
from manager.state import State
from manager.upstream import answers
from manager.wiring import Wiring, check_volumes, promised_token
from vcuda import dialects
from vcuda.dialects import tencent
from vcuda.errors import UserError


class PodGoneError(UserError):
    pass


class PreStart:
    """`serve` raises UserError to keep a container waiting; the kubelet then tries again."""

    def __init__(
        self,
        *,
        state: State,
        checkpoint: Checkpoint,
        pods: Pods,
        books: Books,
        inventory: Inventory,
        wiring: Wiring,
        events: Events,
        settle: Callable[[], None],
        on_wired: Callable[[Lease], None],
        allow_slices: bool,
    ) -> None:
        self._state = state
        self._checkpoint = checkpoint
        self._pods = pods
        self._books = books
        self._inventory = inventory
        self._wiring = wiring
        self._events = events
        self._settle = settle
        self._on_wired = on_wired
        self._allow_slices = allow_slices

    def serve(self, resource: str, ids: Sequence[str]) -> None:
        serve = self._wire if resource in WIRED else self._require_core
        served = False
        for holding in self._checkpoint.holders(resource, ids):
            try:
                serve(holding)
                served = True
            except PodGoneError:
                continue  # the checkpoint can still list the pod that had these IDs before
            except (UserError, OSError) as error:
                if pod := self._pods.get(holding.pod_uid):
                    self._events.record(pod, "GpuNotGranted", str(error), topic=str(error))
                raise UserError(str(error)) from None
        if not served:
            raise UserError(f"no live pod holds these {resource} IDs in the kubelet's checkpoint")

    def _require_core(self, holding: Holding) -> None:
        """Only the core plugin wires a container, so memory alone would start it with no card."""
        wanted = (holding.pod_uid, holding.container, tencent.CORE)
        if all((h.pod_uid, h.container, h.resource) != wanted for h in self._checkpoint.holdings()):
            dialects.read_amounts(self._pod(holding.pod_uid))
            raise UserError(f"the kubelet gave no {tencent.CORE} to this pod; recreate it")

    def _wire(self, holding: Holding) -> None:
        promise = holding.allocation()
        if answers.is_upstreams(promise):
            return  # the kubelet replays all that it needs, and Upkeep counts it
        # A restart is served from the books alone, so it works while the API server is down.
        grant = self._books.grants.get(holding.pod_uid) or self._grant(holding.pod_uid)
        token = promised_token(self._state, promise)
        lease = self._books.bind(grant.uid, holding.container, token) if token else None
        if lease is None:
            raise UserError(
                "this pod was admitted by another device plugin, or with another "
                "--virtual-manager-path; recreate it"
            )
        working = self._inventory.working
        for card in lease.quota.cards:
            if card.uuid not in working:
                raise UserError(
                    f"this pod's card {card.uuid} is unhealthy or gone; "
                    "wait for it, or recreate the pod to get another"
                )
        minors = [working[card.uuid] for card in lease.quota.cards]
        is_same_driver = self._wiring.fill(lease, minors, promise)
        self._on_wired(lease)
        if not is_same_driver and (pod := self._pods.get(grant.uid)):
            advice = "some of its libraries are only in /usr/local/nvidia/lib64; recreate the pod"
            self._events.record(pod, "GpuDriverChanged", f"the driver was upgraded, and {advice}")

    def _grant(self, uid: str) -> Grant:
        pod = self._pod(uid)
        for _, container in pod.containers_in_start_order():
            if not WIRED.isdisjoint(container.resources.limits):
                check_volumes(container)
        if not self._allow_slices and not all(
            c.whole for c in dialects.read_amounts(pod).containers
        ):
            raise UserError("this node runs with --share-mode=false; ask for whole cards")
        self._settle()
        problem = self._books.follow(pod, self._inventory.cards)
        if problem is None and (grant := self._books.grants.get(uid)):
            return grant
        # The extender may know of a pod's end, or of a pod's arrival, before we do.
        neighbours = self._pods.catch_up()
        self._settle()
        pod = self._pod(uid)
        problem = self._books.follow(pod, self._inventory.cards)
        grant = self._books.place(pod, self._inventory.cards, neighbours.values())
        if problem and dialects.recorded_placement(pod):
            message = f"the cards recorded on the pod were not followed: {problem}"
            self._events.record(pod, "GpuPlacementChanged", message)
        return grant

    def _pod(self, uid: str) -> NodePod:
        pod = self._pods.get(uid) or self._pods.catch_up().get(uid)
        if pod is None:
            raise PodGoneError(uid)
        return pod
