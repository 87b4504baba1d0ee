"""Puts the nodes in order of the loops that they must wait for.

A node's level counts those. At each level the whole nodes run first, and then one loop for each
axis. What leaves a loop, summed or joined, can be used from the next level on.
"""

import collections
import dataclasses
from collections.abc import Collection

import tensorflow as tf

from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import MARKER, Graph, Node, Value, within
from tf_accum.compiler.rules import partial_sums
from tf_accum.compiler.rules.factor import Combine, Factor
from tf_accum.compiler.schedule import legality
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.tiling import Axis, Cut, Tiling

_NEVER = 1 << 30


class Levels:
    """It adds a few cuts to the tiling, for ops that are better off inside a loop.

    Attributes:
        of: The level of each node. A cut node that is no `root` runs wherever it is needed.
        exits: The values that leave a loop.
        roots: The cut nodes that must run at their level: for those, or for an effect.
        deadlines: For a cut node that reads a variable, the level from which that has changed.
    """

    def __init__(self, graph: Graph, tiling: Tiling, together: Collection[Node] = ()) -> None:
        """The nodes in `together` get one level."""
        self._graph, self._tiling = graph, tiling
        self._order = order_of_effects(graph)
        axes = dict.fromkeys(cut.axis for cut in tiling.cuts.values())
        self._measured = {axis: tiling.measured_by(axis) for axis in axes}
        self._take_in_lists()
        self.of: dict[Node, int] = {}
        self._assign({}, takes_in=True)
        self._find_exits()
        self._assign(floors := self._postponed())
        if together:
            self._assign(floors | dict.fromkeys(together, max(self.of[x] for x in together)))
        self._add_up_within_loops()
        self._find_exits()
        self._pin_reads()

    def _waits(self, node: Node) -> list[tuple[Node, int]]:
        """The nodes that come before it, each with whether its loop must have ended."""
        tiling, cut = self._tiling, self._tiling.cuts.get(node)
        found = [
            (value.node, value.node in tiling.cuts and not tiling.flows(node, place))
            for place, value in enumerate(node.inputs)
            if value.node
        ]
        for other in self._order.get(node, ()):
            theirs = tiling.cuts.get(other)
            found.append((other, bool(theirs and not (cut and cut.axis is theirs.axis))))
        measured = self._measured[cut.axis] if cut else ()
        return found + [(value.node, value.node in tiling.cuts) for value in measured]  # type: ignore[return-value]

    def _assign(self, floors: dict[Node, int], *, takes_in: bool = False) -> None:
        feeding = self._feeding_loops() if takes_in else set()
        for node in self._graph.nodes:
            level = max((self.of[x] + waits for x, waits in self._waits(node)), default=0)
            self.of[node] = max(level, floors.get(node, 0))
            if node in feeding:
                self._take_in_sizes(node)

    def _feeding_loops(self) -> set[Node]:
        """The plain whole nodes that lead to a cut one."""
        found, cuts = set[Node](), self._tiling.cuts
        for node in reversed(self._graph.nodes):
            is_plain = node not in cuts and not node.effect and not node.bodies
            users = (user for value in node.outputs for user, _ in value.users)
            if is_plain and any(user in cuts or user in found for user in users):
                found.add(node)
        return found

    def _take_in_sizes(self, node: Node) -> None:
        """Arithmetic on a shape that is read off a tile need not wait for the loop to end."""
        tiling = self._tiling
        spreads = [tiling.spreads[each] for each in node.inputs if each in tiling.spreads]
        axis = next((each.axis for each in spreads if each.layout == Combine.SAME), None)
        if (
            axis is None
            or node.place <= axis.start
            or any(x.dtype == tf.variant for x in node.outputs)
        ):
            return
        tiling.add(node, repeated(node, axis))
        level = max(self.of[each] + waits for each, waits in self._waits(node))
        if level < self.of[node]:
            self.of[node] = level
        else:
            tiling.remove(node)

    def _take_in_lists(self) -> None:
        """XLA cannot be handed a list, so one that only a loop uses is made within it."""
        cuts = self._tiling.cuts
        for node in reversed(self._graph.nodes):
            is_list = [each.dtype for each in node.outputs] == [tf.variant]
            if is_list and node not in cuts and not node.effect and not node.bodies:
                axes = {cuts[x].axis if x in cuts else None for x, _ in node.outputs[0].users}
                if len(axes) == 1 and (axis := axes.pop()) and node.place > axis.start:
                    self._tiling.add(node, repeated(node, axis))

    def _find_exits(self) -> None:
        graph, tiling = self._graph, self._tiling
        measured = {value for values in self._measured.values() for value in values}
        self.exits = [
            value
            for node in graph.nodes
            for value in node.outputs
            if value in tiling.spreads
            and (value in measured or legality.is_needed_whole(value, graph, tiling))
        ]
        checks = [node for node in tiling.cuts if node.effect == Effect.CHECKS]
        self.roots = dict.fromkeys([*(value.node for value in self.exits), *checks])

    def _postponed(self) -> dict[Node, int]:
        """Later levels for the roots that can wait for a loop which computes their inputs anyway.

        A metric could be summed before a masked loss's divisor is known, for example, but that
        would take a forward pass of its own.
        """
        nodes, tiling = self._graph.nodes, self._tiling
        last = max((self.of[node] for node in tiling.cuts), default=0)
        latest = {node: last + (node not in tiling.cuts) for node in nodes}
        needed_at = dict.fromkeys(tiling.cuts, _NEVER)
        for node in reversed(nodes):
            for other, waits in self._waits(node):
                latest[other] = min(latest[other], latest[node] - waits)
            if node in self.roots and latest[node] == self.of[node]:
                needed_at[node] = min(needed_at[node], self.of[node])
            for value in tiling.flowing_into(node):
                needed_at[value.node] = min(needed_at[value.node], needed_at[node])
        best: dict[Node, int] = {}
        for node in filter(tiling.cuts.__contains__, nodes):
            sources = [value.node for value in tiling.flowing_into(node)]
            own = [needed_at[x] for x in [node, *sources] if is_costly(node)]
            best[node] = max([0, *(x for x in own if x != _NEVER), *(best[x] for x in sources)])
        return {node: min(best[node], latest[node]) for node in self.roots}

    def _add_up_within_loops(self) -> None:
        """A weight that is used many times then needs one running sum, and not one for each use."""
        nodes, tiling = list[Node](), self._tiling
        for node in self._graph.nodes:
            is_even = node.kind == "AddV2" and node.inputs[0].dims == node.inputs[1].dims
            if (node.kind == "AddN" or is_even) and node not in tiling.cuts and not node.after:
                chains = collections.defaultdict(list)
                for value in node.inputs:
                    if chain := self._chain_from_sum(value):
                        source = chain[-1].node
                        chains[tiling.cuts[source].axis, self.of[source]].append(chain)
                for (axis, level), found in chains.items():
                    if len(found) > 1:
                        nodes.append(self._sum_of(node, found, axis, level))
            nodes.append(node)
        self._graph.nodes = nodes
        self._graph.prune()

    def _chain_from_sum(self, value: Value) -> list[Value]:
        """From a value back through linear ops to a loop's sum, if nothing else uses them."""
        chain = [value]
        while len(value.users) == 1 and value.node and value not in self._graph.outputs:
            if value in self._tiling.spreads:
                return chain if self._tiling.layout_of(value) == Combine.SUM else []
            node = value.node
            is_plain = node.kind in ("Cast", "Reshape", "Transpose") and not node.after
            if not (is_plain and partial_sums.factor_of(node, [0])):
                break
            if any(each.node and each.node.inputs for each in node.inputs[1:]):
                break
            chain.append(value := node.inputs[0])
        return []

    def _sum_of(self, node: Node, chains: list[list[Value]], axis: Axis, level: int) -> Node:
        terms, result = [chain[0] for chain in chains], node.outputs[0]
        total = Node("AddN", node.op, terms, node.owner)
        total.outputs = [dataclasses.replace(result, node=total, users=[(node, 0)], key=None)]
        node.kind = "AddN"
        node.inputs = [total.outputs[0], *(each for each in node.inputs if each not in terms)]
        for each in [*(value.node for chain in chains for value in chain[:-1]), total]:
            places = range(len(terms) if each is total else 1)
            factor = Factor(dict.fromkeys(places, Combine.SUM), {0: Combine.SUM})
            self._tiling.add(each, Cut(axis, factor))
            self.of[each] = level
        if len(node.inputs) == 1 and len(result.users) == 1:  # It may be a term of the next sum.
            self._tiling.add(node, Cut(axis, Factor({0: Combine.SUM}, {0: Combine.SUM})))
            self.of[node] = level
        return total

    def _pin_reads(self) -> None:
        """A node that is needed after its variable has changed must run before, and be kept."""
        cuts, self.deadlines = self._tiling.cuts, dict[Node, int]()
        for writer, earlier in self._order.items():
            for node in earlier:
                if node in cuts and writer.effect > Effect.CHECKS:
                    self.deadlines[node] = min(self.deadlines.get(node, _NEVER), self.of[writer])
        needed_until = {node: self.of[node] if node in self.roots else 0 for node in cuts}
        for node in reversed(self._graph.nodes):
            for value in self._tiling.flowing_into(node):
                needed_until[value.node] = max(needed_until[value.node], needed_until[node])
        self.roots.update(
            (x, None) for x, level in self.deadlines.items() if needed_until[x] >= level
        )


def repeated(node: Node, axis: Axis) -> Cut:
    """Every tile runs the whole node."""
    return Cut(axis, Factor({}, dict.fromkeys(range(len(node.outputs)), Combine.SAME)))


def order_of_effects(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, the earlier ones that it must follow though it takes no tensor from them.

    The users of a resource keep their order, except that reads need none among themselves. So do
    the markers, which all replicas must reach alike, and the calls to Python.
    """
    order = {node: list(node.after) for node in graph.nodes}
    writers: dict[object, Node] = {}
    readers: dict[object, list[Node]] = collections.defaultdict(list)
    barrier: Node | None = None
    for node in filter(lambda each: each.effect, graph.nodes):
        keys: list[object] = [each for each in node.inputs if each.dtype == tf.resource]
        markers = [each.payload for each in within([node]) if each.kind == MARKER]
        # A handle that an op has chosen may be any of them.
        is_barrier = any(x.dtype == tf.resource and x.node and x.node.inputs for x in node.inputs)
        is_barrier |= any(each.uses_variables for each in markers)
        if (keys or is_barrier) and barrier:
            order[node].append(barrier)
        if is_barrier:
            keys, barrier = [*keys, *writers, *readers], node
        keys += [MARKER] * bool(markers) + [Effect.CALLS_OUT] * (node.effect == Effect.CALLS_OUT)
        for key in dict.fromkeys(keys):
            order[node] += [writers[key]] if key in writers else []
            if node.effect > Effect.CHECKS or is_barrier:
                order[node] += readers.pop(key, [])
                writers[key] = node
            else:
                readers[key].append(node)
    return {node: list(dict.fromkeys(earlier)) for node, earlier in order.items() if earlier}
