"""A block's backward pass, as a function of the tensors that it needs from the forward pass."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.gradients import values_of
from tf_accum.internals import tapes
from tf_accum.saved_tensors.analysis import ancestors, fragile_inputs
from tf_accum.saved_tensors.recording import SHAPE_OPS, BlockRecording


class Backward:
    """A traced backward pass. It holds none of the forward pass's tensors."""

    def __init__(self, graph: tapes.BackwardGraph, kept: set[tf.Operation], seeds: int) -> None:
        self._seeds = [tensor.op for tensor in graph.inputs[:seeds]]
        self._gradients = graph.structured_outputs
        self._function = graph.finish(kept)

    @classmethod
    def trace(
        cls, recording: BlockRecording, outputs: Sequence[tf.Tensor]
    ) -> tuple["Backward", list[tf.Tensor], list[bool]]:
        """Traces the backward pass from `outputs`.

        Returns:
            The pass, the tensors to call it with, and for each whether it must be exact.
        """
        graph = tapes.BackwardGraph(SHAPE_OPS, recording.is_activation)
        graph.trace(
            lambda *seeds: recording.gradients(outputs, seeds),
            [tf.TensorSpec(output.shape, output.dtype) for output in outputs],
        )
        if graph.deferred_external_captures:
            raise NotImplementedError(
                "Saved-tensor hooks do not support a gradient that captures a value at call time."
            )
        # An op's gradient is built for all its inputs, wanted or not. Dropping the unwanted ones
        # is what keeps a frozen layer from saving its input.
        results = [*graph.inputs[: len(outputs)], *graph.outputs]
        kept = ancestors([*(tensor.op for tensor in results), *graph.control_outputs])
        external = {internal.op: tensor for tensor, internal in graph.captures}
        used = [tensor.op for tensor in graph.inputs[len(outputs) :] if tensor.op in kept]
        fragile = fragile_inputs(kept, set(used))
        # A loss may divide by a probability that leaves the block, where no analysis can see it.
        leaving = recording.probabilities_in(outputs)
        needed = [external[op] for op in used]
        exact = [op in fragile or tapes.tensor_id(external[op]) in leaving for op in used]
        return cls(graph, kept, len(outputs)), needed, exact

    def __call__(
        self, seeds: Sequence[tf.Tensor], needed: Sequence[tf.Tensor], reached: set[int]
    ) -> list[Any]:
        """Returns the gradient of each source: a tensor, `IndexedSlices` or `None`.

        Args:
            seeds: The gradient of each output.
            needed: Stand-ins for the tensors that `trace` returned.
            reached: The outputs that the loss depends on. A source that feeds none gets `None`.
        """
        values = iter(self._function(*seeds, *needed) or ())
        gradients = tf.nest.map_structure(
            lambda traced: None if traced is None else _like(traced, next(values)),
            self._gradients,
            expand_composites=True,
        )
        if len(reached) == len(seeds):
            return gradients
        live = {self._seeds[index] for index in reached}
        return [
            gradient if _depends_on(traced, live) else None
            for gradient, traced in zip(gradients, self._gradients, strict=True)
        ]


def _like(traced: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    value.set_shape(traced.shape)
    return value


def _depends_on(gradient: Any, seeds: set[tf.Operation]) -> bool:
    if gradient is None:
        return False
    return not seeds.isdisjoint(ancestors([values_of(gradient).op]))
