"""The cluster's books: which pod holds what on which card, and what is promised to whom.

A bound pod is charged as its object says. Before that, a pod may have a hold: a place that we chose
for it, or that its annotations claim. Everything is keyed by pod UID, and nothing here does I/O.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vcuda.dialects import read_request, tencent
from vcuda.dialects.records import HOLD_NS, bound_occupant, claiming_occupant, read_host
from vcuda.errors import UserError
from vcuda.kube import Node, Pod
from vcuda.placement import NoRoomError, misfit
from vcuda.placement.explain import has_room, too_large
from vcuda.placement.fleet import NodeState
from vcuda.placement.occupants import Host, Occupant, settle
from vcuda.placement.planner import Choice, Plan, Planner
from vcuda.requests import InvalidRequestError, Placement, PodRequest
from vcuda.withdrawals import Withdrawn

OVERDUE_SECONDS = 60  # past its grace period; on a dead node a pod terminates for ever

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Hold:
    pod: Pod
    made_ns: int
    lapses_ns: int
    bindings: int = 0  # sent and not refused; while any may land, the place must not change


class Verdict(NamedTuple):
    choice: Choice | None
    made_ns: int
    passed: list[str]
    reasons: dict[str, str]  # for each node offered, when none passed


class Books:
    """Safe to call from any thread."""

    def __init__(self, default_policy: str, clock: Callable[[], int] = time.time_ns) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._planner = Planner(default_policy)
        self._hosts: dict[str, Host] = {}
        self._withdrawn: Withdrawn = {}
        self._memory_unit = 0  # of the node last seen that has one
        self._is_bound: dict[str, bool] = {}  # every live pod that the watch has shown
        self._holds: dict[str, Hold] = {}
        self._occupants: dict[str, Occupant] = {}
        self._occupants_by_node: dict[str, dict[str, Occupant]] = {}  # outlives the node's object
        self._unsettled: set[str] = set()
        self._roomier: set[str] = set()

    # What the API server says

    def see_node(self, node: Node) -> None:
        name = node.metadata.name
        try:
            host = read_host(node)
        except UserError as error:
            log.warning("node %s takes no GPU pods: %s", name, error)
            host = Host()
        with self._lock:
            if self._hosts.get(name) != host:
                self._hosts[name] = host
                self._memory_unit = host.memory_unit or self._memory_unit
                self._unsettled.add(name)
                self._roomier.add(name)

    def see_withdrawn(self, minors_by_node: Withdrawn) -> None:
        """These are all the cards that operators have withdrawn."""
        with self._lock:
            changed = {name for name, _ in self._withdrawn.items() ^ minors_by_node.items()}
            self._withdrawn = minors_by_node
            self._unsettled |= changed
            self._roomier |= changed

    def forget_nodes(self, names: Collection[str]) -> None:
        with self._lock:
            for name in names:
                self._hosts.pop(name, None)
                self._unsettled.add(name)

    def node_names(self) -> set[str]:
        with self._lock:
            return set(self._hosts)

    def see_pod(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if pod.finished:
            self.forget_pods([uid])
            return
        occupant = bound_occupant(pod) if pod.spec.node_name else None
        with self._lock:
            if uid not in self._is_bound:
                with suppress(InvalidRequestError):
                    request = occupant.request if occupant else read_request(pod)
                    self._planner.priced.mix.observe(request.in_unit(self._memory_unit))
            self._is_bound[uid] = occupant is not None
            if occupant:
                self._holds.pop(uid, None)
                self._charge(uid, occupant)
            else:
                self._see_claim(pod)

    def _see_claim(self, pod: Pod) -> None:
        if (claim := claiming_occupant(pod, self._clock())) is None:
            return
        uid, made_ns = pod.metadata.uid, tencent.recorded_time_ns(pod)
        hold = self._holds.get(uid)
        if not hold or (not hold.bindings and made_ns > hold.made_ns):
            self._holds[uid] = Hold(pod, made_ns, made_ns + HOLD_NS)
            self._charge(uid, claim)

    def forget_pods(self, uids: Collection[str]) -> None:
        with self._lock:
            for uid in uids:
                self._is_bound.pop(uid, None)
                self._holds.pop(uid, None)
                self._charge(uid, None)

    def pod_uids(self) -> set[str]:
        """The pods that the watch has shown. A hold for any other ends by lapsing."""
        with self._lock:
            return set(self._is_bound)

    def is_pending(self, uid: str) -> bool:
        """Whether the pod exists and has neither a node nor a place held."""
        with self._lock:
            return uid in self._is_bound and uid not in self._occupants

    # What kube-scheduler asks

    def reserve(
        self, pod: Pod, request: PodRequest, offered: Sequence[str], *, every_fit: bool = False
    ) -> Verdict:
        """Hold the best place among the nodes offered, instead of any that the pod held before."""
        uid = pod.metadata.uid
        with self._lock:
            if pinned := self._pinned(uid, offered):
                return Verdict(pinned, self._holds[uid].made_ns, [pinned.node], {})
            self._charge(uid, None)
            plan = self._plan(request, offered)
            choice = plan.best()
            made_ns = self._hold(pod, request, choice).made_ns
            if choice is None:
                return Verdict(None, made_ns, [], dict(zip(offered, plan.reasons(), strict=True)))
            passed = list(plan.node_costs()) if every_fit else []
            return Verdict(choice, made_ns, passed or [choice.node], {})

    def is_current(self, uid: str, verdict: Verdict) -> bool:
        with self._lock:
            return self._is_current(uid, verdict)

    def release(self, uid: str, verdict: Verdict) -> None:
        """Give up a reservation, unless a later one has replaced it."""
        with self._lock:
            if self._is_current(uid, verdict) and not self._holds[uid].bindings:
                self._charge(uid, None)

    def costs(self, uid: str, request: PodRequest, offered: Sequence[str]) -> dict[str, float]:
        """The cost of each node that fits, as if the pod held nothing. Changes nothing."""
        with self._lock:
            held = self._occupants.get(uid)
            self._charge(uid, None)
            try:
                return self._plan(request, offered).node_costs()
            finally:
                self._charge(uid, held)

    def held_pod(self, uid: str) -> Pod | None:
        with self._lock:
            hold = self._holds.get(uid)
            return hold.pod if hold else None

    def begin_binding(self, pod: Pod, request: PodRequest, node: str) -> Placement:
        """Pin the pod to cards on this node until the watch or `binding_refused` settles it."""
        uid = pod.metadata.uid
        with self._lock:
            choice = self._pinned(uid, [node])
            if choice is None:
                held = self._occupants.get(uid)
                self._charge(uid, None)
                choice = self._still_good(held, request, node) or self._best_on(node, request)
                self._hold(pod, request, choice)
            hold = self._holds[uid]
            hold.bindings += 1
            hold.lapses_ns = self._clock() + HOLD_NS
            return choice.placement

    def binding_refused(self, uid: str) -> None:
        with self._lock:
            if (hold := self._holds.get(uid)) and hold.bindings:
                hold.bindings -= 1
                if not hold.bindings:
                    self._charge(uid, None)

    def found_bound(self, pod: Pod) -> None:
        """A direct read is ahead of the watch. Hold the pod's cards until the watch agrees."""
        uid, occupant = pod.metadata.uid, bound_occupant(pod)
        with self._lock:
            if not self._is_bound.get(uid) and not pod.finished:
                self._hold(pod, occupant.request, None).bindings = 1
                self._charge(uid, occupant)

    def fits_without(self, uid: str, request: PodRequest, node: str, gone: Collection[str]) -> bool:
        """Whether the pod would fit the node once these pods had left it."""
        with self._lock:
            occupants = self._occupants_by_node.get(node, {})
            staying = {key: one for key, one in occupants.items() if key != uid and key not in gone}
            state, _ = settle(self._host(node), staying)
        return has_room(request, state)

    def awaits_room(self, uid: str, request: PodRequest, node: str) -> bool:
        """Whether only pods that are terminating keep this one off the node."""
        overdue = self._clock() / 1e9 - OVERDUE_SECONDS
        ends = {key: one.ends_at for key, one in self.residents(node).items() if one.ends_at}
        leaving = [key for key, end in ends.items() if end.timestamp() > overdue]
        fits_now = self.fits_without(uid, request, node, ())
        return not fits_now and self.fits_without(uid, request, node, leaving)

    def hosts(self, names: Iterable[str]) -> list[Host]:
        with self._lock:
            return [self._host(name) for name in names]

    def residents(self, node: str) -> dict[str, Occupant]:
        """The node's occupants, by UID, without those that only have a reservation."""
        with self._lock:
            occupants, holds = self._occupants_by_node.get(node, {}), self._holds
            return {u: one for u, one in occupants.items() if u not in holds or holds[u].bindings}

    # Upkeep

    def recount(self) -> None:
        """Do now the counting that would otherwise delay the next call."""
        with self._lock:
            self._settle()

    def lapse(self) -> list[Hold]:
        """End the holds whose time is up. Returns those that a Binding may have made good."""
        with self._lock:
            now = self._clock()
            due = [hold for hold in self._holds.values() if hold.lapses_ns <= now]
            for hold in due:
                if not hold.bindings:
                    self._drop(hold)
            return [hold for hold in due if hold.bindings]

    def resolve(self, hold: Hold, *, bound: bool) -> None:
        """Settle a hold that `lapse` returned. A bound pod keeps it until the watch catches up."""
        with self._lock:
            if bound:
                hold.lapses_ns = self._clock() + HOLD_NS
            elif self._holds.get(hold.pod.metadata.uid) is hold and hold.lapses_ns <= self._clock():
                self._drop(hold)

    def take_roomier_nodes(self) -> list[str]:
        """The nodes that may have gained room since the last call."""
        with self._lock:
            self._settle()
            nodes, self._roomier = list(self._roomier), set()
            return nodes

    def has_room(self, request: PodRequest, nodes: Sequence[str]) -> bool:
        with self._lock:
            return self._plan(request, nodes).best() is not None

    def learn(self) -> None:
        """Bring the default policy's prices up to date. The slow part holds no lock."""
        with self._lock:
            if not self._planner.priced.lesson_due:
                return
            self._settle()
            kinds = self._planner.fleet.kinds_present()
        self._planner.priced.learn(kinds)

    def never_fits(self, request: PodRequest) -> str | None:
        """Why the pod is too large for today's nodes. With no cards yet, any size may come."""
        with self._lock:
            self._settle()
            fleet = self._planner.fleet
            sizes = [kind.size for kind in fleet.kinds_present()]
            units = fleet.memory_unit[fleet.memory_unit > 0]
            if not sizes or (request.memory_unit and not len(units)):
                return None
            request = request.in_unit(int(units.min()) if len(units) else 0)
            return too_large(request, max(sizes), int(fleet.card_count.max()))

    def states(self) -> dict[str, NodeState]:
        with self._lock:
            self._settle()
            return {name: self._planner.fleet.state(name) for name in self._hosts}

    def reservation_count(self) -> int:
        with self._lock:
            return sum(uid in self._occupants for uid in self._holds)

    # With the lock held

    def _host(self, name: str) -> Host:
        return self._hosts.get(name, Host()).without(self._withdrawn.get(name, ()))

    def _pinned(self, uid: str, offered: Sequence[str]) -> Choice | None:
        if self._is_bound.get(uid):
            raise UserError(f"the pod is already bound to {self._occupants[uid].node}")
        hold = self._holds.get(uid)
        if not hold or not hold.bindings:
            return None
        occupant = self._occupants[uid]
        if occupant.node not in offered:
            raise UserError(
                f"an earlier binding to {occupant.node} may still succeed; "
                "the pod is placed again within a minute if it does not"
            )
        return Choice(occupant.node, occupant.placement or {})

    def _still_good(self, held: Occupant | None, request: PodRequest, node: str) -> Choice | None:
        if not held or held.claim_only or held.node != node or held.placement is None:
            return None
        self._settle()
        state = self._planner.fleet.state(node)
        if misfit(request.in_unit(state.memory_unit), held.placement, state.cards, state.used):
            return None
        return Choice(node, held.placement)

    def _best_on(self, node: str, request: PodRequest) -> Choice:
        plan = self._plan(request, [node])
        if choice := plan.best():
            return choice
        raise NoRoomError(f"{node} has no room any more: {plan.reasons()[0]}")

    def _plan(self, request: PodRequest, offered: Sequence[str]) -> Plan:
        self._settle()
        return self._planner.plan(request, self._planner.fleet.rows(offered))

    def _hold(self, pod: Pod, request: PodRequest, choice: Choice | None) -> Hold:
        """Without a choice the hold is empty: it only keeps older annotations from counting."""
        uid, now = pod.metadata.uid, self._clock()
        before = self._holds.get(uid)
        made_ns = max(now, before.made_ns + 1) if before else now
        hold = self._holds[uid] = Hold(pod, made_ns, now + HOLD_NS)
        occupant = choice and Occupant(pod.full_name, choice.node, request, choice.placement)
        self._charge(uid, occupant)
        return hold

    def _is_current(self, uid: str, verdict: Verdict) -> bool:
        return uid in self._holds and self._holds[uid].made_ns == verdict.made_ns

    def _drop(self, hold: Hold) -> None:
        del self._holds[hold.pod.metadata.uid]
        self._charge(hold.pod.metadata.uid, None)

    def _charge(self, uid: str, occupant: Occupant | None) -> None:
        before = self._occupants.get(uid)
        if before == occupant:
            return
        if before:
            del self._occupants[uid], self._occupants_by_node[before.node][uid]
            if not self._occupants_by_node[before.node]:
                del self._occupants_by_node[before.node]
            self._unsettled.add(before.node)
            if before.request.containers:
                self._roomier.add(before.node)
        if occupant:
            self._occupants[uid] = self._occupants_by_node.setdefault(occupant.node, {})[uid] = (
                occupant
            )
            self._unsettled.add(occupant.node)

    def _settle(self) -> None:
        """Recount each changed node from its occupants, so that no error can build up."""
        for name in sorted(self._unsettled):
            if name in self._hosts:
                state, _ = settle(self._host(name), self._occupants_by_node.get(name, {}))
                self._planner.fleet.set(name, state)
            else:
                self._planner.fleet.remove(name)
        self._unsettled.clear()
