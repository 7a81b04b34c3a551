"""Version 1 of the turn page, which old and new libraries share on an upgraded node.

Only the library reads it, and a slot lapses within a fraction of a second. So the frozen sample
holds this file's encoder to the format, and the encoder then plays a neighbour with fresh times.
"""

import os
import struct
import time
from typing import NamedTuple

import pytest

from tests import released
from tests.native import loads
from tests.native.loads import MS
from tests.native.rig import Node
from tests.waiting import eventually

# A slot as the release's library wrote it. Never change it: add the next version beside it.
TURN_SLOT_1 = bytes.fromhex(
    "00000000 0100 0200 bad520f686020000 e0cc5bf386020000 065a1df986020000"
    "0000000000000000 db5309170073b9b5"
)
LAYOUT = struct.Struct("<IHHqqqQQ")
HOLDING = 2
STATE_BITS = 7  # all that the release reads of a holder's state
NEIGHBOURS_SLOT = 5


class Slot(NamedTuple):
    bell: int = 0
    version: int = 1
    state: int = 0
    rank: int = 0
    since: int = 0
    expires_at: int = 0
    brief_ns: int = 0

    def encode(self):
        checksum = 0
        for word in (self.version << 16 | self.state, *self[3:]):
            checksum = (checksum ^ checksum >> 29 ^ word % 2**64) * 0x9E3779B97F4A7C15 % 2**64
        return LAYOUT.pack(*self, checksum)

    @classmethod
    def decode(cls, data):
        """None unless it is whole: a read can overlap a write."""
        slot = cls(*LAYOUT.unpack(data)[:-1]) if len(data) == LAYOUT.size else None
        return slot if slot and slot.encode() == data else None


def test_the_encoder_gives_the_frozen_sample():
    slot = Slot(0, 1, HOLDING, 0x286F620D5BA, 0x286F35BCCE0, 0x286F91D5A06, 0)
    assert (slot.encode(), Slot.decode(TURN_SLOT_1)) == (TURN_SLOT_1, slot)


@pytest.fixture(params=["today", "the release"])
def guest(request, tmp_path):
    with Node(tmp_path) as node:
        guest = node.tenant(50)
        if request.param == "the release":
            guest.variables["LD_PRELOAD"] = str(released.interposer())
        yield guest


@pytest.fixture
def page(guest):
    with (guest.tenant.shared / "turn0").open("r+b", buffering=0) as file:
        yield file.fileno()


def test_the_library_writes_version_1_and_counts_on_from_the_slots_last_owner(guest, page):
    os.pwrite(page, Slot(brief_ns=10**15).encode(), 0)
    guest.open(kernels=True).begin(loads.flood, MS)

    def holding():
        slot = Slot.decode(os.pread(page, LAYOUT.size, 0))
        return slot if slot and slot.state & STATE_BITS == HOLDING else None

    slot, now = eventually(holding), time.monotonic_ns()
    assert slot.version == 1
    assert slot.since < slot.expires_at < now + 200 * MS
    assert 10**15 <= slot.brief_ns < 10**15 + 10**11


def test_the_library_waits_for_a_holder_of_version_1_and_ignores_another_version(guest, page):
    def share_beside_a_holder(version):
        for number, _ in enumerate(loads.rounds(0.6)):
            now = time.monotonic_ns()
            claim = Slot(0, version, HOLDING, 0, now, now + 150 * MS).encode()
            os.pwrite(page, claim, NEIGHBOURS_SLOT * LAYOUT.size)
            time.sleep(0.01)
            if number in (0, 10):  # by the second, its own turn has ended
                before = guest.node.simulator.counts()
        return guest.node.shares_since(before, [guest])[0]

    guest.open(kernels=True).begin(loads.flood, MS)
    # A stalled host can spoil one pair of windows, but a wrong format spoils them all.
    eventually(lambda: share_beside_a_holder(2) > 25 and share_beside_a_holder(1) < 1)
