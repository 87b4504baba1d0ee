"""What a trace of the step, for any number of rows, says about a window of its batches."""

import dataclasses
import functools
import pickle
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.additive.likeness import difference
from tf_accum.compiler.additive.proof import Proof, is_of_metric, prove
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.emit.parts import evaluate, leading_to
from tf_accum.compiler.graph import MARKER, Value, within
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.trace.markers import tensors_in, with_tensors
from tf_accum.compiler.trace.owners import STEP
from tf_accum.compiler.trace.recording import Recording
from tf_accum.distribute.shares import any_rows
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import attributes
from tf_accum.frameworks.calls.naming import record_aside
from tf_accum.frameworks.keras3.optimizers import loss_scaler
from tf_accum.internals import copies
from tf_accum.training.accumulation import Accumulation
from tf_accum.training.padding import fillers
from tf_accum.training.plans.compiled import Deferred
from tf_accum.training.plans.deferring import run_deferring
from tf_accum.training.plans.gathering import UpdateMarker, lookups_in
from tf_accum.training.plans.plan import Batch
from tf_accum.training.source import GradientSource
from tf_accum.windows.window import Kind

# No axis is likely to have this size by chance.
_SOME_ROWS = 23


@dataclasses.dataclass
class Survey:
    """It holds for the batches that fit the spec which it was traced for.

    Attributes:
        causes: Why the batches' gradients may not add up to the joined batch's.
        causes_with_one: Those that hold even for a window of one batch.
        recording: None if no step could be traced.
        is_sum_of_means: Whether the user has asked for that, which no joined batch gives.
        counts_padding: Whether the batch marks padding, which the loss's divisor includes.
        fillers: For each of the batch's parts that marks padding, its value there.
        moves_python: Whether the step changes a layer's numbers, or Python's or NumPy's generator.
        grads: The gradients in its graph, as `prove` takes them.
    """

    causes: Sequence[Cause]
    causes_with_one: Sequence[Cause] = ()
    proof: Proof = dataclasses.field(default_factory=lambda: Proof(()))
    recording: Recording | None = None
    is_sum_of_means: bool = False
    counts_padding: bool = False
    fillers: dict[int, Any] = dataclasses.field(default_factory=dict)
    moves_python: bool = False
    grads: dict[int, list[Value]] = dataclasses.field(default_factory=dict)

    def divisor(self, batch: Any) -> tf.Tensor | None:
        """What the loss divides by, as a float64. For a sum, that is the tokens of its mask."""
        counts, mask = self.proof.divisor, self.proof.mask
        if not counts:
            is_masked = mask is not None and not self.proof.is_mean
            own = self._evaluate(batch, [mask]).whole(mask) if is_masked else None
            return None if own is None else tf.math.count_nonzero(own, dtype=tf.float64)
        scope = self._evaluate(batch, [x.source for x in counts if isinstance(x.source, Value)])
        products = [tf.constant(1, tf.float64)] * 2
        for count in counts:
            is_total = isinstance(count.source, Value)
            own = (
                tf.reduce_sum(scope.whole(count.source))
                if is_total
                else scope.sizes.of(count.source)
            )
            products[count.power < 0] *= tf.cast(own, tf.float64)
        return tf.math.divide_no_nan(*products)

    def constants(self, batch: Any) -> dict[int, tf.Tensor]:
        """By their places, the parts of summed gradients that do not depend on the batch."""
        if self.proof.is_mean or not self.proof.sums:
            return {}
        zeros = {x: tf.zeros(x.shape, x.dtype) for own in self.proof.sums.values() for x in own}
        grads = {i: self.grads[i][0] for i in self.proof.sums}
        scope = self._evaluate(batch, list(grads.values()), zeros)
        return {i: scope.whole(value) for i, value in grads.items()}

    def zero_logs(self) -> Any:
        """Those that have the step's names and shapes."""
        assert self.recording is not None
        shapes = iter(
            [size or 0 for size in x.shape] if x.shape.rank else [] for x in self.recording.outputs
        )
        return with_tensors(self.recording.result, lambda x: tf.zeros(next(shapes), x.dtype))

    def logs(self, batch: Any) -> Any:
        """Eagerly: what the step would return. None if that cannot be had without an effect."""
        if self.recording is None:
            return None
        graph = self.recording.graph
        writers = [x for x in graph.nodes if is_of_metric(x) and x.effect > Effect.DRAWS]
        needed = leading_to(graph, [*(value.node for value in graph.outputs), *writers])
        for node in within(needed):
            is_write = node.effect in (Effect.SCATTERS, Effect.ASSIGNS) and not is_of_metric(node)
            if is_write or node.kind == MARKER or node.effect == Effect.CALLS_OUT:
                return None
        pairs = zip(graph.inputs, self.recording.arguments, strict=True)
        written = {value for node in writers for value in node.inputs}
        held = copies.snapshot([x for own, x in pairs if own in written and x.dtype == tf.resource])
        try:
            results = map(
                self._evaluate(batch, graph.outputs, effects=writers).whole, graph.outputs
            )
        finally:
            copies.restore(held)
        return with_tensors(self.recording.result, lambda _: next(results))

    def _evaluate(self, batch: Any, wanted: Any, given: Any = None, effects: Any = ()) -> Any:
        recording = self.recording
        assert recording is not None
        arguments = [*tensors_in(batch), *recording.arguments[recording.parts :]]
        inputs = dict(zip(recording.graph.inputs, arguments, strict=True))
        return evaluate(recording.graph, inputs | (given or {}), wanted, effects)


def take(source: GradientSource, to: Accumulation, specs: Any) -> Survey:
    """In a replica. Where the model's own step has no graph, Keras's shows what it can."""
    model, causes = source.model, list[Cause]()
    stock = functools.partial(keras.Model.train_step, model)
    steps = [source.step]
    if models.has_own(model, "train_step"):
        steps = steps * (not model.run_eagerly) + [stock] * model.built
    for step in steps:
        try:
            found = _traced(dataclasses.replace(source, step=step), to, specs)
        except tf.errors.ResourceExhaustedError:
            raise
        except Exception as error:  # If it is the model's own, the step will raise it again.
            reason = f"cannot be traced for any number of rows ({type(error).__name__})"
            causes = causes or [Cause(STEP, reason)]
        else:
            return dataclasses.replace(found, causes=[*causes, *found.causes])
    return Survey(causes)


def _record(source: GradientSource, to: Accumulation, specs: Any) -> tuple[Any, ...]:
    """Returns the recording, its `Deferred`, its batch, and whether it has moved Python's state."""
    model, recording = source.model, Recording(is_of_step=True)
    deferred, found = Deferred(recording.markers), list[Any]()

    def run(data: Any) -> Any:
        before = _python_state(model)
        with tf.device(None):  # Any replica may evaluate a part of it.
            logs = run_deferring(Batch(data, None, source, to), deferred, data, pools=False)
        found.extend([data, before != _python_state(model)])
        return logs

    record_aside(model, recording, run, tracing.stand_ins(specs))
    return recording, deferred, *found


def _traced(source: GradientSource, to: Accumulation, specs: Any) -> Survey:
    recording, deferred, data, moves_python = _record(source, to, specs)
    infer(graph := recording.graph)
    simplify(graph)
    parts, masks = dict(enumerate(tf.nest.flatten(data))), fillers.masks_in(source.model, data)
    marks = fillers.find(data, masks, parts, {x.op for x in graph.nodes if not is_of_metric(x)})
    if (update := deferred.only_update_in(graph)) is None:
        cause = Cause(STEP, "does not call the model's optimizer just once", True)
        return Survey([cause], recording=recording, fillers=marks)
    grads = {
        i: own if len(own) == 1 else [value for pair in lookups_in(*own) for value in pair]
        for i, own in update.values().items()
    }
    proof = prove(graph, recording.parts, update.node, grads)
    is_sum_of_means = to.must_sum and proof.is_mean and not update.has_weight
    of_slices = list(_of_slices(to, update))
    causes = [*proof.causes, *(() if update.has_weight else _of_weight(to, proof)), *of_slices]
    by_size = not any(isinstance(each.source, Value) for each in proof.divisor)
    return Survey(
        causes or _with_known_rows(source, to, specs, recording),
        of_slices,
        proof,
        recording,
        is_sum_of_means,
        proof.is_mean and by_size and bool(marks),
        marks,
        moves_python,
        grads,
    )


def _with_known_rows(
    source: GradientSource, to: Accumulation, specs: Any, of_any_rows: Recording
) -> list[Cause]:
    def known(spec: Any) -> Any:
        has_rows = isinstance(spec, tf.TensorSpec) and spec.shape.rank
        return rows.spec_of(spec, _SOME_ROWS) if has_rows else spec

    try:
        other = _record(source, to, tf.nest.map_structure(known, specs))[0]
    except Exception as error:
        return [Cause(STEP, f"fails for {_SOME_ROWS} rows ({type(error).__name__})")]
    cause = difference(of_any_rows.read(of_any_rows.outputs), other.graph, other.parts)
    return [cause] if cause else []


def _python_state(model: keras.Model) -> bytes:
    numbers = [
        each
        for layer in models.layers_of(model)
        for each in attributes.leaves(vars(layer))
        if isinstance(each, int | float) and not isinstance(each, bool)
    ]
    return pickle.dumps([numbers, attributes.python_generators()]) if model.run_eagerly else b""


def _of_weight(to: Accumulation, proof: Proof) -> list[Cause]:
    causes = list(proof.causes_of_weight)
    if proof.is_mean == to.summing and not (to.must_sum or causes or proof.causes):
        kind = "a mean" if proof.is_mean else "a sum"
        causes.append(Cause("the loss", f"is {kind}, unlike what was compiled", True))
    if proof.is_mean and loss_scaler(to.optimizer):
        causes.append(Cause("the loss", "is scaled, and would overflow sooner in a small batch"))
    return causes


def _of_slices(to: Accumulation, update: UpdateMarker) -> list[Cause]:
    names = [
        x.name
        for x, own in zip(to.variables.specs, update.kinds, strict=True)
        if own == Kind.SPARSE
    ]
    reason = "are squared or clipped one by one, unless you pass merge_rows=True"
    return [Cause(f"the repeated ids of {x!r}", reason, True) for x in names if to.merges_slices]


def specs_of(batch: Any) -> Any:
    """For any number of rows. The batch's parts may be specs themselves."""

    def spec(part: Any) -> Any:
        if isinstance(part, tf.TypeSpec):
            shape = getattr(part, "shape", None)
            if isinstance(part, tf.OptionalSpec) or part.value_type is type(None):
                return None
            return any_rows(part) if isinstance(shape, tf.TensorShape) and shape.rank else part
        is_typed = tf.is_tensor(part) or isinstance(part, tf.experimental.ExtensionType)
        return spec(tf.type_spec_from_value(part)) if is_typed else part

    return tf.nest.map_structure(spec, batch)
