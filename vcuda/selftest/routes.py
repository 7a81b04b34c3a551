"""Each way of asking the driver for memory. A route takes a size, and gives back a way to free it.

Sizes are multiples of 2 MiB. Structs are packed by hand, as cuda.h lays them out on 64-bit hosts.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vcuda.host.cuda import OUT_OF_MEMORY, CudaError, Driver

Release = Callable[[], None]
Route = Callable[[Driver, int], Release]

_PINNED = _ON_DEVICE = _ATTACH_GLOBAL = _NON_BLOCKING = 1
_FLOAT, _CHANNELS, _WIDTH = 0x20, 4, 4096
_ROW = _WIDTH * _CHANNELS * 4
_PITCHED_WIDTH, _PITCHED_ROW = 1000, 1024  # the padding counts too
_RELEASE_THRESHOLD = 4
_NODE_ADDRESS_AT = 112


def _packed(layout: str, *values: int) -> Any:
    return ctypes.create_string_buffer(struct.pack(layout, *values))


def _device(driver: Driver) -> int:
    return driver.get("cuCtxGetDevice")


def pool_properties(device: int) -> bytes:
    return struct.pack("iiii72x", _PINNED, 0, _ON_DEVICE, device)


def allocation_properties(device: int, handle_types: int = 0) -> Any:
    return _packed("iiii16x", _PINNED, handle_types, _ON_DEVICE, device)


def _freeing(driver: Driver, call: str, *handle: int) -> Release:
    return lambda: driver.call(call, *handle)


def linear(driver: Driver, size: int) -> Release:
    return _freeing(driver, "cuMemFree_v2", driver.get("cuMemAlloc_v2", size))


def pitched(driver: Driver, size: int) -> Release:
    pitch = ctypes.byref(ctypes.c_size_t())
    address = driver.get("cuMemAllocPitch_v2", pitch, _PITCHED_WIDTH, size // _PITCHED_ROW, 4)
    return _freeing(driver, "cuMemFree_v2", address)


def managed(driver: Driver, size: int) -> Release:
    return _freeing(driver, "cuMemFree_v2", driver.get("cuMemAllocManaged", size, _ATTACH_GLOBAL))


def array(driver: Driver, size: int) -> Release:
    shape = _packed("QQiI", _WIDTH, size // _ROW, _FLOAT, _CHANNELS)
    return _freeing(driver, "cuArrayDestroy", driver.get("cuArrayCreate_v2", shape))


def array_3d(driver: Driver, size: int) -> Release:
    shape = _packed("QQQiII4x", _WIDTH // 16, size // _ROW, 16, _FLOAT, _CHANNELS, 0)
    return _freeing(driver, "cuArrayDestroy", driver.get("cuArray3DCreate_v2", shape))


def mipmap(driver: Driver, size: int) -> Release:
    """Two levels, the second a quarter of the first."""
    shape = _packed("QQQiII4x", _WIDTH, size // _ROW // 20 * 16, 0, _FLOAT, _CHANNELS, 0)
    handle = driver.get("cuMipmappedArrayCreate", shape, 2)
    return _freeing(driver, "cuMipmappedArrayDestroy", handle)


def asynchronous(driver: Driver, size: int) -> Release:
    return _freeing(driver, "cuMemFreeAsync", driver.get("cuMemAllocAsync", size, 0), 0)


def hoarding_pool(driver: Driver, size: int) -> Release:
    """A pool of its own, which keeps what is freed, as PyTorch's does."""
    pool = driver.get("cuMemPoolCreate", pool_properties(_device(driver)))
    driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, _packed("q", -1))
    address = driver.get("cuMemAllocFromPoolAsync", size, pool, 0)
    return _freeing(driver, "cuMemFreeAsync", address, 0)


def virtual(driver: Driver, size: int) -> Release:
    handle = driver.get("cuMemCreate", size, allocation_properties(_device(driver)), 0)
    return _freeing(driver, "cuMemRelease", handle)


def mapped_and_released(driver: Driver, size: int) -> Release:
    """The mapping alone keeps the memory."""
    handle = driver.get("cuMemCreate", size, allocation_properties(_device(driver)), 0)
    address = driver.get("cuMemAddressReserve", size, 0, 0, 0)
    driver.call("cuMemMap", address, size, 0, handle, 0)
    driver.call("cuMemRelease", handle)
    return _freeing(driver, "cuMemUnmap", address, size)


def _launch(driver: Driver, graph: int, address: int) -> Release:
    executable = driver.get("cuGraphInstantiateWithFlags", graph, 0)
    try:
        driver.call("cuGraphLaunch", executable, 0)
        driver.call("cuCtxSynchronize")
    finally:
        driver.call("cuGraphExecDestroy", executable)
        driver.call("cuGraphDestroy", graph)
    return _freeing(driver, "cuMemFree_v2", address)


def graph_node(driver: Driver, size: int) -> Release:
    graph = driver.get("cuGraphCreate", 0)
    node = ctypes.create_string_buffer(
        pool_properties(_device(driver)) + struct.pack("QQQQ", 0, 0, size, 0)
    )
    driver.get("cuGraphAddMemAllocNode", graph, 0, 0, node)
    return _launch(driver, graph, struct.unpack_from("Q", node, _NODE_ADDRESS_AT)[0])


def captured(driver: Driver, size: int) -> Release:
    stream, graph = driver.get("cuStreamCreate", _NON_BLOCKING), ctypes.c_uint64()
    driver.call("cuStreamBeginCapture_v2", stream, 0)
    address = driver.get("cuMemAllocAsync", size, stream)
    driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    driver.call("cuStreamDestroy_v2", stream)
    return _launch(driver, graph.value, address)


ROUTES: dict[str, Route] = {
    "linear": linear,
    "pitched": pitched,
    "managed": managed,
    "array": array,
    "3D array": array_3d,
    "mipmap": mipmap,
    "async": asynchronous,
    "pool": hoarding_pool,
    "VMM": virtual,
    "VMM, mapped": mapped_and_released,
    "graph node": graph_node,
    "captured": captured,
}


@dataclass(frozen=True)
class Filling:
    granted: int
    error: int  # what stopped it; 0 if nothing did
    releases: list[Release]

    def release(self, driver: Driver) -> None:
        for release in self.releases:
            release()
        driver.call("cuCtxSynchronize")

    @property
    def refused(self) -> bool:
        return self.error == OUT_OF_MEMORY


def fill(driver: Driver, route: Route, piece: int, most: int) -> Filling:
    """Take pieces until one fails, or until more than `most` bytes are held."""
    releases: list[Release] = []
    try:
        while len(releases) * piece <= most:
            releases.append(route(driver, piece))
    except CudaError as error:
        return Filling(len(releases) * piece, error.code, releases)
    return Filling(len(releases) * piece, 0, releases)
