"""Emits a schedule: its whole ops as they were traced, and a `tf.while_loop` for each loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_accum import devices, rows
from tf_accum.compiler.effects import UNKEPT
from tf_accum.compiler.emit import sweeps
from tf_accum.compiler.emit.divisions import Divisions
from tf_accum.compiler.emit.ops import Scope, compiled, shape_of, shaped
from tf_accum.compiler.emit.results import result_for
from tf_accum.compiler.emit.saving import SavingScope
from tf_accum.compiler.emit.sharing import SharedEffects
from tf_accum.compiler.emit.tiles import Division, Sizes, Tile
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.compiler.graph import LOAD, SAVED, SHELVE, STORE, SWEEP, UNSHELVE, Node, Value
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.costs import needs_tuned_kernel, size_of
from tf_accum.compiler.schedule.schedule import Loop, Nest, Schedule, inputs_of
from tf_accum.compiler.schedule.tiling import Axis
from tf_accum.distribute.team import Team
from tf_accum.internals import graphs
from tf_accum.runtime.shelved import Receipts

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
        unused: The inputs of markers that it makes needless, as a `Scope` has them.
    """

    loop: Loop
    wanted: dict[Value, Layout | None]
    supplies: list[Value]
    unused: set[tuple[Any, int]]

    def begin(self, turns: Any) -> list[Any]:
        """Returns what the loop is to carry for it."""

    def add(self, states: list[Any], parts: Mapping[Value, tf.Tensor], turn: Turn) -> list[Any]: ...

    def end(self, states: list[Any], division: Division) -> list[tf.Tensor]: ...


@dataclasses.dataclass
class EmitOptions:
    """How a schedule runs.

    Attributes:
        size: The rows of the batch in a tile: an int or an integer scalar. With nests it is 1.
        rows: Those of the batch. A longer axis, such as that of all its tokens, has as many tiles.
        compiles: Whether XLA compiles the work on a tile.
        keeping: Gives the list for one value's tiles between loops.
        packs: Whether saved-tensor hooks run.
        bands: Gives the tiles of a trimmed loop.
        team: The replicas that share the tiles of each loop, if any do.
        pieces: A `shelved.InPieces`, if the schedule may use the shelf.
    """

    size: Any
    rows: Any
    keeping: Callable[[Value], Any]
    compiles: bool = False
    sink: Sink | None = None
    packs: bool = False
    bands: Callable[[], Bands] | None = None
    team: Team | None = None
    pieces: Any = None


def emit(
    schedule: Schedule, arguments: Sequence[tf.Tensor], settings: EmitOptions
) -> list[tf.Tensor]:
    """Returns the outputs of the schedule's graph, given its inputs."""
    scope: Scope = Scope(Sizes(lambda value: scope.whole(value)), settings.compiles)
    scope.unused = settings.sink.unused if settings.sink else set()
    scope.shared_tables, effects = schedule.shared_tables, None
    if team := settings.team:
        arguments = list(map(team.own_copy, arguments))
        effects = SharedEffects(schedule.graph, arguments, team)
    for value, handle in zip(schedule.graph.inputs, arguments, strict=True):
        if value.tensor.ref() in schedule.shared_tables:
            with tf.name_scope(UNKEPT):  # An earlier lookup may have switched the copying on.
                tf.raw_ops.DisableCopyOnRead(resource=handle)
    return _Program(schedule, settings, scope, effects).run(arguments)


class _Program:
    def __init__(
        self, schedule: Schedule, settings: EmitOptions, scope: Scope, effects: SharedEffects | None
    ) -> None:
        self._schedule, self._settings, self._scope = schedule, settings, scope
        self._effects = effects
        # For each axis of which a replica's share is one tile: that tile's tensors so far.
        self._shares: dict[Axis, Scope] = {}
        self._kept: dict[Value, tuple[Any, tf.Tensor]] = {}
        self._divisions = Divisions(
            schedule, scope, settings.size, settings.rows, settings.bands, settings.team
        )
        # Is ready when the latest loop has ended.
        self._done: list[tf.Tensor] = []
        loops = sum(isinstance(step, Loop) and not _is_one_tile(step) for step in schedule.steps)
        self._lowers = loops <= MOST_LOWERED_LOOPS or not _is_graph_for_one_cpu()

    def run(self, arguments: Sequence[Any], *, frees: bool = False) -> list[tf.Tensor]:
        """If it `frees`, it drops each tensor after its last use, as a graph does by itself."""
        graph, scope, sink = self._schedule.graph, self._scope, self._settings.sink
        scope.tensors.update(zip(graph.inputs, arguments, strict=True))
        wanted = {sink.loop: sink.wanted} if sink else {}
        steps, self._needed = self._schedule.needed(scope.unused, wanted)
        last_users = {x: step for step in steps for x in inputs_of(step)} if frees else {}
        readers = sweeps.readers_of_receipts(steps, graph)
        for step in steps:
            if isinstance(step, Nest):
                self._whole_nest(step)
            elif isinstance(step, Node) and step.kind in (SHELVE, UNSHELVE):
                self._shelve(step)
            elif isinstance(step, Node) and step.kind in (LOAD, STORE, SWEEP):
                self._with_pieces(step, readers)
            elif isinstance(step, Node) and self._effects:
                self._effects.run(step, scope)
            elif isinstance(step, Node):
                scope.run([step])
            elif _is_one_tile(step):
                scope.run([node for node in step.nodes if not self._has_run(node)])
            elif self._has_whole_shares():
                self._share(step)
            else:
                self._loop(step)
            for value in inputs_of(step) if frees else ():
                if last_users[value] is step and value not in graph.outputs:
                    scope.tensors.pop(value, None)
        return list(map(scope.whole, graph.outputs))

    def _nest(self, nest: Nest, around: Scope, sizes: Sizes) -> Scope:
        """Gives its outputs to the scope around it, and returns its own."""
        inner = Scope(sizes, around.for_xla, unused=around.unused, rows=around)
        inner.shared_tables, settings = around.shared_tables, self._settings
        # Within a tile, a replica is on its own.
        team = None if around.tile else settings.team
        settings = dataclasses.replace(settings, sink=None, packs=False, bands=None, team=team)
        _, needed = nest.schedule.needed(around.unused, {})
        pairs = zip(nest.schedule.graph.inputs, nest.inputs, strict=True)
        arguments = [around.part(*taken) if own in needed else None for own, taken in pairs]
        program = _Program(nest.schedule, settings, inner, self._effects if team else None)
        results = program.run(arguments, frees=tf.executing_eagerly())
        around.tensors.update(zip(nest.outputs, results, strict=True))
        return inner

    def _whole_nest(self, nest: Nest) -> None:
        scope = self._scope
        with self._after(nest.nodes):
            inner = self._nest(nest, scope, scope.sizes)
        done = {node.key: sign for node, sign in inner.done.items() if node.effect}
        scope.done.update((x, done[x.key]) for x in nest.nodes if x.effect and x.key in done)

    def _after(self, nodes: Sequence[Node]) -> contextlib.AbstractContextManager[Any]:
        """Waits for the latest loop, and for the effects that those nodes must follow."""
        done = self._scope.done
        return tf.control_dependencies(
            [*self._done, *(done[x] for node in nodes for x in node.after if x in done)]
        )

    def _shelve(self, node: Node) -> None:
        """The tensor is a list of one tile."""
        scope, (given,), (result,) = self._scope, node.inputs, node.outputs
        with self._after([node]):
            turn = tf.identity(0)
            if node.kind == SHELVE:
                place, tensor = self._settings.keeping(given), scope.whole(given)
                items = place.begin(tf.TensorSpec(tensor.shape, tensor.dtype), 1)
                scope.done[node] = items = place.add(items, turn, tensor)
                self._kept[result] = place, items
                return
            place, items = self._kept.pop(given)
            tensor = shaped(place.item(items, turn), result, None, None)
        scope.done[node] = scope.tensors[result] = tensor
        place.release(items, after=[tensor])

    def _with_pieces(self, node: Node, readers: Mapping[Value, list[Node]]) -> None:
        scope, pieces, result = self._scope, self._settings.pieces, node.outputs[0]
        if node.kind == SWEEP:
            loop = sweeps.SweepLoop(node, scope, pieces, is_function=_is_graph_for_one_cpu())
            scope.done[node] = loop.run(self._after([node]))
            self._done = [scope.done[node]]
        else:
            with self._after([node]):
                tensor = sweeps.moved(node, scope.whole(node.inputs[0]), pieces, scope.sizes)
            scope.done[node] = scope.tensors[result] = shaped(tensor, result, None, None)
        for receipt in (x for x in node.inputs if x in readers and readers[x][-1] is node):
            pieces.release(scope.whole(receipt), [scope.done[each] for each in readers[receipt]])

    def _has_run(self, node: Node) -> bool:
        scope = self._scope
        return node in scope.done and all(x in scope.tensors for x in node.outputs if x.users)

    def _is_function(self, loop: Loop) -> bool:
        """A sink takes each value as soon as it is ready, but a call returns them all together."""
        sink = self._settings.sink
        return not (self._lowers or (sink and sink.loop is loop))

    def _has_whole_shares(self) -> bool:
        """Whether each replica's rows fit at once, and nothing needs them to be in a loop."""
        settings, nodes = self._settings, self._schedule.graph.nodes
        is_plain = not (settings.compiles or settings.sink or any(x.kind == SAVED for x in nodes))
        return is_plain and settings.team is not None and settings.size is rows.ALL

    def _share(self, loop: Loop) -> None:
        """Its tensors stay for the later loops, so nothing is computed twice."""
        scope, tiling, division = self._scope, self._schedule.tiling, self._divisions.of(loop)
        if loop.axis not in self._shares:
            own = Scope(scope.sizes, scope.for_xla, tiling, division.tile(0), scope)
            self._shares[loop.axis] = own
        own = self._shares[loop.axis]
        with self._after(loop.nodes):
            own.run([node for node in loop.nodes if node not in own.done])
        scope.done.update((node, own.done[node]) for node in loop.roots if node in own.done)
        exits = [value for value in loop.exits if value in self._needed]
        self._give(exits, [own.tensors[value] for value in exits], division)

    def _give(self, exits: list[Value], parts: list[tf.Tensor], division: Division) -> None:
        layouts = [self._schedule.tiling.spreads[value].layout for value in exits]
        wholes = division.combined(parts, layouts)
        for value, layout, whole in zip(exits, layouts, wholes, strict=True):
            whole = division.in_order(whole, layout) if isinstance(layout, int) else whole
            self._scope.tensors[value] = shaped(whole, value, None, None)

    def _loop(self, loop: Loop) -> None:
        scope, tiling, division = self._scope, self._schedule.tiling, self._divisions.of(loop)
        turns = division.turns
        sink = self._settings.sink
        sink = sink if sink and sink.loop is loop else None
        exits = [x for x in loop.exits if x in self._needed and not (sink and x in sink.supplies)]
        results = [result_for(value, tiling.spreads[value].layout) for value in exits]
        places = list(map(self._place_for, loop.kept))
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

        with self._after(loop.nodes):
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
            place, items = self._kept.pop(value)
            place.release(items, after=[done])
        self._give(exits, [x.end(own) for x, own in zip(results, states, strict=False)], division)
        for value, place, items in zip(loop.kept, places, states[len(exits) :], strict=False):
            self._kept[value] = place, items
        if sink:
            sums = sink.end(states[len(carried) :], division)
            scope.tensors.update(zip(sink.supplies, sums, strict=True))

    def _place_for(self, kept: Value) -> Any:
        settings, is_in_pieces = self._settings, kept in self._schedule.in_pieces
        return Receipts(settings.pieces) if is_in_pieces else settings.keeping(kept)

    def _on_tile(
        self, loop: Loop, tile: Tile, turn: tf.Tensor, wanted: dict[Value, Layout | None]
    ) -> dict[Value, tf.Tensor]:
        outer, tiling = self._scope, self._schedule.tiling
        packs = self._settings.packs and any(node.kind == SAVED for node in loop.nodes)
        scope = (SavingScope if packs else Scope)(tile.sizes, outer.for_xla, tiling, tile, outer)
        scope.rows, scope.shared_tables = outer.rows, outer.shared_tables
        for value in loop.fetched:
            place, items = self._kept[value]
            scope.tensors[value] = item = place.item(items, turn)
            if value not in self._schedule.in_pieces:
                shaped(item, value, tiling.layout_of(value), tile)
        made = {*loop.fetched, *(value for node in loop.nodes for value in node.outputs)}
        own = [value for value in wanted if value in made]

        def compute() -> list[tf.Tensor]:
            scope.run(loop.nodes, set(own))
            return [scope.tensors[value] for value in own]

        parts = {x: scope.part(x, layout) for x, layout in wanted.items() if x not in made}
        if nest := self._schedule.nests.get(loop):
            self._nest(nest, scope, self._divisions.sizes_within(nest, loop.axis, tile))
            return parts | {value: scope.tensors[value] for value in own}
        taken = tiling.taken_by(loop.nodes, loop.fetched)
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
