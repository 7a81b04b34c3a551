"""Fractional NVIDIA GPUs for Kubernetes: what the daemons share, and the user's commands."""

__version__ = "0.1.0"
