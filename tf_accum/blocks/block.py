"""Runs a block in micro-batches, and keeps little or nothing of their activations.

Its gradient is another block, which computes them again. So is the gradient of that.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.blocks.replay import Replay, run_whole
from tf_accum.blocks.sweep import Sweep
from tf_accum.compiler.effects import UNKEPT
from tf_accum.compiler.trace import ties
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, graphs, tapes
from tf_accum.rowwise.analysis import Analysis


@dataclasses.dataclass
class Block:
    """Some of a traced graph's ops.

    Attributes:
        values: For the graph's tensors that are given, by name: those of the whole batch.
        earlier: What the pass before has left, if anything. None is for ops that take the whole
            batch, but whose gradient only their graph knows.
    """

    analysis: Analysis
    values: Mapping[str, tf.Tensor]
    earlier: Sweep | None
    is_forward: bool = True

    def run(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation] = ()
    ) -> list[tf.Tensor]:
        sweep = self.earlier and self.earlier.following(self.values)
        if sweep:
            outputs = sweep.borders.mark(outputs, effects, self.values)
        replay = Replay(self.analysis, outputs, effects, self.values)
        sources = list(filter(is_differentiable, replay.inputs))
        given = [self.values[each.name] for each in sources]
        with tapes.stop_recording():
            held = _variables_in(given)
            if sweep:
                results = sweep.run(outputs, effects, is_forward=self.is_forward)
            else:
                results = replay(self.values, run_whole)

        compiled = graphs.current_graph() if graphs.under_xla() else None

        def backward(grads: list[Any], wanted: Sequence[bool]) -> list[Any]:
            asked = [each for each, is_wanted in zip(sources, wanted, strict=True) if is_wanted]
            # A tape outside a compiled function makes another, and no list can pass between them.
            is_apart = compiled is not None and compiled is not graphs.current_graph()
            earlier = dataclasses.replace(sweep, kept={}) if sweep and is_apart else sweep
            marking = graphs.as_under_xla() if is_apart else contextlib.nullcontext()
            with marking, _as_they_were(held):
                found = iter(self._backward(earlier, outputs, grads, replay.inputs, asked))
            return [next(found) if is_wanted else None for is_wanted in wanted]

        return ties.tied(results, given, backward)

    def _backward(
        self,
        sweep: Sweep | None,
        outputs: Sequence[tf.Tensor],
        grads: list[Any],
        inputs: Sequence[tf.Tensor],
        asked: Sequence[tf.Tensor],
    ) -> list[Any]:
        values, graph = dict(self.values), outputs[0].graph
        live = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]
        with tapes.stop_recording(), graph.as_default():
            seeds = [copies.placeholder_like(x) for x, _ in live]
            found = graphs.gradients([x for x, _ in live], asked, seeds, inputs)
            parts = [_parts(sweep, *each) for each in zip(asked, found, strict=True)]
        values |= {
            own.name: outer
            for outer, own in zip(graph.external_captures, graph.internal_captures, strict=True)
            if own.name not in values
        }
        for (_, grad), seed in zip(live, seeds, strict=True):
            values[seed.name] = tf.convert_to_tensor(grad)
        flat = [part for each in parts for part in each]
        results = iter(Block(self.analysis, values, sweep, False).run(flat) if flat else ())
        return [_gradient_from([next(results) for _ in each]) for each in parts]


def _parts(sweep: Sweep | None, source: tf.Tensor, grad: Any) -> list[tf.Tensor]:
    """The tensors that make up the batch's gradient."""
    if grad is None:
        return []
    if sweep and source.name in sweep.borders.cuts:
        grad = tf.convert_to_tensor(grad)
        grad.set_shape(source.shape)
        return [sweep.borders.leave(grad, sweep.borders.cuts[source.name][1])]
    if isinstance(grad, tf.IndexedSlices):
        return [grad.values, grad.indices, grad.dense_shape]
    if source.dtype != tf.resource:
        grad.set_shape(source.shape)
    return [grad]


def _gradient_from(parts: Sequence[tf.Tensor]) -> Any:
    return tf.IndexedSlices(*parts) if len(parts) > 1 else next(iter(parts), None)


def _variables_in(tensors: Sequence[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The handle and the value of each float variable that a block reads for itself."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return []  # No step updates them, and other workers share them.
    dtypes = [(each, copies.variable_dtype(each)) for each in tensors]
    return copies.snapshot(handle for handle, kind in dtypes if kind and kind.is_floating)


@contextlib.contextmanager
def _as_they_were(held: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> Iterator[None]:
    """A step may update a variable and then ask an earlier tape for another gradient."""
    with tapes.stop_recording():
        latest = copies.snapshot(handle for handle, _ in held)
    try:
        _assign(held)
        yield
    finally:
        _assign(latest)


def _assign(values: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> None:
    with tf.name_scope(UNKEPT):
        copies.restore(values)
