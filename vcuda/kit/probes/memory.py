"""Memory as the driver hands it out, and as NVML tells of it."""

import ctypes
import fcntl
import functools
import os
import struct

import pynvml

from vcuda.common.sizes import MIB
from vcuda.host.cuda import Driver
from vcuda.host.nvml import process_memory, start_nvml
from vcuda.kit.probes.card import timed_ns, typical
from vcuda.kit.server import Skipped
from vcuda.selftest import routes
from vcuda.workload import Spinner

_POSIX_DESCRIPTOR = 1

_driver = functools.cache(Driver)
_held: list[routes.Release] = []


def make_context() -> int:
    """Returns the nanoseconds that it took."""
    _driver().call("cuInit", 0)
    return timed_ns(_driver().open_card)


def load_module() -> None:
    Spinner(_driver())


def take(route: str, size: int) -> None:
    _held.append(routes.ROUTES[route](_driver(), size))
    _driver().call("cuCtxSynchronize")


def give_back() -> None:
    """With what the driver keeps for graphs, which the next graph would use unseen."""
    _held.pop()()
    _driver().call("cuCtxSynchronize")
    _driver().call("cuDeviceGraphMemTrim", 0)


def exports() -> dict[str, object]:
    """The device and inode of the descriptors of two separate allocations, and whether they take
    the lock by which the library tells apart those that share an inode."""
    properties, files = routes.allocation_properties(0, _POSIX_DESCRIPTOR), []
    for _ in range(2):
        handle = _driver().get("cuMemCreate", 2 * MIB, properties, 0)
        descriptor = _driver().get("cuMemExportToShareableHandle", handle, _POSIX_DESCRIPTOR, 0)
        files.append(os.fstat(descriptor))
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqq", fcntl.F_RDLCK, 0, 1, 1, 0))
        takes_locks = True
    except OSError:
        takes_locks = False
    return {"inodes": [(file.st_dev, file.st_ino) for file in files], "takes_locks": takes_locks}


@functools.cache
def _nvml(uuid: str) -> tuple[ctypes.CDLL, object]:
    return start_nvml(), pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _listed(uuid: str) -> dict[int, int | None]:
    listed = process_memory(*_nvml(uuid))
    if listed is None:
        raise Skipped("NVML does not list this card's processes")
    return listed


def listed_pids(uuid: str) -> list[int]:
    return list(_listed(uuid))


def listed_bytes(uuid: str) -> int:
    """Of all processes, since NVML may know ours by other PIDs."""
    return sum(size or 0 for size in _listed(uuid).values())


def listing_ns(uuid: str) -> float:
    return typical([timed_ns(lambda: _listed(uuid)) for _ in range(50)])
