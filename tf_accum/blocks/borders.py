"""Marks the places in a block's graph where a value passes between the batch and a micro-batch.

A value of the batch *enters* the micro-batches, and theirs *leave* to make one of the batch. Each
mark is an `Identity` op whose gradient is the other kind, so TensorFlow's own differentiation gives
a graph that has its marks too.
"""

import collections
from collections.abc import Container, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.blocks.layouts import Along, Averaged, Same, Shared, layout_of
from tf_accum.blocks.replay import Replay
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, tapes
from tf_accum.rowwise import exchanges, sizes
from tf_accum.rowwise.analysis import Analysis, Role
from tf_accum.rowwise.marks import Count, NotShown, Pooling


class Borders:
    """Those of one block and of its gradients. Tensors go by their names.

    Attributes:
        cuts: For each tensor that is a micro-batch's part of one of the batch: that, and how.
        exits: For each that is made of the micro-batches' values, how.
        own: The tensors of which each micro-batch has its own.
        shapes: The values of those among them that follow from a micro-batch's number of rows.
        outside: The tensors that a micro-batch is handed, and never computes.
    """

    def __init__(self, analysis: Analysis, counted: Container[str]) -> None:
        """`counted` are the roots whose number of rows the block's shapes are sure to follow."""
        self.analysis, self._counted = analysis, counted
        self.cuts: dict[str, tuple[tf.Tensor, Shared]] = {}
        self.exits: dict[str, Shared] = {}
        self.own: set[str] = set()
        self.shapes: dict[str, tuple[Any, ...]] = {}
        self.outside: set[str] = set()
        self._seen: set[str] = set()
        self._varying: set[str] = set()
        self._depths = collections.Counter[str]()
        self._marks: dict[tuple[str, int | None], tf.Tensor] = {}

    def enter(self, whole: Any, layout: Shared) -> tf.Tensor:
        whole = tf.convert_to_tensor(whole)
        part = tf.identity(whole)
        tapes.set_graph_gradient(part.op, lambda _, grad: self.leave(grad, layout))
        self.cuts[part.name] = whole, layout
        return part

    def leave(self, part: Any, layout: Shared) -> Any:
        if isinstance(part, tf.IndexedSlices) and type(layout) is Shared:
            # Keras's optimizers tell one slice from two that add up to it, so all are kept.
            values, ids = (self.leave(x, Along(0, False)) for x in (part.values, part.indices))
            return tf.IndexedSlices(values, ids, self.leave(part.dense_shape, Same()))
        whole = tf.identity(tf.convert_to_tensor(part))
        tapes.set_graph_gradient(whole.op, lambda _, grad: self.enter(grad, layout))
        self.exits[whole.name] = layout
        return whole

    def mark(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation], given: Container[str]
    ) -> list[tf.Tensor]:
        """Marks the ops that lead to `outputs` and `effects`. Returns the batch's `outputs`."""
        replay = Replay(self.analysis, outputs, effects, _Either(given, self._seen))
        for tensor in replay.inputs:
            if tensor.name not in self._seen:
                self._note_given(tensor)
        if replay.ops:
            with tapes.stop_recording(), replay.ops[0].graph.as_default():
                for op in replay.ops:
                    self._rewire(op)
                    self._note(op)
                return [self._left(x) if x.name in self.own else x for x in outputs]
        return list(outputs)

    def _note_given(self, tensor: tf.Tensor) -> None:
        for names in (self._seen, self._varying, self.outside):
            names.add(tensor.name)
        if not isinstance(layout := layout_of(self.analysis, tensor), Same):
            self.cuts[tensor.name] = tensor, layout
            self.own.add(tensor.name)

    def _rewire(self, op: tf.Operation) -> None:
        if self._is_mark(op):
            return
        if op.type == "Reshape" and self._sums_nothing(op.inputs[0].op):
            copies.replace_input(op, 0, op.inputs[0].op.inputs[0])
        step = self.analysis.steps.get(op.name)
        takes_all = step is not None and step.role is Role.WHOLE and not step.pooling
        for place, tensor in enumerate(list(op.inputs)):
            if tensor.name in self.own and (takes_all or self._pooling(tensor)):
                copies.replace_input(op, place, self._left(tensor))
        is_own = any(each.name in self.own for each in op.inputs)
        if is_own and any(map(is_differentiable, op.outputs)):
            # A mark for each depth, or one part of a gradient would wait a stage for another.
            depth = max(self._depths[each.name] for each in op.inputs)
            for place, tensor in enumerate(list(op.inputs)):
                is_shared = tensor.name in self._varying and tensor.name not in self.own
                if is_shared and is_differentiable(tensor):
                    copies.replace_input(op, place, self._entered(tensor, depth))

    def _sums_nothing(self, op: tf.Operation) -> bool:
        """As at a skip connection, where a copy of the gradient would be kept for each branch."""
        if not undoes_broadcast(op):
            return False
        shapes = [self.shapes.get(each.name) for each in op.inputs[1].op.inputs]
        first, second = (
            shape and [Count("", n.factor) if isinstance(n, Count) else n for n in shape]
            for shape in shapes
        )
        return first is not None and first == second

    def _is_mark(self, op: tf.Operation) -> bool:
        return any(x.name in self.cuts or x.name in self.exits for x in op.outputs[:1])

    def _pooling(self, tensor: tf.Tensor) -> Pooling | None:
        step = self.analysis.steps.get(tensor.op.name)
        return step.pooling if step else None

    def _left(self, part: tf.Tensor) -> tf.Tensor:
        if (part.name, None) not in self._marks:
            pooled = {Pooling.SUM: Shared(), Pooling.MEAN: Averaged(), None: None}
            layout = pooled[self._pooling(part)] or layout_of(self.analysis, part)
            self._marks[part.name, None] = whole = self.leave(part, layout)
            self._note(whole.op)
        return self._marks[part.name, None]

    def _entered(self, whole: tf.Tensor, depth: int) -> tf.Tensor:
        if (whole.name, depth) not in self._marks:
            self._marks[whole.name, depth] = part = self.enter(whole, Shared())
            self._note(part.op)
        return self._marks[whole.name, depth]

    def _note(self, op: tf.Operation) -> None:
        inputs = [each.name for each in op.inputs if not self.analysis.is_static(each)]
        depth = max((self._depths[name] for name in inputs), default=0)
        is_exchange, is_mark = exchanges.exchange_of(op) is not None, self._is_mark(op)
        varies = is_exchange or is_mark or not self._varying.isdisjoint(inputs)
        for output in op.outputs:
            name, is_exit = output.name, output.name in self.exits
            self._seen.add(name)
            self._depths[name] = depth + is_exit
            self._varying.update([name] * varies)
            if not is_exit and (name in self.cuts or not self.own.isdisjoint(inputs)):
                self.own.add(name)
                self._note_shape(output)
            is_float = output.dtype.is_floating or output.dtype.is_complex
            is_summary = varies and is_float and name not in self.own
            if is_mark or is_exchange or is_summary or name in self.shapes:
                self.outside.add(name)

    def _note_shape(self, output: tf.Tensor) -> None:
        """A gradient asks for the shapes of many tensors whose values it does not need."""
        if output.op.type not in ("Shape", "ShapeN"):
            return
        tensor = output.op.inputs[output.value_index]
        try:
            shape = tuple(sizes.measured("Shape", tensor, self.analysis.rows.get(tensor.name)))
        except NotShown:
            return
        counts = [each for each in shape if isinstance(each, Count)]
        if None not in shape and all(n.is_exact and n.root in self._counted for n in counts):
            self.shapes[output.name] = shape


def undoes_broadcast(op: tf.Operation) -> bool:
    """Whether it is a gradient's sum over axes that only a run can tell. A reshape follows it."""
    return op.type == "Sum" and op.inputs[1].op.type == "BroadcastGradientArgs"


class _Either:
    def __init__(self, *containers: Container[str]) -> None:
        self._containers = containers

    def __contains__(self, name: object) -> bool:
        return any(name in each for each in self._containers)
