"""Emits a sweep as one `tf.while_loop`, whose turns look their ranges up in constant tables."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit import boxes
from tf_accum.compiler.emit.boxes import Box, Table
from tf_accum.compiler.emit.ops import Scope, shaped
from tf_accum.compiler.emit.results import Combiner, result_for
from tf_accum.compiler.emit.tiles import Sizes, Tile
from tf_accum.compiler.graph import MOMENTS, RESAMPLE, STORE, SWEEP, Graph, Node, Value
from tf_accum.compiler.rules import dims, movement, resampling
from tf_accum.compiler.rules.factor import Combine, Factor
from tf_accum.compiler.rules.window import Span, entries_of, shape_in_numbers
from tf_accum.compiler.schedule.tiling import Axis, Cut, Tiling
from tf_accum.compiler.sweep.axes import Part
from tf_accum.compiler.sweep.sweep import SweepPlan, counted, even_tiles
from tf_accum.internals import graphs
from tf_accum.runtime.shelved import InPieces


class SweepLoop:
    """For one `SWEEP` node.

    Args:
        around: Has its inputs, and takes its outputs.
        shelf: Has the tensors that lie there.
        is_function: Whether to keep the loop as a function.
    """

    def __init__(self, node: Node, around: Scope, shelf: InPieces, *, is_function: bool) -> None:
        self._node, self._around, self._shelf, self._is_function = node, around, shelf, is_function
        self._plan: SweepPlan = node.payload
        self._sweep, counts = self._plan.sweep, self._plan.counts
        self._inputs = dict(zip(self._sweep.inputs, node.inputs, strict=True))
        self._turns = math.prod(counts)
        places = np.unravel_index(np.arange(self._turns), counts)
        tiles = map(even_tiles, self._sweep.units, counts)
        self._ranges = [
            self._sweep.ranges(axis, Span(span.start[own], span.stop[own]))
            for axis, (span, own) in enumerate(zip(tiles, places, strict=True))
        ]

    def run(self, waiting: contextlib.AbstractContextManager[Any]) -> tf.Tensor:
        """Begins within `waiting`. Returns a tensor that is ready when it has ended."""
        results = list(map(self._result_for, self._sweep.results))
        with waiting:
            first, turns = tf.identity(0), self._turns_now()
            states = [each.begin(turns) for each in results]

        def body(turn: tf.Tensor, states: list[Any]) -> tuple[tf.Tensor, list[Any]]:
            compute = functools.partial(self._on_tile, turn)
            parts = graphs.call_apart(compute) if self._is_function else compute()
            each = zip(results, states, parts, strict=True)
            return turn + 1, [result.add(state, turn, part) for result, state, part in each]

        done, states = tf.while_loop(
            lambda turn, _: turn < turns,
            body,
            (first, states),
            (tf.TensorShape([]), [tf.TensorShape(None)] * len(states)),
            parallel_iterations=1,
        )
        if self._is_function:
            graphs.keep_as_function(done.op)
        for value, result, state in zip(self._node.outputs, results, states, strict=True):
            whole = result.end(state)
            if isinstance(result, Combiner) and not isinstance(
                turns, int
            ):  # A scalar, with no turns.
                whole = tf.broadcast_to(whole, boxes.shape_now(value.dims, self._around.sizes))
            self._around.tensors[value] = shaped(whole, value, None, None)
        return done

    def _turns_now(self) -> Any:
        """None at all on a replica that has no rows. So the tiles always have one."""
        values = (x for node in self._sweep.cuts for x in node.inputs + node.outputs)
        rows = {symbol for value in values for x in value.dims for symbol in dims.symbols_in(x)}
        return math.prod((self._around.sizes.of(each.dim) for each in rows), start=self._turns)

    def _result_for(self, value: Value) -> Any:
        if combine := self._sweep.cuts[value.node].windows[0].combine:
            return result_for(value, combine)
        if value in self._plan.shelved:
            return _Stored(self._shelf, self._given(value))
        return boxes.Filled(value, self._given(value), self._around.sizes)

    def _box(self, part: Part, spans: Sequence[Any] = ()) -> Box:
        """With no spans, all of the tensor."""
        size = np.tile(np.array(shape_in_numbers(part.value), int), [self._turns, 1])
        start = np.zeros_like(size)
        for axis, span in zip(part.axes, spans, strict=False):
            if axis is not None:
                start[:, axis], size[:, axis] = span.start, span.length
        return Box(start, size)

    def _given(self, result: Value) -> Box:
        return self._box(self._sweep.part_of(result), [x.given.get(result) for x in self._ranges])

    def _on_tile(self, turn: tf.Tensor) -> list[tf.Tensor]:
        around, sweep = self._around, self._sweep
        self._scope = Scope(around.sizes, around.for_xla, rows=around.rows)
        self._table, self._tiles = Table(turn), dict[Part, tuple[tf.Tensor, Box]]()
        self._parts: dict[Any, tf.Tensor] = {}
        for node in sweep.cuts:
            with tf.device(node.op.device) if node.op.device else contextlib.nullcontext():
                self._run(node)
        return [self._part(sweep.part_of(value), self._given(value)) for value in sweep.results]

    def _part(self, part: Part, box: Box) -> tf.Tensor:
        if part not in self._tiles:
            self._tiles[part] = self._read(part)
        if (key := (part, box.start.tobytes(), box.size.tobytes())) not in self._parts:
            self._parts[key] = boxes.cut(*self._tiles[part], box, self._table)
        return self._parts[key]

    def _read(self, part: Part) -> tuple[tf.Tensor, Box]:
        value, table = self._inputs.get(part.value, part.value), self._table
        box = self._box(part, [each.needed.get(part) for each in self._ranges])
        whole = self._around.whole(value)
        if part.value in self._plan.shelved:
            tile = self._shelf.read(whole, table[box.start], table[box.size], part.value.dtype)
            return boxes.shaped(tile, box), box
        if part.is_whole or value.node or not devices.may_have_batch_on_host():
            return boxes.cut(whole, self._box(part), box, table), box
        # Only the tile is to be copied to the device.
        start, size = table[box.start], table[box.size]
        return boxes.shaped(devices.beside(whole, lambda x: tf.slice(x, start, size)), box), box

    def _run(self, node: Node) -> None:
        own = self._sweep.cuts[node]
        inputs = [self._input(node, place) for place in range(len(node.inputs))]
        for place, tensor in enumerate(self._apply(node, inputs)):
            part = own.outs[place]
            box = self._box(part, [x.of_nodes[node].outs.get(place) for x in self._ranges])
            self._tiles[part] = boxes.shaped(tensor, box), box

    def _input(self, node: Node, place: int) -> tf.Tensor:
        own, spans = self._sweep.cuts[node], [each.of_nodes[node] for each in self._ranges]
        part, pairs = own.ins[place], list(zip(own.windows, spans, strict=True))
        if spelled := [(x.sizes[place].axis, y.sizes[place]) for x, y in pairs if place in x.sizes]:
            entries = np.tile(entries_of(part.value), [self._turns, 1])
            for entry, sizes in spelled:
                entries[:, entry] = sizes
            return tf.cast(self._table[entries], part.value.dtype)
        needed = self._box(
            part, [counted(y, place, x.zeroed) if place in x.ins else None for x, y in pairs]
        )
        taken = self._box(part, [each.ins.get(place) for each in spans])
        return boxes.padded(self._part(part, needed), needed, taken, self._table)

    def _apply(self, node: Node, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Most ops need nothing but smaller inputs."""
        own, table = self._sweep.cuts[node], self._table
        pairs = [(x, y.of_nodes[node]) for x, y in zip(own.windows, self._ranges, strict=True)]
        if node.kind == "Squeeze":
            return [tf.squeeze(inputs[0], movement.squeezed_axes(node))]
        if node.kind in movement.DRAWS:
            ((window, spans),) = pairs
            (axis, size, _), made = window.outs[0], spans.outs[0]
            tiling = Tiling({node: Cut(Axis(size), Factor({}, {0: axis}, {0: axis}))})
            tile = Tile(table[made.start], table[made.length], size, self._scope.sizes)
            return dataclasses.replace(self._scope, tiling=tiling, tile=tile).apply(node, inputs)
        for window, spans in pairs if node.kind == RESAMPLE else ():
            if isinstance(window, resampling.Band):
                made = slice(*(table[each] for each in spans.outs[0]))
                return [resampling.resample(node, inputs[0], table[spans.ins[0].start], made)]
        results = self._scope.plainly(node, inputs)
        if node.kind in ("Mean", MOMENTS) and own.windows[0].combine == Combine.SUM:
            share = table[np.prod([y.own.length / x.lead.size for x, y in pairs], 0)]
            return [each * tf.cast(share, each.dtype) for each in results]
        return results


def moved(node: Node, given: tf.Tensor, shelf: InPieces, sizes: Sizes) -> tf.Tensor:
    """What a `STORE` or a `LOAD` node gives."""
    if node.kind == STORE:
        return shelf.write(shelf.open(), tf.zeros([len(node.inputs[0].dims)], tf.int32), given)
    size = boxes.shape_now(node.outputs[0].dims, sizes)
    return shelf.read(given, tf.zeros_like(size), size, node.outputs[0].dtype)


def readers_of_receipts(steps: Sequence[Any], graph: Graph) -> dict[Value, list[Node]]:
    """For those that the steps make only for themselves, and so must release."""
    found: dict[Value, list[Node]] = {}
    for node in (x for x in steps if isinstance(x, Node) and x.kind == SWEEP):
        for receipt in filter(found.__contains__, node.inputs):
            found[receipt].append(node)
        pairs = zip(node.payload.sweep.results, node.outputs, strict=True)
        found |= {y: [] for x, y in pairs if x in node.payload.shelved and y not in graph.outputs}
    return found


@dataclasses.dataclass
class _Stored:
    """A result that goes to the shelf, box by box. The loop carries its receipt."""

    shelf: InPieces
    box: Box

    def begin(self, turns: Any) -> tf.Tensor:
        return self.shelf.open()

    def add(self, receipt: tf.Tensor, turn: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return self.shelf.write(receipt, Table(turn)[self.box.start], part)

    def end(self, receipt: tf.Tensor) -> tf.Tensor:
        return receipt
