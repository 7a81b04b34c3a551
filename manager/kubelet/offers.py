"""Which device IDs to show the kubelet.

IDs are only counters: one held by a container says nothing of its card. A restarted kubelet
fails a pod whose IDs are unhealthy or missing, so a bad card is withdrawn through free IDs.
"""

from collections.abc import Set
from itertools import count, islice
from typing import NamedTuple

from manager.kubelet import wire

# The kubelet reads at most 4 MiB in a message, and an unhealthy ID of six digits takes 21 bytes.
MAX_IDS = 200_000


class Offer(NamedTuple):
    healthy: frozenset[str]
    unhealthy: frozenset[str]

    def message(self) -> wire.Message:
        listing = wire.DeviceList()
        for health, ids in (("Healthy", self.healthy), ("Unhealthy", self.unhealthy)):
            for device in ids:
                listing.devices.add(id=device, health=health)
        return listing


def make_offer(capacity: int, usable: int, held: Set[str]) -> Offer:
    """`capacity` IDs of which `usable` are healthy. Those in `held` always are."""
    unheld = (name for name in map(str, count()) if name not in held)
    free = list(islice(unheld, max(0, capacity - len(held), usable - len(held))))
    spare = max(0, usable - len(held))
    return Offer(frozenset(held).union(free[:spare]), frozenset(free[spare:]))
