"""A trace of what Keras's own step computes, that changes nothing when it runs."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.compiler.graph import Graph
from tf_accum.compiler.schedule.findings import findings_of
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.schedule.trimming import trim
from tf_accum.compiler.trace.owners import STEP
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks import metrics, models
from tf_accum.frameworks.calls.naming import name_of, record_aside
from tf_accum.frameworks.calls.notes import tensors_in
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.internals import graphs, tapes
from tf_accum.overrides import overriding
from tf_accum.training.padding import stand_ins
from tf_accum.training.padding.bands import by_input
from tf_accum.training.sizing import rooms
from tf_accum.training.sizing.decisions import Room

FIXED_LENGTH = "needs sequences of one length"
FOR_EACH_TOKEN = Cause("the model", "predicts a value for each token, padding included")
GRADIENT = "the gradient"
_ONE_ROW = Tiles(1)
# All that the step gives or leaves, by whose code it comes from. `GRADIENT` has a summary.
Results = dict[str, list[Any]]


class Fails(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(str(cause))
        self.cause = cause


@dataclasses.dataclass
class Span:
    """A layer's call: the places of its first op and past its last, and what it has returned."""

    name: str
    start: int
    stop: int = 0
    outputs: Sequence[tf.Tensor] = ()


class Reading(NamedTuple):
    """What a run has given.

    Attributes:
        outputs: The model's, with their masks and logits.
        size: The number of values that all layers have returned.
        results: Only for a probe that is not cut.
    """

    outputs: list[Any]
    size: Any
    results: Results


class StandIn:
    """For one output's loss. It calls `on_call(loss, name, y_true, y_pred, sample_weight)`."""

    def __init__(self, on_call: Callable[..., Any], loss: Any, name: str) -> None:
        self._loss, self._call = loss, functools.partial(on_call, loss, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self._call(y_true, y_pred, sample_weight)


class StepProbe:
    """Its random draws are constant, and its weights have no zeros behind which padding could hide.

    Attributes:
        spans: In the order that they began.
        inputs: The traced tensors for the parts of the batch, by their places.
    """

    def __init__(
        self,
        model: keras.Model,
        name: str,
        data: Any,
        shaken: Sequence[Any] | None,
        cut: Collection[int],
        room: Room | None = None,
    ) -> None:
        """The parts at `cut` may have any length.

        `shaken` is from `degenerate_weights`. Without it, the trace is only for reading.
        With a `room`, the row is cut further to fit in that.
        """
        self._model, self._name, self._shaken, self._is_cut = model, name, shaken, bool(cut)
        self._flat, self._recording, self._room = tf.nest.flatten(data), Recording(), room
        data = tracing.stand_ins(rows.specs_of(data, any_rows=True))
        places = by_input(self._flat, dict.fromkeys(cut))
        try:
            record_aside(model, self._recording, self._step, data, places)
        except Exception as error:
            reason = f"cannot be traced for an unknown number of rows ({type(error).__name__})"
            if cut:
                reason = f"{FIXED_LENGTH}: it may use x.shape[1] in place of keras.ops.shape(x)[1]"
            raise Fails(Cause(self._recording.owners.failed or STEP, reason)) from error

    def run(self, flat: Sequence[Any], failure: str) -> Reading:
        """`failure` is the reason of a layer that raises an error."""
        return self._reading(flat, failure)

    def calls(self, flat: Sequence[Any], failure: str) -> list[list[Any]]:
        """What the layers have returned."""
        return self._calls(flat, failure)

    def run_trimmed(self, flat: Sequence[Any], lengths: Mapping[int, int]) -> Results:
        """As the step would run that padded row."""
        widths = {i: tf.constant([n]) for i, n in by_input(self._flat, lengths).items()}
        return self._trimmed(flat, FIXED_LENGTH, widths)

    @functools.cached_property
    def _reading(self) -> Callable[..., Any]:
        results = {} if self._is_cut else self._results
        return self._function(
            Reading(self._outputs, self._size, results), compares=not self._is_cut
        )

    @functools.cached_property
    def _calls(self) -> Callable[..., Any]:
        return self._function([list(span.outputs) for span in self.spans])

    @functools.cached_property
    def _trimmed(self) -> Callable[..., Any]:
        return self._function(self._results, compares=True, trims=True)

    def _function(
        self, nest: Any, *, compares: bool = False, trims: bool = False
    ) -> Callable[..., Any]:
        """Computes a nest of traced tensors. If it `compares`, any writes join its results."""
        recording = self._recording
        graph = recording.read(tensors := tf.nest.flatten(nest))
        writers = _without_effects(graph, keeps_values=compares)
        schedule = _ONE_ROW.schedule(graph, recording.parts * bool(trims or self._room))
        if trims and (cause := self._obstacle_in(schedule)):
            raise Fails(cause)
        if self._room:
            room = self._room._replace(
                rows=1, shapes=tuple((1, *x[1:])[: len(x)] for x in self._room.shapes)
            )
            fitting = rooms.fitting_for(self._model, recording, room, tensors)
            schedule = fitting.with_nests(schedule, room.bytes).schedule

        @tf.function(autograph=False, reduce_retracing=True)
        def run(parts: list[tf.Tensor], widths: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
            bands = functools.partial(Bands, tf.constant([0]), tf.constant([0, 1]), widths)
            arguments = [*parts, *recording.arguments[len(parts) :]]
            return _ONE_ROW.emit(parts, schedule, arguments, bands=bands)

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in graph.inputs[: recording.parts]]

        def call(flat: Sequence[Any], failure: str, widths: Any = None) -> Any:
            parts = [
                tf.constant(x) for x, own in zip(flat, self._flat, strict=True) if tf.is_tensor(own)
            ]
            function = run.get_concrete_function(specs, widths or {})
            try:
                values = [each.numpy() for each in function(parts, widths or {})]
            except tf.errors.ResourceExhaustedError:
                raise
            except tf.errors.OpError as error:
                raise Fails(Cause(_owner_of(error, graph), failure)) from error
            found = tf.nest.pack_sequence_as(nest, values[: len(tensors)])
            for name, value in zip(writers, values[len(tensors) :], strict=True):
                (found if trims else found.results).setdefault(name, []).append(value)
            return found

        return call

    def _obstacle_in(self, schedule: Schedule) -> Cause | None:
        parts, outputs = self._recording.parts, schedule.graph.outputs
        if self._name == "predict_step" and any(None in x.shape[1:] for x in outputs):
            return FOR_EACH_TOKEN
        return next(iter(findings_of(schedule, parts).causes), None) or trim(schedule, parts)

    def _step(self, data: Any) -> None:
        model, graph = self._model, graphs.current_graph()
        self.inputs = dict(enumerate(tf.nest.flatten(data)))
        self._results: Results = {}
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        measures = [] if self._name == "predict_step" else metrics.metrics_of(model)
        state = [(each, tf.zeros(each.shape, each.dtype)) for m in measures for each in m.variables]
        seeds = {id(each): seed for seed, each in enumerate(self._shaken or ())}
        sources = [
            stand_ins.shaken_value(each, seeds.get(id(each))) for each in model.trainable_weights
        ]
        state += zip(model.trainable_weights, sources, strict=True)
        with (
            keras.StatelessScope(state, collect_losses=True) as scope,
            tapes.observe_ops(stand_ins.constant_draws),
        ):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources := [each for each in sources if each.dtype.is_floating])
                with self._noting_calls():
                    predicted = models.forward(model, x, training=self._name == "train_step")
                losses = [] if self._name == "predict_step" else self._losses(y, predicted, weights)
            self._outputs = tensors_in(predicted, graph)
            if self._room:
                self._outputs = list(map(stand_ins.narrowed, self._outputs))
            if self._name == "predict_step":
                self._results["the model"] = list(filter(tf.is_tensor, tf.nest.flatten(predicted)))
            else:
                self._measure(y, predicted, weights)
        for each in model.non_trainable_weights:
            if (value := scope.get_current_value(each)) is not None:
                self._results[f"the variable {each.path!r}"] = [value]
        if self._name == "train_step" and self._shaken is not None and losses and sources:
            self._results[GRADIENT] = stand_ins.gradient_summary(
                tape.gradient(losses, sources), sources
            )
        distinct = {x.name: x for span in self.spans for x in span.outputs}
        self._size = tf.add_n([tf.size(x, tf.int64) for x in [0, *distinct.values()]])

    @contextlib.contextmanager
    def _noting_calls(self) -> Any:
        graph = tf.compat.v1.get_default_graph()
        self.spans: list[Span] = []

        def noting(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
            @tapes.hide_from_autograph
            @functools.wraps(call, updated=())
            def run(*args: Any, **kwargs: Any) -> Any:
                if tf.compat.v1.get_default_graph() is not graph:
                    return call(*args, **kwargs)
                self.spans.append(span := Span(name, graph.num_operations()))
                result = call(*args, **kwargs)
                span.stop = graph.num_operations()
                span.outputs = [each for each in tensors_in(result, graph) if each.shape.rank]
                return result

            return run

        with contextlib.ExitStack() as stack:
            for layer in models.layers_of(self._model):
                stack.enter_context(overriding(layer, call=noting(name_of(layer), layer.call)))
            yield

    def _losses(self, y: Any, predicted: Any, weights: Any) -> list[tf.Tensor]:
        def on_loss(loss: Any, name: str, *arguments: Any) -> Any:
            value = loss(*arguments)
            self._results.setdefault(f"the loss {name!r}", []).append(tf.reduce_sum(value))
            return value

        if (compiled := models.compiled_loss(self._model)) is not None:
            with models.calling_losses_through(compiled, functools.partial(StandIn, on_loss)):
                compiled(y, predicted, weights)
        self._results["an activity regulariser"] = list(map(tf.reduce_sum, self._model.losses))
        return tf.nest.flatten(self._results)

    def _measure(self, y: Any, predicted: Any, weights: Any) -> None:
        """The model's own predictions may hide the padding: they may all be wrong, or negative."""
        model, guesses = self._model, [functools.partial(stand_ins.guessed, x) for x in (0.9, 0.1)]
        for scores in (tf.nest.map_structure(guess, predicted) for guess in guesses):
            metrics.update_compiled(model, y, scores, weights)
            for metric in metrics.metrics_of(model):
                if not metrics.is_of_losses_or_metrics(model, metric):
                    state = [tf.convert_to_tensor(each.value) for each in metric.variables]
                    self._results.setdefault(f"the metric {metric.name!r}", []).extend(state)


def _without_effects(graph: Graph, *, keeps_values: bool) -> list[str]:
    """May make outputs of what the effects were given. Returns the owner of each of those."""
    nodes = [node for node in graph.nodes if node.effect > Effect.CHECKS]
    unused = [node for node in nodes if not any(value.users for value in node.outputs)]
    given = [(n, x) for n in unused * keeps_values for x in n.inputs if x.dtype.is_numpy_compatible]
    graph.outputs += [value for _, value in given]
    graph.drop_effects(unused)
    for node in graph.nodes:
        if node.effect in (Effect.SCATTERS, Effect.ASSIGNS):
            raise Fails(Cause(node.owner, "moves state in a way that a trial could not undo"))
    return [node.owner for node, _ in given]


def _owner_of(error: tf.errors.OpError, graph: Graph) -> str:
    """An emitted op has the name of the traced one, behind those of its loops."""
    failed = re.findall(r"\bnode ([\w./-]+)", error.message)
    nodes = (node for node in graph.nodes for name in failed if name.endswith(node.op.name))
    return max(nodes, key=lambda node: len(node.op.name), default=graph.nodes[-1]).owner
