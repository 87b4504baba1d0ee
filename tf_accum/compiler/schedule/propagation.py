"""Spreads a cut through a graph: forward from the batch, and back to whatever feeds a cut op.

A loop or a branch is cut if its bodies can run on a tile from end to end.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping

import tensorflow as tf

from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import IF, ROW_WISE, WHILE, Graph, Node, Value
from tf_accum.compiler.rules import dims, movement, partial_sums
from tf_accum.compiler.rules.dims import Dim
from tf_accum.compiler.rules.factor import REDUCED, Combine, Factor, Layout
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule import legality
from tf_accum.compiler.schedule.costs import size_of
from tf_accum.compiler.schedule.tiling import Axis, Cut, Spread, Tiling


@dataclasses.dataclass
class PossibleCuts:
    """The cuts that the nodes of a graph and of its bodies allow.

    Attributes:
        for_xla: Whether XLA compiles the tiles.
    """

    for_xla: bool = False
    _factors: dict[Node, list[Factor]] = dataclasses.field(default_factory=dict)
    _functions: dict[tuple, Cut | None] = dataclasses.field(default_factory=dict)

    def factors(self, node: Node) -> list[Factor]:
        if node not in self._factors:
            self._factors[node] = factors_of(node)
        return self._factors[node]

    def cut(self, node: Node, axis: Axis, factor: Factor) -> Cut | None:
        """None unless every size along the factor is shown to be a multiple of the axis's."""
        if not self.allows(node, factor):
            return None
        if node.kind in movement.DRAWS and movement.runs_before(node, factor.outs[0]) != 1:
            return None
        guards: set[Dim] = set()
        for size in sizes_along(node, factor):
            if (found := dims.multiple_of(size, axis.length)) is None:
                return None
            guards |= found
        homes = [symbol.value.node for guard in guards for symbol in dims.symbols_in(guard)]
        if any(home and home.place > axis.start for home in homes):
            return None
        return Cut(axis, factor, frozenset(guards))

    def allows(self, node: Node, factor: Factor) -> bool:
        """Whether tiles along that factor are right, and save memory, whatever their sizes."""
        is_used = any(x.users for i, x in enumerate(node.outputs) if i not in factor.outs)
        if is_used or not factor.is_separable:
            return False
        if node.kind in movement.SCATTERING and factor.outs[0] in REDUCED:
            return size_of(node.outputs[0]) < size_of(node.inputs[node.kind == "ScatterNd"])
        # XLA makes normal numbers from pairs that lie far apart, so only a whole draw is exact.
        return not (self.for_xla and node.kind in movement.DRAWS and "Normal" in node.kind)

    def through(self, node: Node, axis: Axis, given: Mapping[int, Layout]) -> Cut | None:
        """The cut of a call, a branch or a loop, some of whose inputs have these layouts."""
        key = node, axis, tuple(given.items())
        if key not in self._functions:
            self._functions[key] = _Bodies(node, axis, self).cut(given)
        return self._functions[key]


def sizes_along(node: Node, factor: Factor) -> Iterable[Dim]:
    if node.kind == "FakeParam":
        return
    pairs = [(node.inputs[i], layout) for i, layout in factor.ins.items()]
    pairs += [(node.outputs[i], layout) for i, layout in factor.outs.items()]
    for value, layout in pairs:
        if isinstance(layout, int) and value.dims is not None:
            yield value.dims[layout]
    if node.kind == "Tile" and factor.sizes:
        yield node.inputs[1].contents[factor.sizes[1]]


class Propagation:
    """For one graph.

    Attributes:
        offers: Whole tensors that are worth cutting, such as the parts of the batch.
        wanted: The layouts that are asked of a body's outputs.
        on_whole: Is told of each node that takes a cut tensor and cannot be cut itself.
    """

    def __init__(
        self,
        graph: Graph,
        options: PossibleCuts,
        excluded: Container[Node] = (),
        is_body: bool = False,
    ) -> None:
        self.tiling = Tiling()
        self.offers: dict[Value, Spread] = {}
        self.wanted: dict[Value, Spread] = {}
        self.on_whole: Callable[[Node, dict[int, Spread]], None] = lambda *_: None
        self._graph, self._options, self._excluded = graph, options, excluded
        self._is_body = is_body

    def run(self) -> None:
        count = None
        while count != (count := len(self.tiling.spreads) + len(self.tiling.cuts)):
            for node in self._graph.nodes:
                if node not in self.tiling.cuts:
                    self._forward(node)
            for node in reversed(self._graph.nodes):
                if node not in self.tiling.cuts and not node.bodies:
                    self._backward(node)
            for value in self._graph.inputs if self._is_body else ():
                if value not in self.tiling.spreads and (spread := self._asked_of(value)):
                    self.tiling.spreads[value] = spread

    def _may_cut(self, node: Node, axis: Axis) -> bool:
        is_late_enough = self._is_body or node.place > axis.start
        return is_late_enough and node.effect <= Effect.CHECKS and node not in self._excluded

    def _forward(self, node: Node) -> None:
        spreads, offers = self.tiling.spreads, self.offers
        found = {
            i: each for i, x in enumerate(node.inputs) if (each := spreads.get(x, offers.get(x)))
        }
        held = {i: x for i, x in found.items() if x.layout not in (*REDUCED, Combine.SAME)}
        cuts = [self._on_partial_results(node, found)] if len(held) < len(found) else []
        for axis in dict.fromkeys(each.axis for each in held.values()):
            if self._may_cut(node, axis) and not any(cuts[:1] * (len(held) < len(found))):
                own = {i: each.layout for i, each in held.items() if each.axis is axis}
                cuts += self._matching(node, axis, own)

        def merit(cut: Cut) -> tuple[float, int]:
            """It should suit the largest inputs, and leave the result cut along an early axis."""
            suited = [i for i, x in found.items() if x == (cut.axis, cut.factor.ins.get(i))]
            axes = [each for each in cut.factor.outs.values() if isinstance(each, int)]
            return sum(size_of(node.inputs[i]) for i in suited), -min(axes, default=99)

        if best := max(filter(None, cuts), key=merit, default=None):
            self.tiling.add(node, best)
        elif held:
            self.on_whole(node, held)

    def _matching(self, node: Node, axis: Axis, given: dict[int, Layout]) -> list[Cut | None]:
        if node.bodies:
            return [self._options.through(node, axis, given)]
        factors = [_declared(node)] if node.kind == ROW_WISE else self._options.factors(node)
        suited = (x for x in factors if any(x.ins.get(i) == each for i, each in given.items()))
        return [self._options.cut(node, axis, factor) for factor in suited]

    def _on_partial_results(self, node: Node, found: dict[int, Spread]) -> Cut | None:
        """An assertion holds if it does for each tile. In a body, sums go on through linear ops."""
        axis = next(iter(found.values())).axis
        if not self._may_cut(node, axis) or any(each.axis is not axis for each in found.values()):
            return None
        layouts = {i: each.layout for i, each in found.items() if each.layout != Combine.SAME}
        is_assertion = node.kind == "Assert" or (node.kind == IF and "AssertGuard" in node.op.name)
        if is_assertion and layouts.get(0) == Combine.ALL:
            return Cut(axis, Factor(layouts, dict.fromkeys(range(len(node.outputs)), Combine.SAME)))
        if self._is_body and set(layouts.values()) == {Combine.SUM}:
            return (factor := partial_sums.factor_of(node, list(layouts))) and Cut(axis, factor)
        return None

    def _backward(self, node: Node) -> None:
        asked = {i: each for i, x in enumerate(node.outputs) if (each := self._asked_of(x))}
        if not asked or not self._may_cut(node, axis := next(iter(asked.values())).axis):
            return
        if any(isinstance(self.tiling.layout_of(each), int) for each in node.inputs):
            return
        used = {i for i, value in enumerate(node.outputs) if value.users or value in self.wanted}
        for factor in [_declared(node)] if node.kind == ROW_WISE else self._options.factors(node):
            is_as_asked = all(each == (axis, factor.outs.get(i)) for i, each in asked.items())
            others = [factor.outs.get(i) for i in used - asked.keys()]
            suits = is_as_asked and (node.kind == ROW_WISE or not others)
            if suits and (cut := self._options.cut(node, axis, factor)):
                self.tiling.add(node, cut)
                return

    def _asked_of(self, value: Value) -> Spread | None:
        """The spread that some user wants of a whole tensor, if all of them could take it."""
        asked, others = {self.wanted[value]} if value in self.wanted else set(), []
        for node, place in value.users:
            if cut := self.tiling.cuts.get(node):
                asked.add(Spread(cut.axis, cut.factor.ins.get(place)))  # type: ignore[arg-type]
            else:
                others.append((node, place))
        if len(asked) != 1 or not isinstance((spread := asked.pop()).layout, int):
            return None
        for node, place in others:
            given: dict[int, Layout] = {place: spread.layout}
            if not (
                self._may_cut(node, spread.axis) and any(self._matching(node, spread.axis, given))
            ):
                return None
        return spread


def _declared(node: Node) -> Factor:
    inputs, results, _ = node.payload
    outs = {i: 0 if i < results else Combine.SUM for i in range(len(node.outputs))}
    return Factor(dict.fromkeys(range(inputs), 0), outs)  # type: ignore[arg-type]


class _Bodies:
    """Finds layouts for a node's inputs and outputs on which all of its bodies agree."""

    def __init__(self, node: Node, axis: Axis, options: PossibleCuts) -> None:
        self._node, self._axis, self._options = node, axis, options
        self._skipped = len(node.inputs) - len(node.arguments)
        self._bodies = node.bodies[node.kind == WHILE :]

    def cut(self, given: Mapping[int, Layout]) -> Cut | None:
        node = self._node
        if any(place < self._skipped for place in given):
            return None
        ins = {place - self._skipped: layout for place, layout in given.items()}
        outs: dict[int, Layout] = {}
        count = None
        while count != (count := len(ins) + len(outs)):
            tilings = [self._propagate(body, ins, outs) for body in self._bodies]
            for body, tiling in zip(self._bodies, tilings, strict=True):
                for layouts, values in ((ins, body.inputs), (outs, body.outputs)):
                    for place, value in enumerate(values):
                        if tiling.layout_of(value) not in (None, Combine.SAME):
                            layouts.setdefault(place, tiling.spreads[value].layout)
            if node.kind == WHILE:
                ins = outs = outs | ins
        pairs = list(zip(self._bodies, tilings, strict=True))
        if not all(legality.runs_on_a_tile(*pair, ins, outs) for pair in pairs):
            return None
        if node.kind == WHILE:
            if not self._can_loop(ins):
                return None
            tilings.insert(0, Tiling())
            outs = {place: layout for place, layout in outs.items() if place in node.carried}
            ins = {place: layout for place, layout in ins.items() if layout != Combine.SUM}
        factor = Factor(
            {place + self._skipped: layout for place, layout in ins.items()},
            dict.fromkeys(range(len(node.outputs)), Combine.SAME) | outs,
        )
        if (own := self._options.cut(node, self._axis, factor)) is None:
            return None
        inner = (cut.guards for tiling in tilings for cut in tiling.cuts.values())
        return Cut(self._axis, factor, own.guards.union(*inner), tilings)

    def _propagate(self, body: Graph, ins: dict[int, Layout], outs: dict[int, Layout]) -> Tiling:
        inner = Propagation(body, self._options, is_body=True)
        inner.tiling.spreads = {body.inputs[i]: Spread(self._axis, x) for i, x in ins.items()}
        inner.wanted = {body.outputs[i]: Spread(self._axis, x) for i, x in outs.items()}
        inner.run()
        return inner.tiling

    def _can_loop(self, layouts: dict[int, Layout]) -> bool:
        """All tiles must take as many turns, and a sum that each begins anew must begin at 0."""
        condition = self._node.bodies[0]
        for place, layout in layouts.items():
            value = condition.inputs[place]
            if value.users or value in condition.outputs:
                return False
            is_sum = layout == Combine.SUM and value.dtype != tf.variant
            if layout in REDUCED and not (
                is_sum and partial_sums.is_zero(self._node.inputs[place])
            ):
                return False
        return True
