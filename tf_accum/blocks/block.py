"""Runs a block in micro-batches, and keeps none of their activations.

Its gradient is another block, which computes them again. So is the gradient of that.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.blocks import loop, ties
from tf_accum.blocks.layouts import Along, Piece, Shared, Sizes
from tf_accum.blocks.replay import Replay
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, graphs, tapes
from tf_accum.rowwise import draws
from tf_accum.rowwise.analysis import Analysis
from tf_accum.tracing import Traced

# Outside XLA, the gradient of a branch is built from ops that XLA lacks.
_BRANCHES = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})


@dataclasses.dataclass
class Block:
    """Some of a traced graph's ops.

    Attributes:
        values: For the graph's tensors that are known, by name: those of the whole batch.
        layouts: Likewise, for each that is not `Shared`.
        cut: None for ops that take the whole batch, but whose gradient only their graph knows.
        compiles: Whether XLA is to compile the work on a micro-batch.
    """

    analysis: Analysis
    values: Mapping[str, tf.Tensor]
    layouts: Mapping[str, Shared]
    cut: loop.Cut | None
    compiles: bool = False

    def run(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation] = ()
    ) -> list[tf.Tensor]:
        replay = Replay(self.analysis, outputs, effects, self.values)
        sources = list(filter(is_differentiable, replay.inputs))
        given = [self.values[each.name] for each in sources]
        with tapes.stop_recording():
            held = _variables_in(given)
            results = self._forward(replay, outputs)

        def backward(grads: list[Any], wanted: Sequence[bool]) -> list[Any]:
            with _as_they_were(held):
                return self._backward(outputs, grads, replay.inputs, sources, wanted)

        return ties.tied(results, given, backward)

    def _layout(self, tensor: tf.Tensor) -> Shared:
        return self.layouts.get(tensor.name, Shared())

    def _forward(self, replay: Replay, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self.cut is None:
            return replay(self.values, copies.run)

        def compute(parts: dict[str, tf.Tensor], start: tf.Tensor, count: tf.Tensor) -> Any:
            def run(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
                if not self.analysis.draws.get(op.name):
                    return copies.run(op, inputs)
                return [draws.of_rows(op.type, inputs, op.outputs[0], start, count)]

            return replay({**self.values, **parts}, run)

        def on_piece(piece: Piece) -> Any:
            parts = {}
            for tensor in replay.inputs:
                if tensor.name in self.layouts:
                    parts[tensor.name] = self._layout(tensor).cut(self.values[tensor.name], piece)
                    parts[tensor.name].set_shape(tensor.shape)
            arguments = parts, piece.start, piece.count
            if self.compiles and not any(op.type in _BRANCHES for op in replay.ops):
                return Traced(compute, *arguments, jit_compile=True)(*arguments)
            return compute(*arguments)

        return loop.gather(on_piece, self.cut, outputs, list(map(self._layout, outputs)))

    def _backward(
        self,
        outputs: Sequence[tf.Tensor],
        grads: list[Any],
        inputs: Sequence[tf.Tensor],
        sources: Sequence[tf.Tensor],
        wanted: Sequence[bool],
    ) -> list[Any]:
        values, layouts, graph = dict(self.values), dict(self.layouts), outputs[0].graph
        live = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]
        asked = [each for each, is_wanted in zip(sources, wanted, strict=True) if is_wanted]
        with tapes.stop_recording(), graph.as_default():
            seeds = [copies.placeholder_like(x) for x, _ in live]
            found = graphs.gradients([x for x, _ in live], asked, seeds, inputs)
            parts = [
                self._parts(source, grad, layouts)
                for source, grad in zip(asked, found, strict=True)
            ]
        values |= {
            own.name: outer
            for outer, own in zip(graph.external_captures, graph.internal_captures, strict=True)
            if own.name not in values
        }
        for (output, grad), seed in zip(live, seeds, strict=True):
            values[seed.name] = tf.convert_to_tensor(grad)
            if output.name in layouts:
                layouts[seed.name] = layouts[output.name]
        flat = [part for each in parts for part in each]
        block = dataclasses.replace(self, values=values, layouts=layouts)
        results = iter(block.run(flat) if flat else ())
        wholes = iter([_gradient_from([next(results) for _ in each]) for each in parts])
        return [next(wholes) if is_wanted else None for is_wanted in wanted]

    def _parts(self, source: tf.Tensor, grad: Any, layouts: dict[str, Shared]) -> list[tf.Tensor]:
        """The tensors that make up a gradient, whose layouts it notes."""
        if grad is None:
            return []
        if source.name in layouts or not isinstance(grad, tf.IndexedSlices):
            dense = tf.identity(tf.convert_to_tensor(grad))
            if source.dtype != tf.resource:
                dense.set_shape(source.shape)
            if source.name in layouts:
                layouts[dense.name] = layouts[source.name]
            return [dense]
        # Keras's optimizers tell one slice from two that add up to it, so all are kept.
        values, ids, shape = map(tf.identity, (grad.values, grad.indices, grad.dense_shape))
        layouts[values.name] = layouts[ids.name] = Along(0, is_even=False)
        layouts[shape.name] = Sizes(False)
        return [values, ids, shape]


def _gradient_from(parts: Sequence[tf.Tensor]) -> Any:
    return tf.IndexedSlices(*parts) if len(parts) > 1 else next(iter(parts), None)


def _variables_in(tensors: Sequence[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The handle and the value of each float variable that a block reads for itself."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return []  # No step updates them, and other workers share them.
    dtypes = [(each, copies.variable_dtype(each)) for each in tensors]
    return [(handle, copies.read(handle)) for handle, kind in dtypes if kind and kind.is_floating]


@contextlib.contextmanager
def _as_they_were(held: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> Iterator[None]:
    """A step may update a variable and then ask an earlier tape for another gradient."""
    with tapes.stop_recording():
        latest = [(handle, copies.read(handle)) for handle, _ in held]
    try:
        for handle, value in held:
            copies.assign(handle, value)
        yield
    finally:
        for handle, value in latest:
            copies.assign(handle, value)
