"""The kubelet's record of which container holds which device IDs.

No plugin call names a pod, so this file is how we learn it. The format is the kubelet's own.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from manager.kubelet import wire
from vcuda.errors import UserError

FILE_NAME = "kubelet_internal_checkpoint"


class _Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str]] | list[str] | None = None  # by NUMA node since 1.20
    AllocResp: bytes | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None = None


class _File(msgspec.Struct):
    Data: _Data


@dataclass(frozen=True)
class Holding:
    """One container's IDs of one resource, and what Allocate answered."""

    pod_uid: str
    container: str
    resource: str
    ids: frozenset[str]
    answer: bytes

    def allocation(self) -> wire.Message:
        try:
            return wire.Allocation.FromString(self.answer)
        except DecodeError:
            return wire.Allocation()


def parse(data: bytes) -> list[Holding]:
    try:
        entries = msgspec.json.decode(data, type=_File).Data.PodDeviceEntries or []
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(
            f"the kubelet's {FILE_NAME} is damaged ({error}); it is read again at each try, "
            "and restarting the kubelet rewrites it"
        ) from None
    return [
        Holding(e.PodUID, e.ContainerName, e.ResourceName, _flat(e.DeviceIDs), e.AllocResp or b"")
        for e in entries
    ]


def _flat(ids: dict[str, list[str]] | list[str] | None) -> frozenset[str]:
    return frozenset(chain.from_iterable(ids.values()) if isinstance(ids, dict) else ids or ())


class Checkpoint:
    def __init__(self, plugin_directory: Path) -> None:
        self._path = plugin_directory / FILE_NAME
        self._lock = threading.Lock()
        self._data = b""
        self._holdings: list[Holding] = []

    def holdings(self) -> list[Holding]:
        """Raises UserError if the file is damaged. A fresh node has none."""
        with self._lock:
            try:
                data = self._path.read_bytes()
            except FileNotFoundError:
                return []
            # Inode numbers are reused and times are coarse, so only the bytes prove it unchanged.
            if not data or data != self._data:
                self._holdings, self._data = parse(data), data
            return self._holdings

    def holders(self, resource: str, ids: Iterable[str]) -> list[Holding]:
        """Every container with exactly these IDs: an app container reuses an init container's."""
        wanted = frozenset(ids)
        return [held for held in self.holdings() if (held.resource, held.ids) == (resource, wanted)]
