"""Emits a schedule: its whole ops as they were traced, and a `tf.while_loop` for each loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_accum.compiler.emit.ops import Scope, compiled, shape_of, shaped
from tf_accum.compiler.emit.results import result_for
from tf_accum.compiler.emit.tiles import Sizes, Tile
from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.schedule.tiling import Axis


class Sink(Protocol):
    """Gathers some of one loop's exits in a place of its own."""

    loop: Loop
    values: Sequence[Value]

    def begin(self) -> None: ...

    def add(self, parts: Sequence[tf.Tensor], turns: Any) -> None: ...

    def end(self) -> list[tf.Tensor]: ...


@dataclasses.dataclass
class Settings:
    """How a schedule runs.

    Attributes:
        size: The rows of the batch in a tile: an int or an integer scalar.
        rows: Those of the batch. A longer axis, such as that of all its tokens, has as many tiles.
        compiles: Whether XLA compiles the work on a tile.
        keeping: Gives the list for one value's tiles between loops.
    """

    size: Any
    rows: Any
    keeping: Callable[[Value], Any]
    compiles: bool = False
    sink: Sink | None = None


def emit(schedule: Schedule, arguments: Sequence[tf.Tensor], settings: Settings) -> list[tf.Tensor]:
    """Returns the outputs of the schedule's graph, given its inputs."""
    return _Program(schedule, settings).run(arguments)


class _Program:
    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self._schedule, self._settings = schedule, settings
        self._scope: Scope = Scope(Sizes(lambda value: self._scope.whole(value)), settings.compiles)
        self._kept: dict[Value, tuple[Any, tf.Tensor]] = {}
        self._divisions: dict[Axis, tuple[Any, Any]] = {}
        # Is ready when the latest loop has ended.
        self._done: list[tf.Tensor] = []

    def run(self, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, scope = self._schedule.graph, self._scope
        scope.tensors.update(zip(graph.inputs, arguments, strict=True))
        for step in self._schedule.steps:
            if not isinstance(step, Loop):
                scope.run([step])
            elif step.is_small:
                scope.run([node for node in step.nodes if not self._has_run(node)])
            else:
                self._loop(step)
        return list(map(scope.whole, graph.outputs))

    def _has_run(self, node: Node) -> bool:
        scope = self._scope
        return node in scope.done and all(x in scope.tensors for x in node.outputs if x.users)

    def _division(self, axis: Axis) -> tuple[Any, Any]:
        """The axis's units, and those of a tile. If a guard fails, the whole is one unit."""
        if axis not in self._divisions:
            scope, size, rows = self._scope, self._settings.size, self._settings.rows
            if axis.source is None:
                length = scope.sizes.of(axis.length)
            else:
                length = tf.shape(scope.whole(axis.source))[0]
            guards = [scope.sizes.of(each) for each in self._schedule.tiling.guards_of(axis)]
            if all(isinstance(each, int) for each in (length, size, rows)) and not guards:
                self._divisions[axis] = length, min(size * max(length // max(rows, 1), 1), length)
            else:
                holds = [tf.equal(each, length) for each in guards] + [tf.greater(length, 0)]
                total = tf.where(tf.reduce_all(holds), length, 1)
                stretch = tf.maximum(total // tf.maximum(tf.cast(rows, tf.int32), 1), 1)
                size = tf.minimum(tf.cast(size, tf.int32), total // stretch)
                self._divisions[axis] = total, size * stretch
        return self._divisions[axis]

    def _loop(self, loop: Loop) -> None:
        scope, tiling = self._scope, self._schedule.tiling
        total, size = self._division(loop.axis)
        turns = (total - 1) // size + 1
        is_even = isinstance(size, int) and total % size == 0
        sink = (
            self._settings.sink
            if self._settings.sink and self._settings.sink.loop is loop
            else None
        )
        sunk = list(sink.values) if sink else []
        exits = [value for value in loop.exits if value not in sunk]
        results = [result_for(value, tiling.spreads[value].layout) for value in exits]
        places = [self._settings.keeping(value) for value in loop.kept]

        def body(turn: tf.Tensor, states: list[Any]) -> tuple[tf.Tensor, list[Any]]:
            start = turn * size
            tile = Tile(
                start, size if is_even else tf.minimum(size, total - start), total, scope.sizes
            )
            parts = self._on_tile(loop, tile, turn, [*exits, *loop.kept, *sunk])
            if sink:
                sink.add(parts[len(states) :], turns)
            each = zip([*results, *places], states, parts, strict=False)
            return turn + 1, [result.add(state, turn, part) for result, state, part in each]

        earlier = [scope.done[x] for node in loop.nodes for x in node.after if x in scope.done]
        with tf.control_dependencies([*self._done, *earlier]):
            if sink:
                sink.begin()
            first, states = tf.identity(0), [result.begin(turns) for result in results]
            for place, value in zip(places, loop.kept, strict=True):
                shape = shape_of(value, tiling.layout_of(value), Tile(0, None, None, scope.sizes))
                states.append(place.begin(tf.TensorSpec(shape, value.dtype), turns, None))
        done, states = tf.while_loop(
            lambda turn, _: turn < turns,
            body,
            (first, states),
            (tf.TensorShape([]), [tf.TensorShape(None)] * len(states)),
            parallel_iterations=1,  # So a tile has freed its tensors before the next begins.
        )
        self._done = [done]
        scope.done.update(dict.fromkeys(loop.roots, done))
        for value in loop.released:
            self._kept.pop(value)[0].release(after=[done])
        for value, result, state in zip(exits, results, states, strict=False):
            scope.tensors[value] = shaped(result.end(state), value, None, None)
        self._kept.update(
            zip(loop.kept, zip(places, states[len(exits) :], strict=True), strict=True)
        )
        if sink:
            scope.tensors.update(zip(sunk, sink.end(), strict=True))

    def _on_tile(self, loop: Loop, tile: Tile, turn: tf.Tensor, wanted: list[Value]) -> Any:
        outer, tiling = self._scope, self._schedule.tiling
        scope = Scope(outer.sizes, outer.for_xla, tiling, tile, outer)
        for value in loop.fetched:
            place, items = self._kept[value]
            scope.tensors[value] = shaped(
                place.item(items, turn), value, tiling.layout_of(value), tile
            )
        made = {*loop.fetched, *(value for node in loop.nodes for value in node.outputs)}
        taken = [
            (value, tiling.cuts[node].factor.ins.get(place))
            for node in loop.nodes
            for place, value in enumerate(node.inputs)
            if value not in made or not tiling.flows(node, place)
        ]

        def compute() -> list[tf.Tensor]:
            scope.run(loop.nodes)
            return [scope.tensors[value] for value in wanted]

        crossing = [*loop.fetched, *wanted, *(value for value, _ in taken)]
        if not self._settings.compiles or any(x.dtype in (tf.string, tf.variant) for x in crossing):
            return compute()
        for value, layout in taken:  # XLA is handed only the tile.
            if isinstance(layout, int):
                scope.part(value, layout)
        return compiled(compute)
