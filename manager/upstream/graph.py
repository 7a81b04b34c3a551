"""Tencent's /graph: the cards as a PCI tree, with what is used and what can still be booked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from manager.cards.nvml import Gpu, Nvml
from vcuda.model.cards import Card, Link
from vcuda.model.requests import WHOLE_CARD, Usage
from vcuda.placement.node import free_on

_NEAREST_FIRST = list(Link)


class _Leaf(NamedTuple):
    gpu: Gpu
    memory_by_pid: Mapping[int, int | None]
    free: Usage


def draw(nvml: Nvml, gpus: Sequence[Gpu], cards: Sequence[Card], used: Mapping[int, Usage]) -> str:
    free = {card.uuid: free_on(card, used) for card in cards if card.healthy}
    leaves = [
        _Leaf(gpu, nvml.process_memory(gpu.uuid) or {}, free.get(gpu.uuid, Usage()))
        for gpu in sorted(gpus, key=lambda gpu: gpu.index)
    ]
    lines = _lines(leaves, lambda a, b: nvml.pci_link(a.gpu.uuid, b.gpu.uuid)) if leaves else []
    return "".join(f"{line}\n" for line in (f"ROOT:{_empty_cards(leaves)}", *lines))


def _lines(leaves: list[_Leaf], link: Callable[[_Leaf, _Leaf], Link]) -> Iterator[str]:
    if len(leaves) == 1:
        yield f"|---GPU{leaves[0].gpu.index} ({_totals(leaves)})"
        return
    links = {(a.gpu, b.gpu): link(a, b) for a, b in combinations(leaves, 2)}
    farthest = max(links.values(), key=_NEAREST_FIRST.index)
    name = "CPU" if farthest is Link.SAME_NUMA_NODE else farthest.value
    yield f"|---{name} (aval: {_empty_cards(leaves)}, {_totals(leaves)})"
    groups: list[list[_Leaf]] = []
    for leaf in leaves:
        for group in groups:
            if all(links[other.gpu, leaf.gpu] is not farthest for other in group):
                group.append(leaf)
                break
        else:
            groups.append([leaf])
    for group in groups:
        yield from (f"|   {line}" for line in _lines(group, link))


def _empty_cards(leaves: Sequence[_Leaf]) -> int:
    return sum(leaf.free.core == WHOLE_CARD for leaf in leaves)


def _totals(leaves: Sequence[_Leaf]) -> str:
    pids = " ".join(str(pid) for leaf in leaves for pid in leaf.memory_by_pid)
    used = sum(memory or 0 for leaf in leaves for memory in leaf.memory_by_pid.values())
    return (
        f"pids: [{pids}], usedMemory: {used}, "
        f"totalMemory: {sum(leaf.gpu.total for leaf in leaves)}, "
        f"allocatableCores: {sum(max(leaf.free.core, 0) for leaf in leaves)}, "
        f"allocatableMemory: {sum(max(leaf.free.memory, 0) for leaf in leaves)}"
    )
