"""What a share promises, as docs/time-slicing.md states it, checked in virtual time."""

import dataclasses
import functools
from dataclasses import dataclass

from tests.native.rig import CHECKED
from vcuda._formats import ffi
from vcuda.replay.outcomes import Outcome, Party, Trial, simulate
from vcuda.replay.programs import MS, US
from vcuda.replay.virtual import VirtualNode
from vcuda.simulator.node import Model
from vcuda.simulator.profiles import H100
from vcuda.tenants.directory import LEDGER

MODELS = {
    "plain": Model(),
    "H100, 26 us": dataclasses.replace(H100.model, switch_ns=26 * US),
    "H100, 200 us": dataclasses.replace(H100.model, switch_ns=200 * US),
}
# A card that differs in what nobody has measured, with each cost at the top of its range.
ODD_MODEL = dataclasses.replace(
    H100.model,
    slice_ns=4 * MS,
    switch_ns=100 * US,
    event_ns=6_300,
    event_card_ns=2 * US,
    query_ns=2 * US,
    eager_events=True,
)
SECONDS, WARM_UP = 60, 0.5
UNLIMITED_SECONDS = 10  # nothing steers then, so there is nothing to even out
LEAST_SPEED_ALONE, LEAST_OF_DUE, POINTS, LONGEST_IDLE = 0.98, 0.95, 1, 60 * MS
# Busy time alone, in percent: from the first on a program has turns, and from the second on it
# never lets the card run dry.
TAKES_TURNS, KEEPS_WORK_QUEUED = 95, 99.5


def tenant(core, program, limit=None):
    return Party(core, program, limit, CHECKED)


@dataclass(frozen=True)
class Result:
    """Times are percent of the card's."""

    party: Party
    need: float  # its busy time alone
    got: Outcome
    unlimited: Outcome  # in the same company
    switches: float  # that are its to pay for
    spare_switches: float  # those that took only time which the card had to spare

    @property
    def keeps_work_queued(self):
        return self.need >= KEEPS_WORK_QUEUED

    @property
    def limit(self):
        return self.party.limit or self.party.core

    @property
    def is_within_its_limit(self):
        return self.limit == 100 or self.need <= self.limit * LEAST_SPEED_ALONE

    @property
    def use(self):
        return self.got.busy + self.switches

    @property
    def speed(self):
        return self.got.busy / self.unlimited.busy

    @property
    def of_due(self):
        """Of the lesser of its share and what it gets with no limiter."""
        return max((self.use + self.spare_switches) / self.party.core, self.speed)

    @property
    def above_limit(self):
        return self.use - self.limit


class SwitchMeter:
    """Who pays for the switches from now on.

    Of two tenants, the one that would keep the card busier would need no switch, so the other
    causes those between them. Equals split them by share. A switch counts only if a tenant that
    takes turns is party to it or waits for it; the rest take time that the card had to spare.
    """

    def __init__(self, simulator, guests, needs):
        self._simulator, self._before, self._needs = simulator, simulator.switches(0), needs
        self._since = simulator.last_pause(0)[1]
        numbers = {pid: number for number, guest in enumerate(guests) for pid in guest.pids}
        processes = simulator.last_counts()[0].processes
        self._owners = {process.slot: numbers[process.pid] for process in processes}
        for slot, number in self._owners.items():
            if needs[number] >= TAKES_TURNS:
                simulator.watch(0, slot)

    def percents(self, cores):
        """For each tenant, the switches that count and those that do not."""
        passed = self._simulator.last_pause(0)[1] - self._since
        counted, spare = [0] * len(cores), [0] * len(cores)
        for (left, entered, contended), total in self._simulator.switches(0).items():
            time = 100 * (total - self._before.get((left, entered, contended), 0)) / passed
            pair = sorted((self._owners[left], self._owners[entered]), key=self._needs.__getitem__)
            low, high = (self._needs[number] for number in pair)
            alike = high - low < 0.2 or (high < TAKES_TURNS and contended)
            weights = [1, 1] if high < TAKES_TURNS else [cores[number] for number in pair]
            weights = weights if alike else [1, 0]
            for number, weight in zip(pair, weights, strict=True):
                sums = counted if contended or high >= TAKES_TURNS else spare
                sums[number] += time * weight / sum(weights)
        return counted, spare


@functools.cache
def need(model, program):
    """Its busy time alone, with no limiter."""
    return simulate(model, [Party(None, program)], 2, warm_up=WARM_UP)[0].busy


def _paid_at(guest):
    with (guest.tenant.shared / LEDGER).open("rb") as ledger:
        ledger.seek(ffi.sizeof("struct vcuda_ledger"))
        return int.from_bytes(ledger.read(8), "little", signed=True)


def watch_idle(node, guests, seconds, step=0.02):
    """Runs the node. Returns the longest time for which its card was seen idle while one of these
    guests, which must always want it, had credit."""
    longest = 0
    for _ in range(round(seconds / step)):
        node.run(step)
        busy_until, now = node.simulator.last_pause(0)
        if guests and now - busy_until > longest:
            longest = max(longest, now - max(busy_until, min(map(_paid_at, guests))))
    return longest


def run(model, parties, seconds=SECONDS, seed=1, warm_up=WARM_UP):
    """Each tenant's result, and the longest that the card stood idle with a tenant waiting."""
    needs = [need(model, tuple(party.program)) for party in parties]
    with VirtualNode(model, seed) as node:
        trial = Trial(node, parties, warm_up)
        meter = SwitchMeter(node.simulator, trial.guests, needs)
        waiting = [g for g, n in zip(trial.guests, needs, strict=True) if n >= KEEPS_WORK_QUEUED]
        idle = watch_idle(node, waiting, seconds)
        got, switches = trial.outcomes(), meter.percents([party.core for party in parties])
    unlimited = [dataclasses.replace(party, core=None) for party in parties]
    unlimited_seconds = seconds if len(parties) == 1 else min(seconds, UNLIMITED_SECONDS)
    free = simulate(model, unlimited, unlimited_seconds, seed, warm_up)
    return [Result(*each) for each in zip(parties, needs, got, free, *switches, strict=True)], idle


def broken_promises(results, idle):
    broken = [f"the card stood idle for {idle / MS:.0f} ms"] * (idle > LONGEST_IDLE)
    for number, each in enumerate(results):
        core, limit = each.party.core, each.limit
        margin = min(POINTS, core / 10)
        verdicts = {
            "is slowed, though alone": len(results) == 1
            and each.is_within_its_limit
            and each.speed < LEAST_SPEED_ALONE,
            "misses its share": each.keeps_work_queued
            and not core - margin <= each.use <= limit + margin,
            "gets less than its due": not each.keeps_work_queued and each.of_due < LEAST_OF_DUE,
            "is above its limit": each.above_limit > POINTS,
        }
        broken += [
            f"tenant {number} {verdict}: it uses {each.use:.2f} of {core}, "
            f"at {each.speed:.3f} of its speed with no limiter"
            for verdict, holds in verdicts.items()
            if holds
        ]
    return broken


def check(model, *parties, **options):
    results, idle = run(model, parties, **options)
    assert broken_promises(results, idle) == []
    return results
