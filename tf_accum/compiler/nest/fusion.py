"""Puts each root in a loop, with the nodes that make its transient tensors.

Roots that need the same tiles share a loop if they can, as a head's loss, its metrics and its
gradients do. One that has to wait for that loop to end gets another, which makes the tiles again.
That is how attention's backward pass comes to recompute its scores.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Any

from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest.transient import Choice, Transients
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.factor import Combine, Factor
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.levels import order_of_effects, repeated
from tf_accum.compiler.schedule.propagation import sizes_along
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.schedule.tiling import Axis, Cut, Tiling

# In a choice: every tile runs the whole node, as for arithmetic on a shape that a tile has shown.
_REPEATED = -1
_MOST_LOOPS_TRIED = 3


@dataclasses.dataclass(eq=False)
class _Group:
    """A loop in the making. A set of groups is the sum of their `bit`s.

    Attributes:
        place: That of its first root.
        needs: The groups that must have ended before it begins.
    """

    bit: int
    place: int
    units: int = 0
    needs: int = 0
    choices: set[Choice] = dataclasses.field(default_factory=set)


def fuse(graph: Graph, extents: Extents, transients: Transients, small: float) -> Schedule:
    """Returns the schedule of a new graph. Its loops have yet to be given their sizes.

    Args:
        small: A node with no more bytes of results than this runs as soon as it can.
    """
    grouping = _Grouping(graph, transients)
    return _Builder(graph, extents, grouping).build(small)


class _Grouping:
    """Takes the roots in the order of the trace.

    Attributes:
        homes: For a node whose results are held: the group that makes them, and how.
    """

    def __init__(self, graph: Graph, transients: Transients) -> None:
        self.transients, self.order = transients, order_of_effects(graph)
        self.groups: list[_Group] = []
        self.homes: dict[Node, tuple[_Group, Choice]] = {}
        self._holders: dict[Choice, list[_Group]] = collections.defaultdict(list)
        # For each node, some groups that it waits for. It also waits for what those need.
        self._waits: dict[Node | None, int] = collections.defaultdict(int)
        for node in graph.nodes:
            if transients.is_root(node):
                self._place(node)
            else:
                for earlier in [*(x.node for x in node.inputs), *self.order.get(node, ())]:
                    self._waits[node] |= self._waits[earlier]

    def factor(self, choice: Choice) -> Factor:
        is_repeated = choice[1] == _REPEATED
        return (
            repeated(choice[0], Axis(1)).factor if is_repeated else self.transients.factor(choice)
        )

    def _place(self, root: Node) -> None:
        choices = [each for each in self.transients.choices(root) if not each[1].held]
        shared = collections.Counter[tuple[_Group, Choice, int]]()
        for choice, cost in choices:
            for each in self.transients.closure(choice, set()):
                for group in reversed(self._holders[each]):
                    if math.gcd(group.units, cost.units) == min(group.units, cost.units):
                        shared[group, choice, cost.units] += 1000 if is_costly(each[0]) else 1
        for (group, choice, units), _ in shared.most_common(_MOST_LOOPS_TRIED):
            if self._join(group, choice, units):
                return
        self.groups.append(_Group(1 << len(self.groups), root.place))
        self._join(self.groups[-1], choices[0][0], choices[0][1].units)

    def _join(self, group: _Group, root: Choice, units: int) -> bool:
        """False if the root needs something that exists only once the group has ended."""
        later = group.bit | sum(x.bit for x in self.groups if x.needs & group.bit)
        added, homes, needs, pending = set[Choice](), {root[0]: root}, 0, [root]
        while pending:
            if (choice := pending.pop()) in group.choices or choice in added:
                continue
            added.add(choice)
            node, ins = choice[0], self.factor(choice).ins
            for earlier in self.order.get(node, ()):
                needs |= self._waits[earlier]
            for place, value in enumerate(node.inputs):
                if value in self.transients.values:
                    pending.append(self.transients.sources[value, ins[place]])
                elif not self._waits[value.node] & later:
                    needs |= self._waits[value.node]
                elif found := self._within(group, value, ins.get(place), units):
                    pending.append(found)
                    if homes.setdefault(value.node, found) != found:
                        return False
                else:
                    return False
        if needs & later:
            return False
        group.choices |= added
        group.units = math.gcd(group.units, units)
        self._wait_for(group, needs)
        for choice in added:
            self._holders[choice].append(group)
        for node, choice in homes.items():
            self.homes[node], self._waits[node] = (group, choice), group.bit
        return True

    def _within(self, group: _Group, value: Value, layout: Any, units: int) -> Choice | None:
        """How the group can make a tile of a held value, such as a softmax's sum, on its way."""
        node, wanted = value.node, Combine.SAME if layout is None else layout
        if node in self.homes:
            home, choice = self.homes[node]
            is_as_wanted = self.factor(choice).outs.get(value.index) == wanted
            return choice if home is group and is_as_wanted else None
        if is_costly(node) or node.effect or node.bodies:
            return None
        for choice, cost in self.transients.choices(node):
            if self.factor(choice).outs.get(value.index) == wanted and cost.units % units == 0:
                return choice
        is_shape = all(each.contents is not None for each in node.outputs)
        return (node, _REPEATED) if layout is None and is_shape else None

    def _wait_for(self, group: _Group, needs: int) -> None:
        for other in self.groups:
            group.needs |= other.bit | other.needs if other.bit & needs else 0
        for other in self.groups:
            other.needs |= group.needs if other.needs & group.bit else 0


class _Builder:
    """Copies the nodes: a whole one once, and any other for each group that runs it."""

    def __init__(self, graph: Graph, extents: Extents, grouping: _Grouping) -> None:
        self._graph, self._extents, self._grouping = graph, extents, grouping
        self._transients, self._tiling = grouping.transients, Tiling()
        self._held: dict[Value, Value] = {value: value for value in graph.inputs}
        self._twins: dict[Node, Node] = {}

    def build(self, small: float) -> Schedule:
        steps = [
            self._loop(x) if isinstance(x, _Group) else self._whole(x)
            for x in self._in_order(small)
        ]
        nodes = [node for step in steps for node in getattr(step, "nodes", [step])]
        for place, node in enumerate(nodes):
            node.place = place
        graph = Graph(self._graph.inputs, nodes, [self._held[x] for x in self._graph.outputs])
        return Schedule(graph, self._tiling, steps)

    def _step_of(self, node: Node) -> Any:
        return self._grouping.homes[node][0] if node in self._grouping.homes else node

    def _earlier(self, nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            yield from self._grouping.order.get(node, ())
            yield from (x.node for x in node.inputs if x.node and x not in self._transients.values)

    def _in_order(self, small: float) -> Iterator[Any]:
        """As traced, but for what takes no memory to speak of, which TensorFlow runs at once."""
        transient, size_of = self._transients.values, self._extents.bytes
        ranks: dict[Any, tuple[bool, int]] = {x: (True, x.place) for x in self._grouping.groups}
        for node in self._graph.nodes:
            if transient.isdisjoint(node.inputs) and self._runs_whole(node):
                own = [x for x in node.outputs if buffers.shared_inputs(node, x) is None]
                ranks[node] = bool(node.bodies) or sum(map(size_of, own)) > small, node.place
        waits, followers = {}, collections.defaultdict(list)
        for step in ranks:
            nodes = [node for node, _ in step.choices] if isinstance(step, _Group) else [step]
            earlier = set(map(self._step_of, self._earlier(nodes))) - {step}
            waits[step] = len(earlier)
            for other in earlier:
                followers[other].append(step)
        ready = [(ranks[step], step) for step in ranks if not waits[step]]
        heapq.heapify(ready)
        while ready:
            yield (step := heapq.heappop(ready)[1])
            for other in followers[step]:
                waits[other] -= 1
                if not waits[other]:
                    heapq.heappush(ready, (ranks[other], other))

    def _runs_whole(self, node: Node) -> bool:
        is_made = self._transients.values.isdisjoint(node.outputs) or self._transients.gives(node)
        return is_made and node not in self._grouping.homes

    def _after(self, node: Node) -> list[Node]:
        return [self._twins[each] for each in node.after]

    def _whole(self, node: Node) -> Node:
        twin = self._twins[node] = node.copy(
            map(self._held.__getitem__, node.inputs), self._after(node)
        )
        self._held.update(zip(node.outputs, twin.outputs, strict=True))
        return twin

    def _loop(self, group: _Group) -> Loop:
        loop, twins = Loop(Axis(group.units, size=1), 0), dict[Choice, Node]()
        for choice in sorted(group.choices, key=lambda each: (each[0].place, each[1])):
            node, factor, inputs = choice[0], self._grouping.factor(choice), list[Value]()
            for place, value in enumerate(node.inputs):
                if value in self._transients.values:
                    source = twins[self._transients.sources[value, factor.ins[place]]]
                    inputs.append(source.outputs[value.index])
                else:
                    inputs.append(self._held[value])
            twins[choice] = twin = node.copy(inputs, self._after(node))
            self._tiling.add(twin, Cut(loop.axis, factor))
            if self._grouping.homes.get(node) == (group, choice):
                pairs = zip(node.outputs, twin.outputs, strict=True)
                own = {
                    x: y
                    for x, y in pairs
                    if x not in self._transients.values and x.index in factor.outs
                }
                self._held |= own
                loop.exits += own.values()
        loop.nodes = list(twins.values())
        self._measure(loop)
        return loop

    def _measure(self, loop: Loop) -> None:
        """Finds the axis's length, and what a graph that serves other lengths too must check."""
        axis, tiling, number = loop.axis, self._tiling, self._extents.number
        found = (x for node in loop.nodes for x in sizes_along(node, tiling.cuts[node].factor))
        sizes = list(dict.fromkeys(found))
        for value, layout in tiling.taken_by(loop.nodes):
            if isinstance(layout, int) and not dims.follows_from_inputs(value.dims[layout]):
                axis.homes.setdefault(value.dims[layout], (value, layout))
        units = math.gcd(*map(number, sizes))
        sizes = [x for x in sizes if x in axis.homes or dims.follows_from_inputs(x)]
        axis.length = next((each for each in sizes if number(each) == units), units)
        rest = (each for each in sizes if not dims.is_whole(dims.over(each, axis.length)))
        axis.multiples = {each: number(each) // units for each in rest}
