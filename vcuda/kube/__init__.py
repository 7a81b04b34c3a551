"""The Kubernetes API: `kubernetes` supplies credentials and transport, msgspec reads replies."""

from vcuda.kube.client import ApiError, Client, connect
from vcuda.kube.objects import Container, Metadata, Node, Pod
from vcuda.kube.watch import Mirror, Watcher

__all__ = [
    "ApiError",
    "Client",
    "Container",
    "Metadata",
    "Mirror",
    "Node",
    "Pod",
    "Watcher",
    "connect",
]
