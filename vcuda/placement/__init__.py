"""Which cards a pod gets. Pure: no I/O, no clock, and no knowledge of dialects."""

from vcuda.placement.node import NoRoomError, misfit, place

POLICY_NAMES = ("priced", "binpack", "spread")

__all__ = ["POLICY_NAMES", "NoRoomError", "misfit", "place"]
