"""Makes replicas one more level of tiles.

Each has the whole batch, and runs its share of every loop. A loop's sum then takes an all-reduce,
and its joined result an all-gather. So all replicas have the same whole tensors, and each runs the
whole ops on those, with its own copies of the variables.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices, gradients
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.emit.ops import Scope, shape_of, shaped
from tf_accum.compiler.emit.results import REDUCING
from tf_accum.compiler.emit.tiles import Division, Tile
from tf_accum.compiler.graph import MARKER, Graph, Node, Value
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.distribute.team import Team


class SharedDivision(Division):
    """One replica's tiles. If it has none, it computes one unit, which then counts for nothing."""

    def __init__(self, whole: Division, team: Team) -> None:
        total, self._team = whole.total, team
        least, most = (min, max) if isinstance(total, int) else (tf.minimum, tf.maximum)
        first, end = (-(-total * edge // team.count) for edge in (team.index, team.index + 1))
        self._first, self._is_idle = least(first, total - 1), first == end
        span = most(end - first, 1)
        is_known = isinstance(total, int) and isinstance(whole.size, int)
        self._own = Division(span, (min if is_known else tf.minimum)(whole.size, span), whole.sizes)
        self.total, self.sizes, self.turns = total, whole.sizes, self._own.turns

    def tile(self, turn: Any) -> Tile:
        own = self._own.tile(turn)
        return Tile(self._first + own.start, own.count, self.total, self.sizes)

    def combined(self, parts: Sequence[Any], layouts: Sequence[Layout]) -> list[tf.Tensor]:
        results = list(parts)
        for dtype in (tf.float32, tf.float64):
            places = [
                i
                for i, (part, layout) in enumerate(zip(parts, layouts, strict=True))
                if layout == Combine.SUM and _is_added_in(part, dtype)
            ]
            terms = [self._unless_idle(tf.cast(parts[i], dtype)) for i in places]
            for i, total in zip(places, self._team.add_up(terms) if terms else (), strict=True):
                results[i] = tf.cast(total, parts[i].dtype)
        for i, (part, layout) in enumerate(zip(parts, layouts, strict=True)):
            if isinstance(layout, int):
                results[i] = self._joined(part, layout)
            elif layout != Combine.SAME and not (layout == Combine.SUM and part.dtype.is_floating):
                results[i] = REDUCING[layout](self._joined(part[None], 0), 0)
        return results

    def _unless_idle(self, term: tf.Tensor) -> tf.Tensor:
        if isinstance(self._is_idle, bool):
            return tf.zeros_like(term) if self._is_idle else term
        return tf.where(self._is_idle, tf.zeros([], term.dtype), term)

    def _joined(self, part: tf.Tensor, axis: int) -> tf.Tensor:
        if self._is_idle is not False:
            with devices.on_host():
                end = tf.where(self._is_idle, 0, tf.int32.max)
            part = part[(*[slice(None)] * axis, slice(end))]
        return self._team.join(part, axis)


def _is_added_in(part: tf.Tensor, dtype: tf.DType) -> bool:
    return part.dtype.is_floating and gradients.sum_dtype(part.dtype) == dtype


class SharedEffects:
    """Has one replica run the whole ops that would count twice, or give each another result.

    Those call Python, draw from a stateful generator, or use state of which there is only one.
    """

    def __init__(self, graph: Graph, arguments: Sequence[tf.Tensor], team: Team) -> None:
        self._team = team
        pairs = zip(graph.inputs, arguments, strict=True)
        # A nest has copies of the values, but they were traced as the same tensors.
        self._handles = {x.tensor.ref(): own for x, own in pairs if x.dtype == tf.resource}
        self._written = {x.tensor.ref() for node in graph.nodes for x in _written_by(node)}

    def run(self, node: Node, scope: Scope) -> None:
        team = self._team
        if not node.effect or node.kind == MARKER:
            return scope.run([node])
        written = self._handles_of(_written_by(node))
        used = self._handles_of(x for x in node.inputs if x.tensor.ref() in self._written)
        is_single = not all(map(team.is_copied, used))
        differs = node.effect in (Effect.CALLS_OUT, Effect.DRAWS)
        if any(map(team.is_copied, written)) or not (is_single or differs):
            return scope.run([node])
        if team.index == 0 or (team.is_first_here and not any(map(team.is_summed, used))):
            scope.run([node])
        for value in (each for each in node.outputs if each.dtype != tf.resource):
            spec = tf.TensorSpec(shape_of(value, None, None), value.dtype)
            first = team.from_first(scope.tensors.get(value), spec)
            scope.tensors[value] = first if first is None else shaped(first, value, None, None)
        return None

    def _handles_of(self, values: Any) -> list[tf.Tensor]:
        keys = (value.tensor.ref() for value in values)
        return [self._handles[key] for key in keys if key in self._handles]


def _written_by(node: Node) -> Iterator[Value]:
    if not node.bodies:
        writes = node.effect in (Effect.SCATTERS, Effect.ASSIGNS) and node.kind != MARKER
        yield from (value for value in node.inputs if writes and value.dtype == tf.resource)
    for body in node.bodies:
        inner = {value for each in body.nodes for value in _written_by(each)}
        yield from (x for x, own in zip(node.arguments, body.inputs, strict=False) if own in inner)
