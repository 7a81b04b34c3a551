"""gpushare's ConfigMap, in which an operator names the cards that are to take no new pods."""

from collections.abc import Callable, Iterator

from vcuda.dialects import gpushare
from vcuda.kube import Client, Watcher
from vcuda.kube.client import config_maps_path
from vcuda.kube.objects import ConfigMap


class Withdrawals:
    def __init__(
        self, client: Client, node: str, on_change: Callable[[frozenset[int]], None]
    ) -> None:
        self._on_change = on_change
        path = config_maps_path(gpushare.UNHEALTHY_NAMESPACE)
        query = {"fieldSelector": f"metadata.name={gpushare.UNHEALTHY_PREFIX}{node}"}
        self.watcher = Watcher(client, path, ConfigMap, self, query)

    def replace(self, found: Iterator[ConfigMap]) -> None:
        said = filter(None, map(gpushare.withdrawn_cards, found))
        self._on_change(frozenset(minor for _, minors in said for minor in minors))

    def update(self, changed: ConfigMap) -> None:
        self.replace(iter([changed]))

    def delete(self, _: ConfigMap) -> None:
        self.replace(iter([]))
