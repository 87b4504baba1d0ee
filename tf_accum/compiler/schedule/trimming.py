"""Has the main loop of a schedule leave out the padding at the end of each tile's rows.

Within that loop a *width* is the tile's own. What comes in from outside is truncated to match, and
what goes out is padded with zeros again. Scalars stay those of the whole batch, so a loss divides
as it would have. That is right only if the padding adds nothing to any sum, which no graph shows.
"""

import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import SIZES, Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.schedule import Loop, Schedule

_UNKNOWN = "has a size that does not follow from the number of tokens in a known way"


def trim(schedule: Schedule, parts: int) -> Cause | None:
    """Returns why it cannot, or None. The graph's first `parts` inputs are the batch."""
    padded = [x for x in schedule.graph.inputs[:parts] if any(map(dims.has_width, x.dims or ()))]
    loops = [
        loop
        for loop in schedule.loops
        if any(dims.are_expected_equal(x.dims[0], loop.axis.length) for x in padded)
    ]
    if not loops:
        return None
    loop = max(loops, key=lambda each: (each.is_a_pass, len(each.nodes)))
    offender = _Boundary(schedule, loop, parts, padded).offender()
    loop.is_small, loop.is_trimmed = False, offender is None
    return Cause(offender.owner, _UNKNOWN) if offender else None


def tokens_within(size: Dim, rows: Dim) -> Symbol | None:
    """The width, if an axis of that size runs over all tokens of all rows."""
    for symbol in dims.symbols_in(size):
        if symbol.width is symbol and dims.are_expected_equal(dims.over(size, symbol.dim), rows):
            return symbol
    return None


class _Boundary:
    """The values that enter and leave one loop."""

    def __init__(self, schedule: Schedule, loop: Loop, parts: int, padded: list[Value]) -> None:
        self._loop, self._tiling, graph = loop, schedule.tiling, schedule.graph
        self._from_batch = set(graph.inputs[:parts])
        self._from_widths = set(padded)
        for node in graph.nodes:
            for found in (self._from_batch, self._from_widths):
                found.update(() if found.isdisjoint(node.inputs) else node.outputs)
            if node.kind == SIZES and any(map(dims.has_width, node.payload.flat)):
                self._from_widths.update(node.outputs)

    def offender(self) -> Node | None:
        """Moves into the loop what each tile computes for its own width, such as `width - 1`."""
        loop, tiling = self._loop, self._tiling
        if shared := loop.fetched + loop.kept:
            return shared[0].node
        for value in loop.exits:
            if not self._can_pad(value, tiling.spreads[value].layout):
                return value.node
        nodes, pending = set(loop.nodes), list(loop.nodes)
        while pending:
            cut = tiling.cuts.get(user := pending.pop())
            for place, value in enumerate(user.inputs):
                node, layout = value.node, cut and cut.factor.ins.get(place)
                if node in nodes or (node and node.kind == SIZES):
                    continue
                if self._is_a_size(value, of_whole=cut is None) or not self._can_truncate(
                    value, layout
                ):
                    is_ours = tiling.flows(user, place) or value not in self._from_batch
                    if not (node and is_ours and node.effect <= Effect.READS):
                        return user
                    nodes.add(node)
                    pending.append(node)
        loop.nodes = sorted(nodes, key=lambda each: each.place)
        return None

    def _is_a_size(self, value: Value, *, of_whole: bool) -> bool:
        """A float counts only as an input of an op that has been moved in, such as a range."""
        is_small = value.contents is not None or (of_whole and value.dims == ())
        return is_small and value in self._from_widths and value not in self._from_batch

    def _can_truncate(self, value: Value, layout: Layout | None) -> bool:
        if value not in self._from_widths:
            return True
        if value.dims is None or value.dtype == tf.variant:
            return False
        rows = self._loop.axis.length
        return all(
            (dims.follows_from_inputs(size) and not dims.has_width(size))
            or (dims.are_expected_equal(size, rows) and not dims.has_width(size))
            or (tokens_within(size, rows) if axis == layout else dims.width_of(size))
            for axis, size in enumerate(value.dims)
        )

    def _can_pad(self, value: Value, layout: Layout) -> bool:
        if layout == Combine.SAME or not self._can_truncate(value, layout):
            return value not in self._from_widths
        homes = [dims.symbol_of(x).value for x in value.dims or () if dims.width_of(x)]  # type: ignore[union-attr]
        is_measured = all(home and home.node not in self._tiling.cuts for home in homes)
        return is_measured and (layout == Combine.SUM or isinstance(layout, int) or not homes)
