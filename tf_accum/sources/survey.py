"""Finds out whether Keras's own step on a batch is the sum of its steps on micro-batches."""

import contextlib
import dataclasses
import functools
import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.frameworks import kinds, metrics, models, stock
from tf_accum.frameworks.calls import declared
from tf_accum.frameworks.calls.notes import tensors_in
from tf_accum.internals import tapes
from tf_accum.overrides import overriding
from tf_accum.rowwise import sums
from tf_accum.rowwise.analysis import Analysis, is_counter
from tf_accum.rowwise.trace import Span, Trace, Untraceable
from tf_accum.sources.divisors import StandIn, is_summed


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a trace of the forward pass, the losses and the metrics has shown.

    Attributes:
        causes: The reasons why one pass may not give the batch's result.
        draws: For each random op in turn, whether it has numbers for each row.
        counters: The handles of the integer variables that the step moves, such as seeds.
        means: The losses that return the plain mean of their rows; and whether each row is known to
            have as many values in every batch.
    """

    causes: Sequence[Cause] = ()
    draws: Sequence[bool] = ()
    counters: Sequence[tf.Tensor] = ()
    means: Mapping[str, bool] = dataclasses.field(default_factory=dict)


def of_step(model: keras.Model, name: str, data: Any) -> Survey:
    """`name` is "train_step", "test_step" or "predict_step"."""
    if method := own_method(model, name):
        return Survey([Cause(f"the model's own {method}", "may compare rows")])
    if len(set(rows.known_counts(data).values())) > 1:
        return Survey([Cause("the batch", "has parts with different numbers of rows")])
    if name == "predict_step":
        return _Forecaster(model, training=False, with_metrics=False).survey(data)
    return _Surveyor(model, training=name == "train_step", with_metrics=True).survey(data)


def own_method(model: keras.Model, name: str) -> str | None:
    """The first that the model has in place of those in Keras's step of that name."""
    methods = [name] if name == "predict_step" else [name, "compute_loss", "compute_metrics"]
    return next((each for each in methods if models.has_own(model, each)), None)


def of_training(model: keras.Model, data: Any) -> Survey:
    """For what moves the weights in Keras's own step, whether or not the model runs that one."""
    if models.has_own(model, "compute_loss"):
        own = _OwnLossSurveyor(model, training=True, with_metrics=False)
        found = own.survey(data)
        # A step of the model's own may give it other arguments than Keras's would.
        if own.has_returned or not models.has_own(model, "train_step"):
            return found
    return _Surveyor(model, training=True, with_metrics=False).survey(data)


@dataclasses.dataclass
class _Values:
    """What a loss or a metric's function has returned."""

    name: str
    tensor: Any
    may_be_mean: bool


class _Surveyor:
    def __init__(self, model: keras.Model, *, training: bool, with_metrics: bool) -> None:
        self._model, self._training, self._with_metrics = model, training, with_metrics
        self._trace = Trace(model)

    def survey(self, data: Any) -> Survey:
        flat, trace = tf.nest.flatten(data), self._trace
        places = [i for i, part in enumerate(flat) if rows.has_rows(part)]

        def step(*parts: Any) -> None:
            given = dict(zip(places, parts, strict=True))
            self._step(tf.nest.pack_sequence_as(data, [given.get(*x) for x in enumerate(flat)]))

        generators = _python_generators() if self._model.built else None
        try:
            trace.record(step, [flat[i] for i in places])
        except Untraceable as error:
            return Survey([error.cause])
        self._note_added_losses()
        if tf.executing_eagerly():
            # In a graph, Python runs only while it is traced, whatever the plan.
            names = {id(span.owner): span.name for span in trace.spans}
            for owner in trace.attributes.with_new_state():
                name = names.get(id(owner), "the model's step")
                self._causes.append(Cause(name, "keeps state in Python"))
            if generators not in (None, _python_generators()):
                self._causes.append(Cause("the model's step", "draws from Python or NumPy"))
        trace.undo()
        return self._judge()

    def _step(self, data: Any) -> None:
        self._causes: list[Cause] = []
        self._values: list[_Values] = []
        self._needed: list[tf.Tensor] = []
        self._reductions: list[Any] = []
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        self._use(x, y, models.forward(self._model, x, training=self._training), weights)

    def _use(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        model = self._model
        self._needed += tensors_in(
            list(map(models.mask_of, tf.nest.flatten(predicted))), self._graph
        )
        if (compiled := models.compiled_loss(model)) is not None:
            with models.calling_losses_through(compiled, functools.partial(StandIn, self._on_loss)):
                compiled(y, predicted, weights)
        if self._with_metrics:
            with metrics.overriding_each(model, self._metric_methods):
                metrics.update_compiled(model, y, predicted, weights)

    @property
    def _graph(self) -> Any:
        return self._trace.graph

    def _on_loss(self, loss: Any, name: str, y_true: Any, y_pred: Any, weights: Any) -> Any:
        name, call = f"the loss {name!r}", loss.call
        if not kinds.is_stock(type(loss).__call__):
            self._causes.append(Cause(name, "has its own __call__"))
        is_plain = weights is None and models.mask_of(y_pred) is None and not is_summed(loss)

        @tapes.hide_from_autograph
        def noting(*args: Any, **kwargs: Any) -> Any:
            values = self._trace.within(name, loss, call, *args, **kwargs)
            self._values.append(_Values(name, values, is_plain))
            self._needed += tensors_in(models.mask_of(values), self._graph)
            return values

        self._reductions.append(loss.reduction)
        with overriding(loss, call=noting):
            return loss(y_true, y_pred, weights)

    def _metric_methods(self, metric: Any) -> dict[str, Any]:
        name, update = f"the metric {metric.name!r}", metric.update_state

        def update_state(y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
            within = functools.partial(self._trace.within, name, metric)
            if metrics.wraps_function(metric):
                values = within(metrics.values_of, metric, y_true, y_pred)
                self._values.append(_Values(name, values, sample_weight is None))
            elif not (stock.adds_up(metric, y_pred) or declared.is_trusted(metric)):
                within(update, y_true, y_pred, sample_weight=sample_weight)

        return {"update_state": update_state} if metrics.is_compiled(self._model, metric) else {}

    def _note_added_losses(self) -> None:
        """An activity regulariser adds its term after the layer's call, and `add_loss` within."""
        places = {op.name: place for place, op in enumerate(self._trace.ops)}
        for layer in models.layers_of(self._model):
            own = [span for span in self._trace.spans if span.owner is layer]
            for loss in models.added_losses(layer):
                place = places.get(loss.op.name, -1) if tf.is_symbolic_tensor(loss) else -1
                is_within = any(span.start <= place < span.stop for span in own)
                if is_within or not stock.is_sum_over_rows(layer.activity_regularizer):
                    self._causes.append(Cause(f"layer {layer.name!r}", "adds a loss of its own"))
                else:
                    self._needed += [output for span in own for output in span.outputs]
        is_unreduced = [reduction in (None, "none") for reduction in self._reductions]
        has_more = any(map(models.added_losses, models.layers_of(self._model)))
        has_more |= models.has_regularisers(self._model)
        if any(is_unreduced) and (has_more or not all(is_unreduced)):
            deed = "stands beside a reduced term, which Keras then counts for each row"
            self._causes.append(Cause("a loss with reduction=None", deed))

    def _judge(self) -> Survey:
        values = tensors_in([each.tensor for each in self._values], self._graph)
        analysis = Analysis.of(self._trace, [*values, *self._needed])
        needed, means, late = list(self._needed), {}, []
        for each in self._values:
            tensors = tensors_in(each.tensor, self._graph)
            is_scalar = len(tensors) == 1 and tensors[0].shape.rank == 0
            averaged = each.may_be_mean and is_scalar and sums.averaged_rows(analysis, tensors[0])
            if averaged:
                means[each.name] = all(x.shape.as_list().count(None) == 1 for x in averaged)
            elif not tensors or any(analysis.axis_of(tensor) != 0 for tensor in tensors):
                late.append(Cause(each.name, "does not return values for each row"))
            needed += averaged or tensors
        targets, counters = [each.op for each in needed], {}
        for step in analysis.steps.values():
            if step.span is None or step.effect <= Effect.CHECKS:
                continue
            summed = sums.summed_rows(analysis, step.op) if _is_metric(step.span) else None
            targets += [step.op] if summed is None else [each.op for each in summed]
            if summed is None and is_counter(step.op) and not step.cause:
                counters[step.op.inputs[0].name] = step.op.inputs[0]
        found = [step.cause for step in analysis.needed_by(targets) if step.cause]
        found += self._further_causes(analysis)
        graph = self._graph
        outer = {
            x.name: y for x, y in zip(graph.internal_captures, graph.external_captures, strict=True)
        }
        causes = [*filter(None, [analysis.opaque]), *found, *self._causes, *late]
        return Survey(
            list(dict.fromkeys(causes)),
            list(analysis.draws.values()),
            [outer[name] for name in counters if name in outer],
            means,
        )

    def _further_causes(self, analysis: Analysis) -> list[Cause]:
        return _checks_of_the_batch(analysis)


class _OwnLossSurveyor(_Surveyor):
    """Follows a model's own `compute_loss`, which may call layers, and pair each row with all."""

    has_returned = False

    def survey(self, data: Any) -> Survey:
        found = super().survey(data)
        # One that needs the number of rows is as a rule making labels for those pairs.
        causes = [
            Cause("compute_loss", cause.deed, cause.is_certain or not self.has_returned)
            if cause.culprit == "the model's step"
            else cause
            for cause in found.causes
        ]
        return dataclasses.replace(found, causes=causes)

    def _use(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        self.has_returned = False
        self._needed += tensors_in(predicted, self._graph)
        with contextlib.ExitStack() as stack:
            if (compiled := models.compiled_loss(self._model)) is not None:
                wrap = functools.partial(StandIn, self._on_loss)
                stack.enter_context(models.calling_losses_through(compiled, wrap))
            self._loss = models.loss_of(self._model, x, y, predicted, weights, training=True)
        self.has_returned = True

    def _further_causes(self, analysis: Analysis) -> list[Cause]:
        """Any loss ends in a sum over rows, and a term of its own has a warning for that."""
        steps = analysis.needed_by(each.op for each in tensors_in(self._loss, self._graph))
        pairs = [step.cause for step in steps if step.cause and step.cause.deed == "compares rows"]
        return pairs + super()._further_causes(analysis)


class _Forecaster(_Surveyor):
    """For the forward pass alone."""

    def _use(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        self._values += [_Values("the model", each, False) for each in tf.nest.flatten(predicted)]

    def _note_added_losses(self) -> None:
        pass


def _checks_of_the_batch(analysis: Analysis) -> list[Cause]:
    """An assertion about all of the rows holds for any of them. One about their sum may not."""
    checks = [s.op for s in analysis.steps.values() if s.span and s.effect == Effect.CHECKS]
    return [
        step.cause._replace(is_certain=False)
        for step in analysis.needed_by(checks)
        if step.cause and step.cause.is_certain and step.op.type != "All"
    ]


def _python_generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])


def _is_metric(span: Span) -> bool:
    return kinds.is_a(span.owner, kinds.METRIC)
