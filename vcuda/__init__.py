"""Fractional NVIDIA GPUs for Kubernetes: what the daemons share, and the user's commands."""

from vcuda import compat

__version__ = "0.1.0"

compat.install()
