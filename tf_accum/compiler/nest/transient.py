"""Finds the large tensors that need never exist whole, and the axis along which to make each.

Attention's scores are such a *transient* tensor. The op that turns them into something small is a
*root*. It can run on a tile of queries, for which the softmax and the product before it make just
that tile of their results. A tensor that some root needs whole is held, however large it is.
"""

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.compiler.graph import MOMENTS, Graph, Node, Value
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.rules import movement
from tf_accum.compiler.rules.factor import Combine, Factor
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.propagation import PossibleCuts, sizes_along

# A node, and the place of one of its factors.
Choice = tuple[Node, int]
# Their tiles are interleaved.
_NEVER_CUT = frozenset({"BatchToSpaceND", "SpaceToBatchND"})
# Those that can be cut along the rows, and then again, though they need more than smaller inputs.
_CUT_TWICE = frozenset({"Mean", MOMENTS, "Squeeze", "UnsortedSegmentSum", *movement.DRAWS})
_MOST_RUNS_OF_A_DRAW = 256
# A root's joined result takes twice its bytes for a moment, so its inputs should be this much more.
_WORTH_JOINING = 1.5


class Cost(NamedTuple):
    """What it takes to run a node on tiles, with the transient tensors that lead to it. In bytes.

    Attributes:
        held: The largest of those tensors that it needs whole after all.
        units: The most tiles that there can be.
        largest: The largest tensor that is cut.
        repeated: The largest that each tile reads or adds to in full.
    """

    held: float
    units: int
    largest: float
    repeated: float

    def beside(self, other: "Cost") -> "Cost":
        held, _, largest, repeated = map(max, self, other)
        return Cost(held, math.gcd(self.units, other.units), largest, repeated)


class Transients:
    """For one graph.

    Args:
        large: Only a tensor of more bytes than this is worth a loop.
        tile: The bytes that a tile of such a tensor should be able to shrink to.
        pinned: The nodes that must run whole.

    Attributes:
        sources: For each transient value and each axis that can be cut: how to make a tile.
    """

    def __init__(
        self,
        graph: Graph,
        extents: Extents,
        cuts: PossibleCuts,
        large: float,
        tile: float,
        pinned: Container[Node],
    ) -> None:
        self._graph, self._extents, self._cuts, self._tile = graph, extents, cuts, tile
        self._own: dict[Node, dict[int, Cost]] = {}
        outputs, self._pinned = set(graph.outputs), pinned
        self.values = {
            value
            for node in graph.nodes
            for value in node.outputs
            if extents.bytes(value) > large and value not in outputs and self._factors(node)
        }
        matches = [each for each in extremes.matches_in(graph) if self.values & set(each.sources)]
        self.values.update(x for each in matches for x in each.between if self._factors(x.node))
        count = None
        while count != (count := len(self.values)):
            self._rate()
            seen: set[Choice] = set()
            for node in filter(self.is_root, reversed(graph.nodes)):
                self._settle(node, seen)
            # A loop that compares a tile with an extreme must have found that itself.
            apart = (each for each in matches if not self.values.issuperset(each.between))
            self.values -= {value for each in apart for value in each.sources}

    def factor(self, choice: Choice) -> Factor:
        return self._cuts.factors(choice[0])[choice[1]]

    def is_root(self, node: Node) -> bool:
        return not self.values.isdisjoint(node.inputs) and self.gives(node)

    def gives(self, node: Node) -> bool:
        """Whether it has an effect, or a result that is needed whole."""
        results = [value for value in node.outputs if value not in self.values]
        return any(x.users or x in self._graph.outputs for x in results) or bool(node.effect)

    def choices(self, node: Node) -> list[tuple[Choice, Cost]]:
        """The ways to cut a node, best first."""
        found = [((node, place), self._cost((node, place))) for place in self._factors(node)]
        return sorted((x for x in found if x[1].units > 1), key=lambda each: self._rank(each[1]))

    def closure(self, choice: Choice, seen: set[Choice]) -> Iterator[Choice]:
        """With those that make its transient inputs, as far as they are not in `seen`."""
        pending = [choice]
        while pending:
            if (choice := pending.pop()) not in seen:
                seen.add(choice)
                yield choice
                ins = self.factor(choice).ins
                for place, value in enumerate(choice[0].inputs):
                    if value in self.values and (value, ins.get(place)) in self.sources:
                        pending.append(self.sources[value, ins.get(place)])

    def _rank(self, cost: Cost) -> tuple[float, ...]:
        return cost.held, max(cost.largest / cost.units, self._tile), cost.repeated, -cost.units

    def _factors(self, node: Node) -> dict[int, Cost]:
        """Those that can be used, by their places, each with the cost of that node alone."""
        if node not in self._own:
            is_plain = not (
                node.effect or node.bodies or node.kind in _NEVER_CUT or node in self._pinned
            )
            is_plain &= not node.origin or node.kind in _CUT_TWICE
            is_plain &= all(map(_is_plain, [*node.inputs, *node.outputs]))
            factors = enumerate(self._cuts.factors(node) if is_plain else ())
            self._own[node] = {i: self._alone(node, x) for i, x in factors if self._suits(node, x)}
        return self._own[node]

    def _suits(self, node: Node, factor: Factor) -> bool:
        if node.kind in movement.DRAWS:
            runs = self._extents.number(movement.runs_before(node, factor.outs[0]))
            return runs <= _MOST_RUNS_OF_A_DRAW and self._cuts.allows(node, factor)
        if node.kind == "UnsortedSegmentSum" and factor.sizes:
            return movement.has_a_range_for_each_id(node)
        return Combine.PRIVATE not in factor.outs.values() and self._cuts.allows(node, factor)

    def _alone(self, node: Node, factor: Factor) -> Cost:
        size_of = self._extents.bytes
        layouts = [(value, factor.ins.get(i)) for i, value in enumerate(node.inputs)]
        layouts += [(value, factor.outs.get(i)) for i, value in enumerate(node.outputs)]
        cut = [size_of(value) for value, layout in layouts if isinstance(layout, int)]
        rest = [size_of(value) for value, layout in layouts if not isinstance(layout, int)]
        units = math.gcd(*map(self._extents.number, sizes_along(node, factor)))
        return Cost(0, units, max(cut, default=0), max(rest, default=0) * is_costly(node))

    def _cost(self, choice: Choice) -> Cost:
        (node, place), ins = choice, self.factor(choice).ins
        cost = self._factors(node)[place]
        for i, value in enumerate(node.inputs):
            if value in self.values:
                whole = Cost(self._extents.bytes(value), 0, 0, 0)
                cost = cost.beside(self._costs.get((value, ins.get(i)), whole))
        return cost

    def _rate(self) -> None:
        self.sources: dict[tuple[Value, Any], Choice] = {}
        self._costs: dict[tuple[Value, Any], Cost] = {}
        for node in self._graph.nodes:
            own = [value for value in node.outputs if value in self.values]
            for choice, cost in reversed(self.choices(node)) if own else ():
                for value in own:
                    axis = self.factor(choice).outs.get(value.index)
                    if isinstance(axis, int) and cost.held < self._extents.bytes(value):
                        self.sources[value, axis], self._costs[value, axis] = choice, cost

    def _settle(self, root: Node, seen: set[Choice]) -> None:
        """Holds what the root's best choice needs whole; or all its inputs, if it has none."""
        choices = self.choices(root)
        if not (choices and self._is_worth(choices[0][0])):
            self.values.difference_update(root.inputs)
            return
        for choice in self.closure(choices[0][0], seen):
            ins, inputs = self.factor(choice).ins, enumerate(choice[0].inputs)
            self.values -= {x for i, x in inputs if (x, ins.get(i)) not in self.sources}

    def _is_worth(self, choice: Choice) -> bool:
        node, outs, size_of = choice[0], self.factor(choice).outs, self._extents.bytes
        results = [
            size_of(value) * (_WORTH_JOINING if isinstance(outs.get(value.index), int) else 1)
            for value in node.outputs
            if value not in self.values
        ]
        return max(size_of(x) for x in node.inputs if x in self.values) > sum(results)


def _is_plain(value: Value) -> bool:
    return value.dims is not None and value.dtype not in (tf.resource, tf.string, tf.variant)
