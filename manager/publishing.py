"""What the manager writes on its own Node."""

from collections.abc import Mapping, Sequence

from manager.cards.labels import node_labels
from manager.settings import Settings
from vcuda.kube import ApiError, Client, Node
from vcuda.kube.client import node_path
from vcuda.model.cards import CARDS_ANNOTATION, Card, encode_cards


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
        # A kubelet that restarts can zero a resource that no plugin offers.
        for dialect in (one for one in self._settings.dialects if one.is_served):
            for resource, amount in dialect.stated_resources(cards).items():
                said = {node.status.capacity.get(resource), node.status.allocatable.get(resource)}
                if said != {str(amount)}:
                    client.set_node_capacity(name, {resource: amount})


def _changes(wanted: Mapping[str, str | None], present: Mapping[str, str]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if present.get(key) != value}
