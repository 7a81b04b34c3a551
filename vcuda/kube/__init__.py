"""The Kubernetes API: `kubernetes` supplies credentials and transport, msgspec reads replies."""

from vcuda.kube.client import ApiError, Client, connect
from vcuda.kube.objects import Container, Metadata, Node, Pod
from vcuda.kube.watch import Informer, Store

__all__ = [
    "ApiError",
    "Client",
    "Container",
    "Informer",
    "Metadata",
    "Node",
    "Pod",
    "Store",
    "connect",
]
