"""Copies a part of a schedule into a graph of its own, which has the shapes of one tile of rows.

There a row is an axis of size 1, so its tokens can be followed through `reshape([-1, width])`.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.compiler.emit.ops import ON_TILES
from tf_accum.compiler.graph import (
    AFTER,
    LOAD,
    SAVED,
    SHRUNK,
    SIZES,
    STORE,
    Graph,
    Node,
    Value,
    is_on_demand,
    receipt_for,
)
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.factor import Layout
from tf_accum.compiler.schedule.schedule import Loop, Nest, Schedule
from tf_accum.compiler.schedule.tiling import Cut, Origin, Tiling


def of_whole_nodes(nodes: Sequence[Node], outputs: Sequence[Value], extents: Extents) -> Nest:
    return _Copy(Tiling(), extents).nest(nodes, outputs)


def of_loop(
    loop: Loop, tiling: Tiling, extents: Extents, share: float, sunk: Collection[Node]
) -> Nest:
    """Its work on a tile that has that `share` of the rows.

    Args:
        sunk: Whole nodes that are to run in each tile, if it needs them.
    """
    copy, length = _Copy(tiling, extents, loop, share), loop.axis.length
    count = round(share * extents.number(length))
    if not (isinstance(length, int) and loop.axis.is_of_batch and not tiling.guards_of(loop.axis)):
        copy.rows = Symbol(is_of_tile=True, is_unit=loop.axis.is_of_batch)
        extents.assume(copy.rows, count)
    made = {value for node in loop.nodes for value in node.outputs}
    outputs = [value for value in dict.fromkeys([*loop.exits, *loop.kept]) if value in made]
    return copy.nest([*sorted(sunk, key=lambda each: each.place), *loop.nodes], outputs)


def pass_in_pieces(nest: Nest, values: Collection[Value]) -> None:
    """Has it take and give those as receipts. A sweep can then leave them on the shelf."""
    graph, nodes, loads = nest.schedule.graph, list[Node](), dict[Value, Node]()
    for place, (value, _) in enumerate(nest.inputs):
        if value in values:
            own, graph.inputs[place] = graph.inputs[place], receipt_for(value)
            loads[own] = Node(LOAD, value.node.op, [graph.inputs[place]], value.node.owner)
            own.node, own.index, loads[own].outputs = loads[own], 0, [own]
    for node in graph.nodes:
        nodes += [*(loads.pop(x) for x in node.inputs if x in loads), node]
    for place, (value, own) in enumerate(zip(nest.outputs, graph.outputs, strict=True)):
        if value in values:
            store = Node(STORE, value.node.op, [own], value.node.owner)
            store.outputs = [receipt_for(value, store)]
            nodes.insert(nodes.index(own.node) + 1 if own.node in nodes else len(nodes), store)
            graph.outputs[place] = store.outputs[0]
    graph.nodes = [*loads.values(), *nodes]
    graph.prune()
    nest.schedule.steps = list(graph.nodes)


def _is_proven_check(node: Node) -> bool:
    if node.kind != "EnsureShape" or node.after or (shape := node.inputs[0].dims) is None:
        return False
    known = tf.TensorShape(dims.static_shape(shape))
    return known.is_subtype_of(tf.TensorShape(node.attr("shape")))


@dataclasses.dataclass
class _Copy:
    tiling: Tiling
    extents: Extents
    loop: Loop | None = None
    share: float = 1
    rows: Symbol | None = None

    def nest(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Nest:
        self._nodes, self._made = list[Node](), dict[Value, Value]()
        self._inputs: dict[tuple[Value, Layout | None], Value] = {}
        self._opaque: dict[Dim, Dim] = {}
        twins: dict[Node, Node] = {}
        for node in nodes:
            # A nest has an order of its own, and packs nothing.
            if node.kind in (AFTER, SAVED) or _is_proven_check(node):
                self._made[node.outputs[0]] = self._input_of(node, 0)
            elif not is_on_demand(node):
                twins[node] = self._add(node, [twins[x] for x in node.after if x in twins])
        graph = Graph(list(self._inputs.values()), self._nodes, [self._made[x] for x in outputs])
        graph.prune()
        schedule = Schedule(graph, Tiling(), list(graph.nodes))
        return Nest(schedule, list(nodes), list(self._inputs), list(outputs), self.rows)

    def _add(self, node: Node, after: list[Node]) -> Node:
        cut = self.tiling.cuts.get(node)
        twin = node.copy([self._input_of(node, i) for i in range(len(node.inputs))], after)
        if cut and (cut.bodies or (cut.factor.is_tiled and node.kind in ON_TILES)):
            twin.origin = Origin(node, cut, self.share)
        for value, own in zip(node.outputs, twin.outputs, strict=True):
            self._made[value] = self._shrink(own, self.tiling.layout_of(value))
        self._nodes.append(twin)
        return twin

    def _input_of(self, node: Node, place: int) -> Value:
        cut = self.tiling.cuts.get(node)
        if cut and place in cut.factor.sizes:
            return self._shape(node, cut, place)
        return self._taken(node, place, cut.factor.ins.get(place) if cut else None)

    def _taken(self, node: Node, place: int, layout: Layout | None) -> Value:
        value, is_cut = node.inputs[place], isinstance(layout, int)
        if is_on_demand(value.node) and not is_cut and value not in self._made:
            self._nodes.append(value.node.copy([]))
            self._made[value] = self._nodes[-1].outputs[0]
        is_whole = value not in self.tiling.spreads and not is_cut
        if value in self._made and (is_whole or self.tiling.flows(node, place)):
            return self._made[value]
        if (value, layout) not in self._inputs:
            own = dataclasses.replace(value, node=None, users=[])
            self._inputs[value, layout] = self._shrink(own, layout)
        return self._inputs[value, layout]

    def _shape(self, node: Node, cut: Cut, place: int) -> Value:
        """An input that spells a shape, with one entry cut to the tile."""
        value, entry = node.inputs[place], cut.factor.sizes[place]
        contents = None if value.contents is None else value.contents.copy()
        if contents is not None and contents.flat[entry] not in (-1, None):
            contents.flat[entry] = self._on_tile(contents.flat[entry])
        if contents is not None and all(map(dims.follows_from_inputs, np.ravel(contents))):
            shape = Node(SIZES, node.op, [], node.owner, payload=contents)
        else:
            given, origin = [self._taken(node, place, None)], Origin(node, cut, self.share)
            shape = Node(SHRUNK, node.op, given, node.owner, payload=(value, entry), origin=origin)
        own = dataclasses.replace(value, node=shape, index=0, contents=contents, users=[])
        shape.outputs = [own]
        self._nodes.append(shape)
        return own

    def _shrink(self, value: Value, layout: Any) -> Value:
        if isinstance(layout, int) and value.dims and layout < len(value.dims):
            size, value.contents = self._on_tile(value.dims[layout]), None
            value.dims = (*value.dims[:layout], size, *value.dims[layout + 1 :])
        return value

    def _on_tile(self, size: Dim) -> Dim:
        assert self.loop is not None
        length, number = self.loop.axis.length, self.extents.number
        alike = (
            x.dim for x in dims.symbols_in(size) if dims.multiple_of(x.dim, length) is not None
        )
        for rows in (length, *alike, number(length)):
            if number(rows) == number(length) and dims.is_whole(rest := dims.over(size, rows)):
                return dims.times(rest, self.rows.dim if self.rows else 1)  # type: ignore[arg-type]
        if size not in self._opaque:
            self._opaque[size] = (symbol := Symbol()).dim
            self.extents.assume(symbol, round(number(size) * self.share))
        return self._opaque[size]
