"""The C sources, their build, and under lib/ what it makes. No other package imports this one."""

from vcuda.common.libraries import INTERPOSER, LIBRARIES, SIMULATED_CUDA, SIMULATED_NVML

__all__ = ["INTERPOSER", "LIBRARIES", "SIMULATED_CUDA", "SIMULATED_NVML"]
