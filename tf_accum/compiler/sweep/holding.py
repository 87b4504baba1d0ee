"""Divides a graph among sweeps, and chooses which tensors are held from one to the next.

A sweep must end where a sum over pixels is needed, as for a norm, and where an op needs a whole
tensor. It also ends after some number of convolutions, so that its halo stays thin. A later sweep
either reads a tensor that has been held, or computes it again. A minimum cut decides that, at a
given price for each byte that is held.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tf_accum.compiler import mincut
from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest import timing
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.levels import order_of_effects
from tf_accum.compiler.sweep.axes import GridCut
from tf_accum.compiler.sweep.sweep import Sweep

# Reading a tensor that is held anyway costs this part of the price of holding it, at most.
_TO_READ = 1 / 3


class Flows:
    """Which tiles can pass straight from one op to the next.

    Attributes:
        into: For each node that is cut, the inputs of which that holds.
        barred: The cut results that some op needs to have been finished.
        seconds: For each node that is cut, an estimate.
    """

    def __init__(self, graph: Graph, cuts: Mapping[Node, GridCut], extents: Extents) -> None:
        self.graph, self.cuts, self._order = graph, cuts, order_of_effects(graph)
        # Computed twice, they could round otherwise and miss their own extremes.
        compared = {value for each in extremes.matches_in(graph) for value in each.sources}
        self.into: dict[Node, list[Value]] = {}
        self._waits: dict[Node, list[Value]] = {}
        for node in graph.nodes:
            flowing = [
                self._flows(node, i) and x not in compared for i, x in enumerate(node.inputs)
            ]
            self.into[node] = [x for x, flows in zip(node.inputs, flowing, strict=True) if flows]
            self._waits[node] = [
                x for x, flows in zip(node.inputs, flowing, strict=True) if not flows
            ]
        taken = [*graph.outputs, *(x for values in self._waits.values() for x in values)]
        self.barred = dict.fromkeys(value for value in taken if value.node in cuts)
        self.seconds = {x: timing.seconds_of(x, extents, is_tiled=True) for x in cuts}

    def _flows(self, node: Node, place: int) -> bool:
        value = node.inputs[place]
        own, maker = self.cuts.get(node), self.cuts.get(value.node)
        if not (own and maker) or maker.reduces or own.labels != maker.labels:
            return False
        return own.ins[place] == maker.outs[value.index]

    def levels(self, deepest: float) -> dict[Node, int]:
        """For each node, the sweeps that it must wait for, one after another.

        Args:
            deepest: The most ops with a halo that may follow each other within a sweep.
        """
        found, depths = dict[Node, int](), dict[Node, int]()
        for node in self.graph.nodes:
            earlier = [*(x.node for x in self._waits[node] if x.node), *self._order.get(node, ())]
            options = [(found[x] + (x in self.cuts), 0) for x in earlier]
            options += [(found[x.node], depths[x.node]) for x in self.into[node]]
            level, depth = max(options, default=(0, 0))
            depth += node in self.cuts and any(x.has_halo for x in self.cuts[node].windows)
            found[node], depths[node] = (level, depth) if depth <= deepest else (level + 1, 1)
        return found


@dataclasses.dataclass(eq=False)
class _Draft:
    level: int
    nodes: set[Node] = dataclasses.field(default_factory=set)
    results: list[Value] = dataclasses.field(default_factory=list)


class Holding:
    """Takes the sweeps in order. `price` is in seconds for each byte that is held."""

    def __init__(
        self, flows: Flows, levels: Mapping[Node, int], extents: Extents, price: float
    ) -> None:
        self._flows, self._levels, self._extents, self._price = flows, levels, extents, price
        self._homes: dict[Value, _Draft] = {}
        # For each node, the sweeps so far that have run it.
        self._runs = collections.defaultdict[Node, list[_Draft]](list)

    def steps(self) -> list[Any]:
        """The sweeps and the whole nodes, in the order in which they run."""
        flows, levels = self._flows, self._levels
        members = collections.defaultdict[Any, list[Node]](list)
        for node, own in flows.cuts.items():
            members[levels[node], own.labels].append(node)
        drafts = [self._draft(key[0], members[key]) for key in sorted(members)]
        whole = (((levels[x], 0), x) for x in flows.graph.nodes if x not in flows.cuts)
        sweeps = reversed([((level, 1), sweep) for level, sweep in self._pruned(drafts)])
        return [step for _, step in sorted([*whole, *sweeps], key=lambda each: each[0])]

    def _draft(self, level: int, members: list[Node]) -> _Draft:
        """It runs each costly op as early as can be, so that later sweeps may hold its result."""
        flows, draft = self._flows, _Draft(level)
        draft.results = [x for node in members for x in node.outputs if x in flows.barred]
        due = {x.node for x in draft.results}.union(filter(is_costly, members))
        draft.nodes = self._to_run(due, level)
        for value in (x for node in _in_order(draft.nodes) for x in flows.into[node]):
            if value.node not in draft.nodes and value not in self._homes:
                self._homes[value] = self._runs[value.node][-1]
                self._homes[value].results.append(value)
        for node in members:
            if flows.into[node] and all(x.node in draft.nodes for x in flows.into[node]):
                draft.nodes.add(node)
        self._homes.update(dict.fromkeys(draft.results, draft))
        for node in draft.nodes:
            self._runs[node].append(draft)
        return draft

    def _to_run(self, due: set[Node], level: int) -> set[Node]:
        """An op counts for more each time that it has run, or long chains would be run again."""
        flows, size_of = self._flows, self._extents.bytes
        nodes = _in_order(self._ancestors(due, lambda value: value not in self._homes))
        reading = min(self._price, timing.PIECES_SECONDS) * _TO_READ
        costs: dict[Any, float] = {x: flows.seconds[x] * len(self._runs[x]) for x in nodes}
        edges: list[tuple[Any, Any, float]] = []
        for node in nodes:
            for value in flows.into[node]:
                edges.append((value, node, mincut.NEVER))
                if value in self._homes:
                    costs[value] = size_of(value) * reading
                    continue
                holding = size_of(value) * self._price if self._runs[value.node] else mincut.NEVER
                edges.append((value.node, value, holding))
        chosen = mincut.cheapest(costs, list(dict.fromkeys(edges)), due)
        return self._ancestors(due, lambda value: value.node in chosen and value not in self._homes)

    def _ancestors(self, ends: Iterable[Node], is_computed: Any) -> set[Node]:
        found, pending = set[Node](), list(ends)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [x.node for x in self._flows.into[node] if is_computed(x)]
        return found

    def _pruned(self, drafts: list[_Draft]) -> Iterator[tuple[int, Sweep]]:
        """Last first, each with only what turns out to be used."""
        flows, used = self._flows, set(self._flows.barred)
        for draft in reversed(drafts):
            if results := [value for value in draft.results if value in used]:
                makers = (value.node for value in results)
                nodes = self._ancestors(makers, lambda x, own=draft.nodes: x.node in own)
                sweep = Sweep({node: flows.cuts[node] for node in _in_order(nodes)}, results)
                used.update(sweep.inputs)
                yield draft.level, sweep


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda each: each.place)
