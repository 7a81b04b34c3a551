"""The cache against a naive model, through seeded histories with a watch that lags."""

import copy
import itertools
import random
from collections import deque
from contextlib import suppress

import pytest

from admission.cache.cluster import Cache
from admission.cache.pending import PendingPods
from admission.cache.stores import PodStore
from tests.fakes.objects import CARDS_0, UNIT, as_node, as_pod, cards, node, pod
from vcuda.common.errors import UserError
from vcuda.dialects import request_of
from vcuda.placement import POLICY_NAMES

UNITS = {"a": [48, 64], "b": [64], "c": [32, 32, 32]}  # each card's memory
SIZES = [(10, 4), (30, 8), (50, 30), (25, 40), (80, 2), (100, 0), (200, 0)]


class World:
    """The true pods, as plain dictionaries, and the extender that follows them."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.policy = self.chance.choice(POLICY_NAMES)
        self.now = 10**18
        self.pods = {}
        self.asked = {}
        self.restart()

    def restart(self):
        self.cache = Cache(self.policy, lambda: self.now)
        self.store = PodStore(self.cache, PendingPods(None, self.cache))
        self.in_flight = []
        for name, units in UNITS.items():
            self.cache.see_node(as_node(node(name, cards(*(size // 4 for size in units)))))
        self.relist()

    def relist(self):
        self.events = deque()
        self.store.replace(map(as_pod, self.pods.values()))

    def deliver(self):
        if self.events:
            apply, manifest = self.events.popleft()
            apply(as_pod(manifest))

    def announce(self, apply, manifest):
        self.events.append((apply, copy.deepcopy(manifest)))

    def create(self):
        name = f"p{self.chance.randrange(14)}"  # few names, so that they are reused
        if name not in self.pods:
            size = self.chance.choice(SIZES)
            self.pods[name] = pod(name, *size)
            self.asked[self.pods[name]["metadata"]["uid"]] = size
            self.announce(self.store.update, self.pods[name])

    def end(self):
        if self.pods:
            manifest = self.chance.choice(list(self.pods.values()))
            how = self.chance.randrange(3)
            if how == 0:
                self.announce(self.store.delete, self.pods.pop(manifest["metadata"]["name"]))
                return
            if how == 1:
                manifest["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z"
            elif "nodeName" in manifest["spec"]:
                manifest["status"]["phase"] = "Failed"
            self.announce(self.store.update, manifest)

    def filter_and_perhaps_bind(self):
        if unbound := [one for one in self.pods.values() if "nodeName" not in one["spec"]]:
            one = as_pod(self.chance.choice(unbound))
            offered = self.chance.sample(list(UNITS), self.chance.randint(1, 3))
            with suppress(UserError):
                choice = self.cache.reserve(one, request_of(one), offered).choice
                if choice and self.chance.random() < 0.8:
                    target = self.chance.choice([choice.node, *offered])
                    placement = self.cache.begin_binding(one, request_of(one), target)
                    self.in_flight.append((one, target, placement["main"]))

    def finish_binding(self):
        """It lands or is lost, and the extender may or may not hear which."""
        if not self.in_flight:
            return
        one, target, minors = self.in_flight.pop(self.chance.randrange(len(self.in_flight)))
        manifest = self.live(one)
        if manifest and "nodeName" not in manifest["spec"] and self.chance.random() < 0.8:
            manifest["spec"]["nodeName"] = target
            manifest["metadata"]["annotations"][CARDS_0] = ",".join(map(str, minors))
            self.announce(self.store.update, manifest)
        elif self.chance.random() < 0.5:
            self.cache.binding_refused(one.metadata.uid)

    def live(self, one):
        manifest = self.pods.get(one.metadata.name)
        return manifest if manifest and manifest["metadata"]["uid"] == one.metadata.uid else None

    def wait_a_minute(self):
        while self.in_flight:
            self.finish_binding()
        self.now += 61 * 10**9
        self.cache.learn()
        for hold in self.cache.lapse():
            manifest = self.live(hold.pod)
            self.cache.resolve(hold, bound=bool(manifest) and "nodeName" in manifest["spec"])

    def true_usage(self):
        usage = {name: [[0, 0] for _ in units] for name, units in UNITS.items()}
        for one in self.pods.values():
            if (name := one["spec"].get("nodeName")) and one["status"]["phase"] != "Failed":
                core, memory = self.asked[one["metadata"]["uid"]]
                for minor in map(int, one["metadata"]["annotations"][CARDS_0].split(",")):
                    usage[name][minor][0] += min(core, 100)
                    usage[name][minor][1] += memory or UNITS[name][minor]
        return usage

    def check_not_overbooked(self):
        for name, usage in self.true_usage().items():
            for (core, memory), size in zip(usage, UNITS[name], strict=True):
                assert core <= 100
                assert memory <= size

    def check_equal_once_quiet(self):
        self.wait_a_minute()
        while self.events:
            self.deliver()
        self.wait_a_minute()
        truth = self.true_usage()
        for name, state in self.cache.states().items():
            used = (state.used.get(card.minor, (0, 0)) for card in state.cards)
            assert [[core, memory // UNIT] for core, memory in used] == truth[name]
        for name, (core, memory) in itertools.product(UNITS, SIZES):
            roomy = sum(
                used[0] + min(core, 100) <= 100 and used[1] + memory <= size
                for used, size in zip(truth[name], UNITS[name], strict=True)
            )
            request = request_of(as_pod(pod("probe", core, memory)))
            assert self.cache.has_room(request, [name]) == (roomy >= max(1, core // 100))


@pytest.mark.parametrize("seed", range(20))
def test_no_card_is_overbooked_and_nothing_leaks(seed):
    world = World(seed)
    steps = {
        world.create: 20,
        world.filter_and_perhaps_bind: 30,
        world.finish_binding: 20,
        world.deliver: 20,
        world.end: 12,
        world.relist: 1,
        world.restart: 0.5,
        world.wait_a_minute: 2,
        world.check_equal_once_quiet: 1,
    }
    for step in world.chance.choices(list(steps), list(steps.values()), k=400):
        step()
        world.check_not_overbooked()
    world.check_equal_once_quiet()
