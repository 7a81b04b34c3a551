"""Where the built libraries are. `native._formats` holds the structs of include/formats.h."""

from pathlib import Path

LIBRARIES = Path(__file__).resolve().parent / "lib"
INTERPOSER = LIBRARIES / "libvcuda.so"
SIMULATED_CUDA = LIBRARIES / "simulator" / "libcuda.so.1"
SIMULATED_NVML = LIBRARIES / "simulator" / "libnvidia-ml.so.1"
PLAYER = LIBRARIES / "replay" / "libplayer.so"
VIRTUAL_TIME = LIBRARIES / "replay" / "virtual-time"
