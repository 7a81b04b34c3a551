"""Starting NVIDIA's `pynvml` on a chosen library file."""

import ctypes
from pathlib import Path

import pynvml

from vcuda.errors import UserError


def start_nvml(library: Path | None = None) -> None:
    """Initialise pynvml on `library`, or on the one that the loader finds. May be repeated."""
    name = str(library or "libnvidia-ml.so.1")
    try:
        loaded = ctypes.CDLL(name)
    except OSError as error:
        raise UserError(
            f"cannot load NVML ({error}): install NVIDIA's driver, or try --simulate"
        ) from None
    # pynvml has no way to name the file, and remembers the functions that it looked up.
    pynvml.nvmlLib = loaded
    pynvml._nvmlGetFunctionPointer_cache.clear()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise UserError(
            f"NVML did not start ({error}): check that `nvidia-smi` works, or try --simulate"
        ) from None
