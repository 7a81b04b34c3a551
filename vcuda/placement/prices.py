"""What the free part of a card is worth, given the mix of slices that pods ask for.

Packing a mix into the fewest cards is the cutting-stock problem. The dual of its linear programme
gives each slice a price, in cards: a slice of 81% that nothing can share with costs a whole card,
and one that fits in others' leftovers costs nothing. Free room is then worth the dearest set of
slices that fits in it.
"""

from collections.abc import Mapping

import numpy as np

from vcuda.model.requests import WHOLE_CARD
from vcuda.placement.fleet import Floats, Ints

MEMORY_STEPS = 48  # a card's memory is valued in this many steps
MAX_SLICES = 40
MAX_PIVOTS = 8 * MAX_SLICES
TOLERANCE = 1e-4

Slice = tuple[int, int]
"""Percent of core, and steps of memory."""


def worth_table(mix: Mapping[Slice, float]) -> Floats:
    """The worth in cards of every amount of room, indexed by core and steps of memory."""
    common = _most_common(mix)
    if not common:
        return plain_worth()
    slices = np.array(list(common), np.int64)
    demand = np.array(list(common.values()))
    table = _best_fillings(slices, _prices(slices, demand / demand.sum()))
    return table / float(table[-1, -1])


def plain_worth() -> Floats:
    """Room is worth its scarcer dimension. This serves until there is a mix to learn from."""
    return np.minimum.outer(np.linspace(0, 1, WHOLE_CARD + 1), np.linspace(0, 1, MEMORY_STEPS + 1))


def _most_common(mix: Mapping[Slice, float]) -> dict[Slice, float]:
    """At most MAX_SLICES. Each rarer slice lends its demand to the nearest one that is kept."""
    ranked = sorted(mix, key=mix.__getitem__, reverse=True)
    kept = {one: mix[one] for one in ranked[:MAX_SLICES]}
    shares = np.array(ranked).reshape(-1, 2) / (WHOLE_CARD, MEMORY_STEPS)
    for rare, share in zip(ranked[MAX_SLICES:], shares[MAX_SLICES:], strict=True):
        kept[ranked[np.abs(shares[:MAX_SLICES] - share).sum(axis=1).argmin()]] += mix[rare]
    return kept


def _prices(slices: Ints, demand: Floats) -> Floats:
    """Gilmore and Gomory's column generation. Each column of `basis` is one way to fill a card."""
    core, memory = slices.T
    alone = np.minimum(WHOLE_CARD // core, np.where(memory, MEMORY_STEPS // memory.clip(1), 100))
    basis = np.diag(alone.astype(np.float64))
    for _ in range(MAX_PIVOTS):
        inverse = np.linalg.inv(basis)
        prices: Floats = inverse.sum(axis=0)
        table = _best_fillings(slices, prices)
        if table[-1, -1] <= 1 + TOLERANCE:
            break
        filling = _contents(table, slices, prices)
        displaced = inverse @ filling
        leaving = np.flatnonzero(displaced > TOLERANCE)
        basis[:, leaving[((inverse @ demand)[leaving] / displaced[leaving]).argmin()]] = filling
    return prices


def _best_fillings(slices: Ints, prices: Floats) -> Floats:
    """Unbounded knapsack in two dimensions, adding 1, 2, 4, ... copies of each slice."""
    table = np.zeros((WHOLE_CARD + 1, MEMORY_STEPS + 1))
    for (core, memory), price in zip(slices.tolist(), prices.tolist(), strict=True):
        if price <= table[core, memory]:
            continue  # other slices earn as much in the same room
        while core <= WHOLE_CARD and memory <= MEMORY_STEPS:
            rest = table[: WHOLE_CARD + 1 - core, : MEMORY_STEPS + 1 - memory] + price
            np.maximum(table[core:, memory:], rest, out=table[core:, memory:])
            core, memory, price = 2 * core, 2 * memory, 2 * price
    return table


def _contents(table: Floats, slices: Ints, prices: Floats) -> Floats:
    """How many of each slice make up the best filling of an empty card."""
    counts = np.zeros(len(slices))
    room = np.array([WHOLE_CARD, MEMORY_STEPS])
    while table[room[0], room[1]] > 0:
        rest = room - slices
        fits = np.flatnonzero((rest >= 0).all(axis=1) & (prices > 0))
        best = fits[(table[rest[fits, 0], rest[fits, 1]] + prices[fits]).argmax()]
        counts[best] += 1
        room = rest[best]
    return counts
