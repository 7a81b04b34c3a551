"""The host's NVIDIA driver: its files, its device nodes and NVML."""
