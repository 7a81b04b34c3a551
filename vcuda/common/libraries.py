"""Where the built C libraries are.

They are found by path and not by importing `native`, a name that a user's own package may have.
"""

from pathlib import Path

LIBRARIES = Path(__file__).resolve().parents[2] / "native" / "lib"
INTERPOSER = LIBRARIES / "libvcuda.so"
SIMULATED_CUDA = LIBRARIES / "simulator" / "libcuda.so.1"
SIMULATED_NVML = LIBRARIES / "simulator" / "libnvidia-ml.so.1"
PLAYER = LIBRARIES / "replay" / "libplayer.so"
VIRTUAL_TIME = LIBRARIES / "replay" / "virtual-time"
