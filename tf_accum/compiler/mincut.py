"""Weighs what is computed again against what is kept, by a minimum cut."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

NEVER = math.inf
# SciPy's capacities are int32. All the finite costs together count as the first of these.
_ALL_COSTS, _UNCUTTABLE = 1 << 28, 1 << 30
_SOURCE, _SINK = 0, 1


def cheapest(
    costs: Mapping[Any, float], edges: Sequence[tuple[Any, Any, float]], needed: Collection[Any]
) -> set[Any]:
    """The smallest of the cheapest sets that include what is `needed`.

    Args:
        costs: What it takes to include each.
        edges: Two items, and what it takes to include the second without the first.
    """
    items = dict.fromkeys([*costs, *needed, *(each for edge in edges for each in edge[:2])])
    places = {item: place for place, item in enumerate(items, _SINK + 1)}
    links = [(_SOURCE, places[item], cost) for item, cost in costs.items()]
    links += [(places[first], places[second], cost) for first, second, cost in edges]
    links += [(places[item], _SINK, NEVER) for item in needed]
    tails, heads, amounts = np.array(links, float).reshape(-1, 3).T
    scale = _ALL_COSTS / (amounts[amounts < NEVER].sum() or 1)
    capacities = np.minimum(np.ceil(amounts * scale), _UNCUTTABLE).astype(np.int32)
    shape = [_SINK + 1 + len(items)] * 2
    network = sparse.csr_matrix(
        (capacities, (tails.astype(np.int32), heads.astype(np.int32))), shape
    )
    spare = (network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow) > 0
    reached = set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
    return {item for item, place in places.items() if place in reached}
