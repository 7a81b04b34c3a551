"""NVML's view of the card, from a process that has no context and no library."""

from vcuda.kit.probes import memory
from vcuda.kit.steps import Lab


class Observer:
    def __init__(self, lab: Lab) -> None:
        self._process, self._uuid = lab.start(), lab.setting.bench.card
        self._before = self._process.call(memory.listed_bytes, self._uuid)

    def added_bytes(self) -> int:
        """What the card's processes hold beyond what they held at the start."""
        return self._process.call(memory.listed_bytes, self._uuid) - self._before

    def pids(self) -> list[int]:
        return self._process.call(memory.listed_pids, self._uuid)

    def listing_ns(self) -> float:
        return self._process.call(memory.listing_ns, self._uuid)
