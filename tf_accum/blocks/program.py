"""Runs a traced call: its row-wise blocks in micro-batches, and the ops between them whole."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.blocks import loop
from tf_accum.blocks.block import Block
from tf_accum.blocks.borders import Borders
from tf_accum.blocks.replay import Replay
from tf_accum.blocks.schedule import Task, schedule
from tf_accum.blocks.summary import Summary
from tf_accum.blocks.sweep import Means, Sweep
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies
from tf_accum.rowwise.analysis import Analysis


class Program:
    """One run.

    Args:
        analysis: That of the graph.
        values: For its inputs and captures, by name.
        rows: The most that an input has, as an int64 scalar.

    Attributes:
        summaries: One for each block that has run.
    """

    def __init__(
        self, analysis: Analysis, values: dict[str, tf.Tensor], rows: Any, means: Means
    ) -> None:
        self._analysis, self._values, self._rows, self._means = analysis, values, rows, means
        self.summaries: list[Summary] = []

    def run(self, exposed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        for task in schedule(self._analysis, exposed):
            if task.roots and _has_activations(task):
                results = self._block(task)
            else:
                ops = task.effects if task.is_block else [task.steps[0].op]
                results = self._whole(task.outputs, ops)
            for output, result in zip(task.outputs, results, strict=True):
                self._values[output.name] = self._with_known_rows(output, result)
        return self._whole(exposed, [])

    def _whole(self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation]) -> Any:
        return Replay(self._analysis, outputs, effects, self._values)(self._values, self._run_op)

    def _run_op(self, op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        is_special = copies.has_custom_gradient(op) or copies.inner_graphs(op)
        if is_special and any(map(is_differentiable, op.outputs)):
            values = self._values | {x.name: own for x, own in zip(op.inputs, inputs, strict=True)}
            return Block(self._analysis, values, None).run(list(op.outputs))
        outputs = copies.run(op, inputs)
        if not is_special:
            copies.record(op, inputs, outputs)
        return outputs

    def _block(self, task: Task) -> list[tf.Tensor]:
        analysis, values = self._analysis, dict(self._values)
        inputs = Replay(analysis, task.outputs, task.effects, values).inputs
        roots = [_length(values[name], 0) for name in sorted(task.roots)]
        family = analysis.family(next(iter(task.roots)))
        lengths = [
            _length(values[each.name], rows.axis)
            for each in inputs
            if (rows := analysis.rows.get(each.name))
            and analysis.family(rows.length.root) == family
            and each.name not in task.roots
        ]
        cut = loop.Cut.of([*roots, *lengths], roots, self._rows, self._means.size)
        # Where one root is broadcast over another, a tensor may have the rows of either.
        is_even = len(roots) == 1 or all(isinstance(n, int) and n == roots[0] for n in roots)
        borders = Borders(analysis, task.roots if is_even else ())
        self.summaries.append(Summary({s.op.name: s.span.name for s in task.steps if s.span}))
        sweep = Sweep(borders, cut, self._means, self.summaries[-1])
        return Block(analysis, values, sweep).run(task.outputs, task.effects)

    def _with_known_rows(self, tensor: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """The code that follows may count on knowing what it would without a trace for any rows."""
        rows = self._analysis.rows.get(tensor.name)
        if rows and rows.length.is_exact and rows.length.root in self._values:
            length, shape = self._values[rows.length.root].shape[0], value.shape
            if length is not None and shape.rank and shape[rows.axis] is None:
                known = shape.as_list()
                known[rows.axis] = length * rows.length.factor
                return tf.ensure_shape(value, known)
        return value


def _has_activations(task: Task) -> bool:
    """A block that returns all that it computes would only lose time in a loop."""
    returned = {each.name for each in task.outputs}
    return any(
        step.op in task.effects
        or copies.inner_graphs(step.op)
        or any(is_differentiable(x) and x.name not in returned for x in step.op.outputs)
        for step in task.steps
    )


def _length(tensor: tf.Tensor, axis: int) -> Any:
    known = tensor.shape[axis] if tensor.shape.rank else None
    return tf.shape(tensor, tf.int64)[axis] if known is None else known
