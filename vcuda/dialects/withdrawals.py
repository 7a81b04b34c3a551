"""gpushare's ConfigMaps, in which an operator names the cards that are to take no new pods."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus

from vcuda.dialects import gpushare
from vcuda.kube import ApiError, Client, Informer
from vcuda.kube.client import namespaced_path
from vcuda.kube.objects import ConfigMap

Withdrawn = Mapping[str, frozenset[int]]
"""Minors, by node."""

# An account that may not read these does without: Tencent's extender's, and most users'.
_PATH = namespaced_path(gpushare.UNHEALTHY_NAMESPACE, "configmaps")


def read_withdrawals(client: Client) -> Withdrawn:
    try:
        return _withdrawn_by(client.items(_PATH, ConfigMap))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return {}


def watch_withdrawals(
    client: Client, on_change: Callable[[Withdrawn], None], only_node: str = ""
) -> Informer[ConfigMap]:
    name = f"{gpushare.UNHEALTHY_PREFIX}{only_node}"
    query = {"fieldSelector": f"metadata.name={name}"} if only_node else None
    return Informer(client, _PATH, ConfigMap, _Store(on_change), query, optional=True)


def _withdrawn_by(config_maps: Iterable[ConfigMap]) -> dict[str, frozenset[int]]:
    return dict(filter(None, map(gpushare.withdrawn_cards, config_maps)))


class _Store:
    def __init__(self, on_change: Callable[[Withdrawn], None]) -> None:
        self._on_change = on_change
        self._withdrawn: dict[str, frozenset[int]] = {}

    def replace(self, config_maps: Iterator[ConfigMap]) -> None:
        self._set(_withdrawn_by(config_maps))

    def update(self, changed: ConfigMap) -> None:
        if said := _withdrawn_by([changed]):
            self._set(self._withdrawn | said)

    def delete(self, gone: ConfigMap) -> None:
        if said := _withdrawn_by([gone]):
            self._set({node: kept for node, kept in self._withdrawn.items() if node not in said})

    def _set(self, withdrawn: dict[str, frozenset[int]]) -> None:
        self._withdrawn = withdrawn
        self._on_change(withdrawn)
