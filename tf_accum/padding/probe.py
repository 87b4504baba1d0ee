"""A graph of a step's forward pass, losses and metrics, that changes nothing when it runs."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.causes import Cause
from tf_accum.frameworks import metrics, models
from tf_accum.frameworks.calls.notes import tensors_in
from tf_accum.internals import graphs, tapes
from tf_accum.rowwise import draws
from tf_accum.rowwise.trace import Span, Trace, Untraceable
from tf_accum.sources.divisors import Share, StandIn, Term, WatchedLoss

FIXED_LENGTH = "needs sequences of one length"
_FLAG = tf.TensorSpec([], tf.int32)


class Fails(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Reading(NamedTuple):
    """What a run has given.

    Attributes:
        outputs: The model's, with their masks and logits.
        terms: Those of the loss, each with its value.
        penalties: The values of the regularisers.
        states: The metrics, each with what it holds.
        calls: What each layer has returned, if that was asked for.
        size: The number of values in those.
    """

    outputs: list[Any]
    terms: list[tuple[Term, Any]]
    penalties: list[Any]
    states: list[tuple[Any, list[Any]]]
    calls: list[list[Any]]
    size: Any


class Probe:
    """Its random draws are constant, and its weights have no zeros behind which padding could hide.

    Attributes:
        spans: The layers' calls, as in a reading.
        inputs: The graph's tensors for the parts of the batch, by their places.
    """

    def __init__(
        self, model: keras.Model, name: str, data: Any, shaken: Sequence[Any], cut: Collection[int]
    ) -> None:
        """`shaken` is from `degenerate_weights`. The parts at `cut` may have any length."""
        self._model, self._name, self._shaken = model, name, shaken
        self._trace, flat = Trace(model), tf.nest.flatten(data)
        self._places = [i for i, part in enumerate(flat) if tf.is_tensor(part)]

        def step(keeps: tf.Tensor, *parts: tf.Tensor) -> Reading:
            self.inputs = dict(zip(self._places, parts, strict=True))
            own = [self.inputs.get(*each) for each in enumerate(flat)]
            with graphs.tracing_apart():
                return self._step(tf.nest.pack_sequence_as(data, own), keeps)

        specs = [rows.spec_of(flat[i], None, is_cut=i in cut) for i in self._places]
        try:
            self._template = self._trace.record(step, [_FLAG, *specs], runs=True)
        except Untraceable as error:
            deed = f"{FIXED_LENGTH}: it may use x.shape[1] in place of keras.ops.shape(x)[1]"
            raise Fails(error.cause._replace(deed=deed) if cut else error.cause) from error
        self._trace.undo()

    def run(self, flat: Sequence[Any], failure: str, *, with_calls: bool = False) -> Reading:
        """`failure` is the deed of a layer that raises an error."""
        given = [tf.constant(int(with_calls)), *(tf.constant(flat[i]) for i in self._places)]
        try:
            values = iter(self._trace.function(*given))
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            raise Fails(Cause(self._trace.owner_of(error), failure)) from error
        return tf.nest.map_structure(
            lambda leaf: next(values).numpy() if tf.is_symbolic_tensor(leaf) else leaf,
            self._template,
        )

    def _step(self, data: Any, keeps: tf.Tensor) -> Reading:
        model, graph = self._model, self._trace.graph
        self._terms: list[tuple[Term, Any]] = []
        self._states: dict[Any, list[Any]] = {}
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        measures = [] if self._name == "predict_step" else metrics.metrics_of(model)
        state = [(each, tf.zeros(each.shape, each.dtype)) for m in measures for each in m.variables]
        state += [(each, _shaken(each, seed)) for seed, each in enumerate(self._shaken)]
        with keras.StatelessScope(state, collect_losses=True), tapes.observe_ops(_constant_draws):
            predicted = models.forward(model, x, training=self._name == "train_step")
            self.spans: list[Span] = list(self._trace.spans)
            penalties = []
            if self._name != "predict_step":
                penalties = [tf.reduce_sum(each) for each in model.losses]
                self._measure(y, predicted, weights)
        outputs = [[x for x in span.outputs if x.shape.rank] for span in self.spans]
        distinct = {x.name: x for each in outputs for x in each}
        return Reading(
            tensors_in(predicted, graph),
            self._terms,
            penalties,
            list(self._states.items()),
            [[tf.gather(x, tf.range(keeps * tf.shape(x)[0])) for x in each] for each in outputs],
            tf.add_n([tf.size(x, tf.int64) for x in [keeps, *distinct.values()]]),
        )

    def _measure(self, y: Any, predicted: Any, weights: Any) -> None:
        model = self._model
        if (compiled := models.compiled_loss(model)) is not None:
            with models.calling_losses_through(compiled, functools.partial(StandIn, self._on_loss)):
                compiled(y, predicted, weights)
        # The model's own predictions may hide the padding: they may all be wrong, or negative.
        for sureness in (0.9, 0.1):
            guessed = tf.nest.map_structure(functools.partial(_guessed, sureness), predicted)
            with metrics.overriding_each(model, self._metric_methods):
                metrics.update_compiled(model, y, guessed, weights)
            for metric in metrics.metrics_of(model):
                if not metrics.is_of_losses_or_metrics(model, metric):
                    state = [tf.convert_to_tensor(each.value) for each in metric.variables]
                    self._states.setdefault(metric, []).extend(state)

    def _on_loss(self, loss: Any, name: str, *arguments: Any) -> Any:
        terms: list[Term] = []
        watched = WatchedLoss(loss, name, tf.constant(1, tf.float64), terms, Share(), ())
        value = self._trace.within(f"the loss {name!r}", loss, watched, *arguments)
        self._terms.append((terms[0], value))
        return value

    def _metric_methods(self, metric: Any) -> dict[str, Any]:
        within = functools.partial(self._trace.within, f"the metric {metric.name!r}", metric)
        return {"update_state": functools.partial(within, metric.update_state)}


def degenerate_weights(model: keras.Model) -> list[Any]:
    """The trainable ones that are constant or have zeros, as biases, gates and adapters begin."""
    found = []
    for variable in model.trainable_weights:
        value = tf.convert_to_tensor(variable.value)
        if value.dtype.is_floating and tf.reduce_any(_degenerate(value)):
            found.append(variable)
    return found


def _guessed(others: float, predicted: Any) -> Any:
    """Predicts 0.9 for class 1, and `others` for the rest."""
    if not (isinstance(predicted, tf.Tensor) and predicted.dtype.is_floating):
        return predicted
    shape = tf.shape(predicted)
    scores = tf.cast(tf.one_hot(1, shape[-1], 0.9, others), predicted.dtype)
    guessed = tf.ensure_shape(tf.broadcast_to(scores, shape), predicted.shape)
    models.set_notes(guessed, models.mask_of(predicted), None)
    return guessed


def _degenerate(value: tf.Tensor) -> tf.Tensor:
    """For each element, whether it is zero or the whole weight is constant."""
    return (value == 0) | (tf.reduce_min(value) == tf.reduce_max(value))


def _shaken(variable: Any, seed: int) -> tf.Tensor:
    value = tf.convert_to_tensor(variable.value)
    noise = tf.random.stateless_uniform(variable.shape, [seed, 0], 0.01, 0.1)
    return tf.where(_degenerate(value), value + tf.cast(noise, value.dtype), value)


def _constant_draws(op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
    """Dropout keeps every value. Noise is the same at any length, unless it is scaled by that."""
    if tf.compat.as_str(op) not in draws.OPS or not tf.is_symbolic_tensor(outputs[0]):
        return outputs
    like = outputs[0]
    value = inputs[4] if len(inputs) > 4 else np.asarray(0.99).astype(like.dtype.as_numpy_dtype)
    constant = tf.fill(inputs[0], value)
    constant.set_shape(like.shape)
    return [constant]
