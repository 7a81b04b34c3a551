"""The player in real time, on whichever driver this process finds."""

import contextlib
import ctypes
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from vcuda.common.libraries import PLAYER
from vcuda.host.cuda import Driver
from vcuda.replay.programs import SECOND, Playback, Program
from vcuda.workload import Spinner

_Find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


@contextlib.contextmanager
def playing(program: Program, driver: Driver, steps_per_ns: float) -> Iterator[Playback]:
    """Plays the program on a thread, on the first card."""

    def find(name: bytes) -> int | None:
        with contextlib.suppress(AttributeError):  # the player says so, if it needs that call
            return ctypes.cast(driver.function(name.decode()), ctypes.c_void_p).value
        return None

    with tempfile.TemporaryDirectory(prefix="vcuda-") as folder:
        playback = Playback(Path(folder) / "program", program, 0, steps_per_ns)
    arguments = (ctypes.c_void_p(playback.address), _Find(find))
    player = ctypes.CDLL(str(PLAYER)).vcudaPlay
    thread = threading.Thread(target=player, args=arguments, daemon=True)
    thread.start()
    try:
        yield playback
    finally:
        playback.stop()
        thread.join()


def steps_per_ns(driver: Driver) -> float:
    """How fast the card runs the kernels that stand in for the recorded ones."""
    driver.open_card()
    return Spinner(driver).steps_per_second() / SECOND
