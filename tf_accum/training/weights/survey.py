"""Finds what keeps the gradients of a window's batches from adding up to those of a large one."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import Graph, Node, ancestors
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.schedule.mixing import COMPARES_ROWS, mixing_in
from tf_accum.compiler.trace.owners import STEP
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks import models
from tf_accum.frameworks.calls.naming import name_of, record_aside
from tf_accum.frameworks.calls.notes import tensors_in
from tf_accum.internals import tapes
from tf_accum.overrides import overriding
from tf_accum.training.weights.divisors import StandIn, is_summed, means_in


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a trace of the forward pass and the losses has shown.

    Attributes:
        causes: The code that is known to mix rows.
        judged: The names of that, and of the losses that return the plain mean of their rows.
    """

    causes: Sequence[Cause] = ()
    judged: Collection[str] = ()


def of_training(model: keras.Model, data: Any) -> Survey:
    """For what moves the weights in Keras's own step, whether or not the model runs that one."""
    if (rows.most_known(data) or 2) < 2:  # One row meets no other.
        data = tracing.stand_ins(rows.specs_of(data, any_rows=True))
    # A step of the model's own may give its `compute_loss` other arguments than Keras's would.
    for is_own in dict.fromkeys([models.has_own(model, "compute_loss"), False]):
        surveyor, recording = _Surveyor(model, is_own), Recording()
        try:
            record_aside(model, recording, surveyor.step, data)
        except Exception:  # If it is the model's own, the step will raise it again.
            continue
        return surveyor.judge(recording)
    return Survey()


class _Surveyor:
    def __init__(self, model: keras.Model, is_own: bool) -> None:
        self._model, self._is_own = model, is_own
        self._values: list[Any] = []
        self._means: dict[str, list[tf.Operation]] = {}

    def step(self, data: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns what must be row-wise, and any loss of the model's own."""
        model, graph, total = self._model, tf.compat.v1.get_default_graph(), None
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        predicted, compiled = models.forward(model, x, training=True), models.compiled_loss(model)
        with contextlib.ExitStack() as stack:
            if compiled is not None:
                wrap = functools.partial(StandIn, self._on_loss)
                stack.enter_context(models.calling_losses_through(compiled, wrap))
            if self._is_own:
                total = models.loss_of(model, x, y, predicted, weights, training=True)
            elif compiled is not None:
                compiled(y, predicted, weights)
        return tensors_in([predicted, self._values], graph), tensors_in(total, graph)

    def _on_loss(self, loss: Any, name: str, y_true: Any, y_pred: Any, weights: Any) -> Any:
        call = loss.call
        is_plain = weights is None and models.mask_of(y_pred) is None and not is_summed(loss)

        @tapes.hide_from_autograph
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._values.append(values := call(*args, **kwargs))
            if is_plain and tf.is_symbolic_tensor(values) and values.shape.rank == 0:
                self._means[f"the loss {name!r}"] = means_in(values)
            return values

        with overriding(loss, call=noting):
            return loss(y_true, y_pred, weights)

    def judge(self, recording: Recording) -> Survey:
        graph, means = recording.graph, {op for own in self._means.values() for op in own}
        graph.drop_effects(node for node in graph.nodes if node.effect == Effect.CHECKS)
        infer(graph)
        simplify(graph)
        layers = {name_of(layer): layer for layer in models.layers_of(self._model)}
        row_wise, causes = _needed_by(graph, len(recording.result[0])), []
        for node, cause in mixing_in(graph, recording.parts):
            # Any loss ends in a sum over rows. A term of the model's own has its own warning.
            matters = (node in row_wise and node.op not in means) or cause.reason == COMPARES_ROWS
            if matters and cause.is_certain and (self._is_own or cause.culprit != STEP):
                culprit = "compute_loss" if cause.culprit == STEP else cause.culprit
                causes.append(cause._replace(culprit=culprit, layer=layers.get(culprit)))
        even = [
            name
            for name, own in self._means.items()
            if own and all(op.inputs[0].shape[1:].is_fully_defined() for op in own)
        ]
        return Survey(list(dict.fromkeys(causes)), {*even, *(each.culprit for each in causes)})


def _needed_by(graph: Graph, outputs: int) -> set[Node]:
    """The nodes that lead to the first so many outputs, or to state that is no metric's."""
    writers = (node for node in graph.nodes if node.effect > Effect.CALLS_OUT)
    of_state = (node for node in writers if not node.owner.startswith("the metric"))
    return ancestors([*(value.node for value in graph.outputs[:outputs]), *of_state], graph.nodes)
