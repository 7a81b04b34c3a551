"""The Kubernetes API: `kubernetes` supplies credentials and transport, msgspec reads replies."""

from vcuda.kube.client import ApiError as ApiError
from vcuda.kube.client import Client as Client
from vcuda.kube.client import connect as connect
from vcuda.kube.objects import Container as Container
from vcuda.kube.objects import Metadata as Metadata
from vcuda.kube.objects import Node as Node
from vcuda.kube.objects import Pod as Pod
from vcuda.kube.watch import Informer as Informer
from vcuda.kube.watch import Store as Store
