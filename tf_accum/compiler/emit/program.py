"""Emits a schedule: its whole ops as they were traced, and a `tf.while_loop` for each loop."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit.ops import Scope, compiled, shape_of, shaped
from tf_accum.compiler.emit.results import result_for
from tf_accum.compiler.emit.saving import SavingScope
from tf_accum.compiler.emit.tiles import Division, Sizes, Tile, shape_now
from tf_accum.compiler.emit.trimming import Bands, SortedDivision
from tf_accum.compiler.graph import SAVED, Node, Value, has_effect
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.costs import needs_tuned_kernel, size_of
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.schedule.tiling import Axis
from tf_accum.internals import graphs

# TensorFlow lowers a loop to switches and merges. That runs fastest, but hundreds of such loops
# take it long to optimize, so a step with more than this keeps them as functions.
MOST_LOWERED_LOOPS = 16
# A small loop runs as one tile, unless that would copy a larger part of the batch to the device.
MOST_BYTES_SENT_WHOLE = 4 << 20


class Turn(NamedTuple):
    """One of a loop's `count` turns. `whole` has the tensors from before the loop."""

    index: tf.Tensor
    count: Any
    tile: Tile
    whole: Scope


class Sink(Protocol):
    """Takes some of what one loop's tiles compute, in place of the loop itself.

    Attributes:
        wanted: What it is handed in each turn, with the layouts. None is for a whole tensor.
        supplies: The exits for which `end` returns tensors.
        unused: The inputs of markers that it makes needless. They are passed as None.
    """

    loop: Loop
    wanted: dict[Value, Layout | None]
    supplies: list[Value]
    unused: set[tuple[Node, int]]

    def begin(self, turns: Any) -> list[Any]:
        """Returns what the loop is to carry for it."""

    def add(self, states: list[Any], parts: Mapping[Value, tf.Tensor], turn: Turn) -> list[Any]: ...

    def end(self, states: list[Any]) -> list[tf.Tensor]: ...


@dataclasses.dataclass
class EmitOptions:
    """How a schedule runs.

    Attributes:
        size: The rows of the batch in a tile: an int or an integer scalar.
        rows: Those of the batch. A longer axis, such as that of all its tokens, has as many tiles.
        compiles: Whether XLA compiles the work on a tile.
        keeping: Gives the list for one value's tiles between loops.
        packs: Whether saved-tensor hooks run.
        bands: Gives the tiles of a trimmed loop.
    """

    size: Any
    rows: Any
    keeping: Callable[[Value], Any]
    compiles: bool = False
    sink: Sink | None = None
    packs: bool = False
    bands: Callable[[], Bands] | None = None


def emit(
    schedule: Schedule, arguments: Sequence[tf.Tensor], settings: EmitOptions
) -> list[tf.Tensor]:
    """Returns the outputs of the schedule's graph, given its inputs."""
    return _Program(schedule, settings).run(arguments)


class _Program:
    def __init__(self, schedule: Schedule, settings: EmitOptions) -> None:
        self._schedule, self._settings = schedule, settings
        self._scope: Scope = Scope(Sizes(lambda value: self._scope.whole(value)), settings.compiles)
        self._kept: dict[Value, tuple[Any, tf.Tensor]] = {}
        self._divisions: dict[Axis, Division] = {}
        # Is ready when the latest loop has ended.
        self._done: list[tf.Tensor] = []
        loops = sum(isinstance(step, Loop) and not _is_one_tile(step) for step in schedule.steps)
        self._lowers = loops <= MOST_LOWERED_LOOPS or not _is_graph_for_one_cpu()

    def run(self, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, scope = self._schedule.graph, self._scope
        scope.tensors.update(zip(graph.inputs, arguments, strict=True))
        for step in self._steps():
            if not isinstance(step, Loop):
                scope.run([step])
            elif _is_one_tile(step):
                scope.run([node for node in step.nodes if not self._has_run(node)])
            else:
                self._loop(step)
        return list(map(scope.whole, graph.outputs))

    def _steps(self) -> list[Node | Loop]:
        """The schedule's, less the whole nodes that only the sink's unused inputs need."""
        schedule, sink = self._schedule, self._settings.sink
        self._scope.unused = unused = sink.unused if sink else set()
        self._needed, steps = set(schedule.graph.outputs), []
        for step in reversed(schedule.steps):
            if isinstance(step, Loop):
                self._needed |= {x for n in step.nodes for x in n.inputs} - set(step.exits)
                self._needed.update(schedule.tiling.measured_by(step.axis))
                if sink and sink.loop is step:
                    self._needed.update(sink.wanted.keys() - set(step.exits))
            elif has_effect(step) or not self._needed.isdisjoint(step.outputs):
                self._needed.update(x for i, x in enumerate(step.inputs) if (step, i) not in unused)
            else:
                continue
            steps.append(step)
        return steps[::-1]

    def _has_run(self, node: Node) -> bool:
        scope = self._scope
        return node in scope.done and all(x in scope.tensors for x in node.outputs if x.users)

    def _division(self, axis: Axis) -> Division:
        """If a guard fails, the whole axis is one unit."""
        scope, size, rows = self._scope, self._settings.size, self._settings.rows
        if axis.source is None:
            total = scope.sizes.of(axis.length)
        else:
            total = shape_now(scope.whole(axis.source), axis.source)[0]
        guards = [scope.sizes.of(each) for each in self._schedule.tiling.guards_of(axis)]
        if all(isinstance(each, int) for each in (total, size, rows)) and not guards:
            return Division(total, min(size * max(total // max(rows, 1), 1), total), scope.sizes)
        with devices.on_host():
            holds = [tf.equal(each, total) for each in guards] + [tf.greater(total, 0)]
            total = tf.where(tf.reduce_all(holds), total, 1)
            stretch = tf.maximum(total // tf.maximum(tf.cast(rows, tf.int32), 1), 1)
            size = tf.minimum(tf.cast(size, tf.int32), total // stretch)
        return Division(total, size * stretch, scope.sizes)

    def _division_for(self, loop: Loop) -> Division:
        if loop.axis not in self._divisions:
            self._divisions[loop.axis] = self._division(loop.axis)
        plain, bands = self._divisions[loop.axis], self._settings.bands
        if loop.is_trimmed and bands:
            return SortedDivision(plain, loop, self._schedule.graph.inputs, bands())
        return plain

    def _is_function(self, loop: Loop) -> bool:
        """A sink takes each value as soon as it is ready, but a call returns them all together."""
        sink = self._settings.sink
        return not (self._lowers or (sink and sink.loop is loop))

    def _loop(self, loop: Loop) -> None:
        scope, tiling, division = self._scope, self._schedule.tiling, self._division_for(loop)
        turns = division.turns
        sink = self._settings.sink
        sink = sink if sink and sink.loop is loop else None
        exits = [x for x in loop.exits if x in self._needed and not (sink and x in sink.supplies)]
        results = [result_for(value, tiling.spreads[value].layout) for value in exits]
        places = [self._settings.keeping(value) for value in loop.kept]
        carried = [*exits, *loop.kept]
        wanted = (sink.wanted if sink else {}) | {x: tiling.layout_of(x) for x in carried}

        def body(turn: tf.Tensor, states: list[Any]) -> tuple[tf.Tensor, list[Any]]:
            tile = division.tile(turn)
            parts = self._on_tile(loop, tile, turn, wanted)
            padded = {
                x: tile.padded(parts[x], x, layout)
                for x, layout in wanted.items()
                if x in exits or layout == Combine.SUM
            }
            parts |= {x: part for x, part in padded.items() if wanted[x] == Combine.SUM}
            each = zip([*results, *places], states, carried, strict=False)
            own = [to.add(state, turn, padded.get(x, parts[x])) for to, state, x in each]
            if sink:
                own += sink.add(states[len(own) :], parts, Turn(turn, turns, tile, scope))
            return turn + 1, own

        earlier = [scope.done[x] for node in loop.nodes for x in node.after if x in scope.done]
        with tf.control_dependencies([*self._done, *earlier]):
            first, states = tf.identity(0), [result.begin(turns) for result in results]
            for place, value in zip(places, loop.kept, strict=True):
                shape = shape_of(value, tiling.layout_of(value), Tile(0, None, None, scope.sizes))
                states.append(place.begin(tf.TensorSpec(shape, value.dtype), turns))
            states += sink.begin(turns) if sink else []
        done, states = tf.while_loop(
            lambda turn, _: turn < turns,
            body,
            (first, states),
            (tf.TensorShape([]), [tf.TensorShape(None)] * len(states)),
            parallel_iterations=1,  # So a tile has freed its tensors before the next begins.
        )
        if self._is_function(loop):
            graphs.keep_as_function(done.op)
        self._done = [done]
        scope.done.update(dict.fromkeys(loop.roots, done))
        for value in loop.released:
            self._kept.pop(value)[0].release(after=[done])
        for value, result, state in zip(exits, results, states, strict=False):
            whole, layout = result.end(state), tiling.layout_of(value)
            whole = division.in_order(whole, layout) if isinstance(layout, int) else whole
            scope.tensors[value] = shaped(whole, value, None, None)
        for value, place, items in zip(loop.kept, places, states[len(exits) :], strict=False):
            self._kept[value] = place, items
        if sink:
            scope.tensors.update(zip(sink.supplies, sink.end(states[len(carried) :]), strict=True))

    def _on_tile(
        self, loop: Loop, tile: Tile, turn: tf.Tensor, wanted: dict[Value, Layout | None]
    ) -> dict[Value, tf.Tensor]:
        outer, tiling = self._scope, self._schedule.tiling
        packs = self._settings.packs and any(node.kind == SAVED for node in loop.nodes)
        scope = (SavingScope if packs else Scope)(tile.sizes, outer.for_xla, tiling, tile, outer)
        for value in loop.fetched:
            place, items = self._kept[value]
            scope.tensors[value] = shaped(
                place.item(items, turn), value, tiling.layout_of(value), tile
            )
        made = {*loop.fetched, *(value for node in loop.nodes for value in node.outputs)}
        taken = [
            (value, tiling.cuts[node].factor.ins.get(place) if node in tiling.cuts else None)
            for node in loop.nodes
            for place, value in enumerate(node.inputs)
            if value not in made or (value in tiling.spreads and not tiling.flows(node, place))
        ]
        own = [value for value in wanted if value in made]

        def compute() -> list[tf.Tensor]:
            scope.run(loop.nodes, set(own))
            return [scope.tensors[value] for value in own]

        parts = {x: scope.part(x, layout) for x, layout in wanted.items() if x not in made}
        crossing = [*loop.fetched, *own, *(value for value, _ in taken)]
        if not self._settings.compiles or any(x.dtype in (tf.string, tf.variant) for x in crossing):
            is_apart = self._is_function(loop) and any(map(needs_tuned_kernel, loop.nodes))
            results = graphs.call_apart(compute) if is_apart else compute()
            return parts | dict(zip(own, results, strict=True))
        for value, layout in taken:  # XLA is handed only the tile.
            if isinstance(layout, int) or (value.node and value.node.inputs):
                scope.part(value, layout)
        return parts | dict(zip(own, compiled(compute), strict=True))


def _is_one_tile(loop: Loop) -> bool:
    if not (loop.is_small and devices.may_have_batch_on_host()):
        return loop.is_small
    given = (x for node in loop.nodes for x in node.inputs if not x.node and x.dtype != tf.resource)
    return all(size_of(x) <= MOST_BYTES_SENT_WHOLE for x in given)


def _is_graph_for_one_cpu() -> bool:
    """Beside a GPU, some ops need the host. Under a strategy, a variable may be remote."""
    is_spread = tf.distribute.has_strategy() or tf.config.list_logical_devices("GPU")
    return not (is_spread or devices.is_apart() or tf.executing_eagerly() or graphs.under_xla())
