"""A process that moves its own memory to the host and back, by the driver's checkpoint calls."""

import ctypes
import functools
import os
import struct
import time
from concurrent.futures import Future, ThreadPoolExecutor

from vcuda.common.sizes import MIB
from vcuda.host.cuda import CudaError
from vcuda.kit.probes.card import card, timed_ns

SIZE = 256 * MIB
_PATTERN = 0xA5
_LOCK_TIMEOUT_MS = 5000
_STATES = ("running", "locked", "checkpointed", "failed", "checkpointing", "restoring")

_pool = ThreadPoolExecutor()
_calls: list[Future[int]] = []


@functools.cache
def fill() -> int:
    address = card().driver.get("cuMemAlloc_v2", SIZE)
    card().driver.call("cuMemsetD8_v2", address, _PATTERN, SIZE)
    card().driver.call("cuCtxSynchronize")
    return address


def move(verb: str) -> dict[str, object]:
    """Call cuCheckpointProcess<verb>. Each takes 64 bytes, all zero but for Lock's timeout."""
    driver, state = card().driver, ctypes.c_int()
    options = struct.pack("I60x", _LOCK_TIMEOUT_MS if verb == "Lock" else 0)
    name, buffer = f"cuCheckpointProcess{verb}", ctypes.create_string_buffer(options)
    spent = timed_ns(lambda: driver.call(name, os.getpid(), buffer))
    driver.call("cuCheckpointProcessGetState", os.getpid(), ctypes.byref(state))
    return {"ms": spent / 1e6, "state": _STATES[state.value]}


def call_meanwhile(seconds: float) -> bool:
    """Launch a kernel from another thread. Returns whether that is still blocked after a while."""

    def launch() -> int:
        try:
            card().driver.call("cuCtxSetCurrent", card().context)
            card().spin(1)()
            card().finish()
        except CudaError as error:
            return error.code
        return 0

    _calls.append(_pool.submit(launch))
    time.sleep(seconds)
    return not _calls[-1].done()


def outcome_of_call() -> int:
    return _calls.pop().result()


def is_intact() -> bool:
    copy = ctypes.create_string_buffer(SIZE)
    card().driver.call("cuMemcpyDtoH_v2", copy, fill(), SIZE)
    return copy.raw.count(_PATTERN) == SIZE
