"""Checks a replay by its own count, sharing no arithmetic with the placement code."""

import heapq

import numpy as np

from admission.simulate.trace import CONTAINER


def audit(nodes, outcomes, *, departures=False) -> None:
    """Raises AssertionError if anything was overbooked, or a pod that fitted was refused."""
    rows = {node.name: row for row, node in enumerate(nodes)}
    host = np.array([(node.cpu, node.ram) for node in nodes])
    free = np.zeros((len(nodes), max(len(node.cards) for node in nodes), 2), np.int64)
    models = np.full(free.shape[:2], "", "U32")
    for row, node in enumerate(nodes):
        for card in node.cards:
            free[row, card.minor], models[row, card.minor] = (100, card.size), card.model

    running = []
    for number, (pod, choice, _, _) in enumerate(outcomes):
        while departures and running and running[0][0] <= pod.start:
            _, _, row, minors, on_host, on_card = heapq.heappop(running)
            host[row] += on_host
            free[row, minors] += on_card
        _, count, core, memory, *_ = next(iter(pod.request.containers), ("", 0, 0, 0))
        on_host, on_card = (pod.request.cpu, pod.request.ram), (core, memory)
        wanted = pod.request.selector.models
        if choice is None:
            holding = (free >= on_card).all(axis=2) & (np.isin(models, wanted) if wanted else True)
            fits = (host >= on_host).all(axis=1) & (holding.sum(axis=1) >= count)
            assert not fits.any(), f"{pod.name} was refused and fits {nodes[fits.argmax()].name}"
            continue
        row, minors = rows[choice.node], list(choice.placement.get(CONTAINER, ()))
        assert len(set(minors)) == count, f"{pod.name} got cards {minors}"
        assert not wanted or set(models[row, minors]) <= set(wanted), f"{pod.name}: wrong model"
        host[row] -= on_host
        free[row, minors] -= on_card
        assert min(host[row].min(), free[row].min()) >= 0, f"{pod.name} overbooks {choice.node}"
        heapq.heappush(running, (pod.end, number, row, minors, on_host, on_card))
