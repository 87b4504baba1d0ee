"""Runs a part of a traced graph on given values: eagerly, or by copying it to the current graph."""

import collections
from collections.abc import Callable, Container, Mapping, Sequence

import tensorflow as tf

from tf_accum.internals import copies
from tf_accum.rowwise import exchanges
from tf_accum.rowwise.analysis import Analysis

Run = Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]]


def run_whole(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """A `Run` for the values of the batch."""
    exchange = exchanges.exchange_of(op)
    return [exchange.run(inputs[0])] if exchange else copies.run(op, inputs)


class Replay:
    """The ops that lead to some outputs and effects, from the tensors whose names are `known`.

    Attributes:
        ops: In an order in which they can run.
        inputs: The known tensors that they use.
    """

    def __init__(
        self,
        analysis: Analysis,
        outputs: Sequence[tf.Tensor],
        effects: Sequence[tf.Operation],
        known: Container[str],
    ) -> None:
        self._analysis, self._outputs = analysis, outputs
        inputs: dict[str, tf.Tensor] = {}

        def makers(tensors: Sequence[tf.Tensor]) -> list[tuple[tf.Operation, bool]]:
            needed = [each for each in tensors if not analysis.is_static(each)]
            inputs.update((each.name, each) for each in needed if each.name in known)
            return [(each.op, False) for each in reversed(needed) if each.name not in known]

        self.ops: list[tf.Operation] = []
        seen, pending = set(), [*makers(outputs), *((op, False) for op in reversed(effects))]
        while pending:
            op, is_ready = pending.pop()
            if is_ready:
                self.ops.append(op)
            elif op.name not in seen:
                seen.add(op.name)
                pending += [(op, True), *makers(op.inputs)]
        self.inputs = list(inputs.values())

    def __call__(self, given: Mapping[str, tf.Tensor], run: Run) -> list[tf.Tensor]:
        """Returns the outputs. A value is let go after its last use."""
        values = {each.name: given[each.name] for each in self.inputs}
        uses = collections.Counter(each.name for op in self.ops for each in op.inputs)
        uses.update(each.name for each in self._outputs)

        def take(tensor: tf.Tensor) -> tf.Tensor:
            name = tensor.name
            if self._analysis.is_static(tensor):
                sizes = self._analysis.sizes[name]
                return tf.constant(sizes.astype(tensor.dtype.as_numpy_dtype), tensor.dtype)
            uses[name] -= 1
            return values[name] if uses[name] else values.pop(name)

        for op in self.ops:
            for output, value in zip(op.outputs, run(op, list(map(take, op.inputs))), strict=True):
                if uses[output.name]:
                    values.setdefault(output.name, value)
        return list(map(take, self._outputs))
