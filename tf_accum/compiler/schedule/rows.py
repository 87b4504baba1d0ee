"""Chooses the axes to cut along: the rows of the batch, and any new rows that come from them."""

from collections.abc import Iterable

from tf_accum.compiler.graph import MARKER, ROW_WISE, Graph, Node, Value
from tf_accum.compiler.rules import dims, movement
from tf_accum.compiler.rules.dims import Dim
from tf_accum.compiler.rules.factor import REDUCED
from tf_accum.compiler.schedule import legality
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.propagation import PossibleCuts, Propagation
from tf_accum.compiler.schedule.tiling import Axis, Spread, Tiling

_VIEWS = frozenset({"ExpandDims", "Reshape", "Squeeze"})


def cut_rows(
    graph: Graph, parts: int, size: int, options: PossibleCuts, whole: Iterable[Node] = ()
) -> Tiling:
    """The first `parts` inputs are the batch. An axis of no more than `size` is left whole."""
    excluded = set(whole)
    while True:
        tiling = _Rows(graph, size, options, excluded).cut(graph.inputs[:parts])
        count = len(excluded)
        while offenders := legality.offenders(graph, tiling):
            excluded |= offenders
            for node in offenders:
                tiling.remove(node)
        if len(excluded) == count:
            return tiling


class _Rows:
    def __init__(self, graph: Graph, size: int, options: PossibleCuts, excluded: set[Node]) -> None:
        self._graph, self._size, self._options = graph, size, options
        self._axes: list[Axis] = []
        self._propagation = Propagation(graph, options, excluded)
        self._propagation.on_whole = self._after_whole

    def cut(self, parts: list[Value]) -> Tiling:
        propagation = self._propagation
        for part in parts:
            if axis := self._axis_for(part):
                axis.is_of_batch, propagation.offers[part] = True, Spread(axis, 0)
        propagation.run()
        # A generator's noise has rows, though it does not come from the batch.
        draws = [x for x in self._graph.nodes if "Random" in x.kind or "TruncatedNormal" in x.kind]
        draws = [x for x in draws if x not in propagation.tiling.cuts and x.outputs[0].dims]
        count = len(propagation.offers)
        for node in draws:
            if axis := self._known_axis(node.outputs[0].dims[0]):
                propagation.offers[node.outputs[0]] = Spread(axis, 0)
        if len(propagation.offers) > count:
            propagation.run()
        return propagation.tiling

    def _after_whole(self, node: Node, held: dict[int, Spread]) -> None:
        """The results of an op that needs all rows can be cut again."""
        offers = self._propagation.offers
        if node.kind == MARKER or any(each in offers for each in node.outputs):
            return
        for factor in self._options.factors(node):
            for place, (axis, layout) in held.items():
                if factor.ins.get(place) == layout and not factor.is_separable:
                    for i, own in factor.outs.items():
                        if isinstance(own, int) and node.outputs[i].dims:
                            offers[node.outputs[i]] = Spread(axis, own)
                    return
        for value in node.outputs:
            if value.users and (new := self._axis_for(value)):
                offers[value] = Spread(new, 0)

    def _known_axis(self, length: Dim) -> Axis | None:
        def is_equal(axis: Axis) -> bool:
            guards = dims.multiple_of(length, axis.length)
            homes = [x.value.node for guard in guards or () for x in dims.symbols_in(guard)]
            is_ready = guards is not None and all(not x or x.place <= axis.start for x in homes)
            return is_ready and dims.are_expected_equal(length, axis.length)

        return next(filter(is_equal, self._axes), None)

    def _axis_for(self, value: Value) -> Axis | None:
        if not value.dims or not value.dtype.is_numpy_compatible:
            return None
        length = value.dims[0]
        if isinstance(length, int) and length <= self._size:
            return None
        if (axis := self._known_axis(length)) is None:
            self._axes.append(
                axis := Axis(length, None if dims.follows_from_inputs(length) else value)
            )
        return axis


def drop_idle_cuts(graph: Graph, tiling: Tiling) -> None:
    """Those that save nothing, since all that they take and give is held whole anyway."""
    busy = {cut.axis for node, cut in tiling.cuts.items() if is_costly(node)}
    for node, cut in list(tiling.cuts.items()):
        if not (cut.axis.is_of_batch or cut.axis in busy):
            tiling.remove(node)
    woven = legality.interleaved(graph, tiling)
    for node in reversed(graph.nodes):
        if node not in tiling.cuts or node.bodies or node.kind in (ROW_WISE, *movement.DRAWS):
            continue
        if any(tiling.flows(*user) for value in node.outputs for user in value.users):
            continue
        if any(x.kind in (MARKER, "ConcatV2") for value in node.outputs for x, _ in value.users):
            continue  # The slices of a sparse gradient can go to a window tile by tile.
        inputs = tiling.flowing_into(node)
        is_joined = all(isinstance(tiling.layout_of(each), int) for each in node.outputs)
        is_plain = all(
            each.dtype.is_numpy_compatible and each.dims and tiling.layout_of(each) not in REDUCED
            for each in inputs
        )
        is_idle = not inputs or (node.kind in _VIEWS and is_plain and woven.isdisjoint(inputs))
        if node.outputs and is_joined and is_idle:
            tiling.remove(node)
