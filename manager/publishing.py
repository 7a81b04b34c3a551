"""What the manager writes to the API server: the node's cards, and each pod's."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import TypeVar

from manager.books import Books
from manager.grants import Grant
from manager.labels import node_labels
from manager.pods import NodePod, Pods
from manager.settings import Settings
from vcuda import dialects
from vcuda.cards import CARDS_ANNOTATION, Card, encode_cards
from vcuda.dialects import gpushare
from vcuda.kube import ApiError, Client, Node
from vcuda.kube.client import node_path
from vcuda.kube.unreadable import UnreadableError

Value = TypeVar("Value", str, str | None)


def own_node(client: Client, name: str) -> Node:
    if node := client.find(node_path(name), Node):
        return node
    raise ApiError(
        f"the cluster has no node {name}; waiting for it: set --hostname-override to its name"
    )


class NodeRecord:
    """Keeps the node's annotation, labels and count of cards true."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.labels: Mapping[str, str] = {}  # all that the node had when it was last read
        self._client = client
        self._settings = settings

    def publish(self, cards: Sequence[Card], driver: str) -> None:
        client, name = self._client, self._settings.node
        node = own_node(client, name)
        self.labels = node.metadata.labels
        wanted = node_labels(cards, driver, self._settings.node_labels, self.labels)
        # Apart, so that a label that this account may not set does not hold back the cards.
        if changes := _changes({CARDS_ANNOTATION: encode_cards(cards)}, node.metadata.annotations):
            client.patch_node(name, annotations=changes)
        if labels := _changes(wanted, self.labels):
            client.patch_node(name, labels=labels)
        # No plugin serves gpushare's count, and a kubelet that restarts can zero it.
        stated = {
            said.get(gpushare.COUNT) for said in (node.status.capacity, node.status.allocatable)
        }
        if self._settings.gpushare and stated != {str(len(cards))}:
            client.set_node_capacity(name, {gpushare.COUNT: len(cards)})


class PodRecords:
    """Keeps each pod's annotations true, whoever edits them: the extender counts by them."""

    def __init__(self, client: Client, pods: Pods, books: Books) -> None:
        self._client = client
        self._pods = pods
        self._books = books
        self._checked: dict[str, tuple[NodePod, Grant, Sequence[Card]]] = {}  # by UID

    def publish(self, cards: Sequence[Card]) -> None:
        grants, failure = self._books.grants, None
        self._checked = {uid: seen for uid, seen in self._checked.items() if uid in grants}
        for uid, grant in grants.items():
            pod = self._pods.get(uid)
            if pod is None or self._checked.get(uid) == (pod, grant, cards):
                continue
            try:
                self._correct(pod, grant, cards)
                self._checked[uid] = pod, grant, cards
            except UnreadableError:
                continue  # it has been logged, and its grant stands
            except ApiError as error:
                if error.status == 0:
                    raise
                if error.status != HTTPStatus.NOT_FOUND:
                    failure = error  # one pod's refusal must not hold up the others
        if failure:
            raise failure

    def _correct(self, pod: NodePod, grant: Grant, cards: Sequence[Card]) -> None:
        placement = grant.placement(cards)
        if all(len(placement[share.container]) == len(share.cards) for share in grant.shares):
            wanted = dialects.node_annotations(pod, placement, cards, self._books.memory_unit)
            if changes := _changes(wanted, pod.metadata.annotations):
                self._client.annotate_pod(pod, changes)


def _changes(wanted: Mapping[str, Value], present: Mapping[str, str]) -> dict[str, Value]:
    return {key: value for key, value in wanted.items() if present.get(key) != value}
