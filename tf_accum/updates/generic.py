"""The update that works with every Keras optimizer."""

from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.internals import graphs
from tf_accum.registry import ComponentSpec, VariableStore, Workspace, register
from tf_accum.registry.builtin import Builtin
from tf_accum.updates import keras_update
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.accumulate import PortableAccumulator
from tf_accum.windows.window import Kind, Taken, kinds_of


class Update(Builtin):
    """Keeps the optimizer and its variables, and fills the trace.

    Attributes:
        window_factor: While a step runs, what to multiply the window's gradient by, if anything. It
            is no field of `Step`, which components may unpack.
    """

    stage = "Update"
    window_factor: tf.Tensor | None = None

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        self.optimizer = spec.options["optimizer"]
        self._call = spec.options.get("call", self.optimizer.apply)
        self.mean = spec.options["reduction"] == "MEAN"
        self.unmerged = spec.options.get("unmerged", False)
        self._single_batch = spec.options.get("single_batch", False)
        self._servers = spec.options.get("servers")
        self.variables = [variables.lookup(name) for name in variables.names()]

    def evaluate(
        self, state: Workspace, inputs: Step, trace: dict[str, Any] | None = None
    ) -> Result:
        result = self.run(state, inputs, trace)
        if trace is not None:
            trace[type(self).__name__] = result._asdict()
        return result

    def run(self, state: Workspace, step: Step, trace: dict[str, Any] | None) -> Result:
        """Adds to each window, then has `close` make the update if one is due."""
        if self.passes_window(step):
            outcome, weight, norm = self.close(state, step)
            norms = []
            for window, batch in zip(step.windows, step.batches, strict=True):
                with tf.device(window.spec.device):
                    grads = [gradients.distinct_rows(g) for g in batch.grads if batch.measure]
                    norms.append(gradients.squared_norm(grads))
            return Result(outcome, tf.constant(1, tf.int64), weight, norms, norm)
        if step.batches:
            pairs = zip(step.windows, step.batches, strict=True)
            states: list[Any] = [window.add(batch, trace) for window, batch in pairs]
        else:
            states = [window.counters() for window in step.windows]
        count, weight = states[0].count, self.weight_so_far(step, states)
        outcome, weight, norm = tf.cond(
            step.is_full(count, weight),
            lambda: self.close(state, step),
            lambda: _open(weight),
        )
        norms = [added.squared_norm for added in states] if step.batches else []
        return Result(outcome, count, weight, norms, norm)

    def weight_so_far(self, step: Step, states: list[Any]) -> tf.Tensor:
        return states[0].total_weight

    def close(self, state: Workspace, step: Step) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Takes the window and updates. Returns the outcome, the weight and the squared norm."""
        (window,) = step.windows
        taken = self.take(step, 0, keras_update.forms(window.seen))
        outcome, norm = self.apply(state, step, taken.grads, taken.held_kinds, self._servers)
        return outcome, taken.total_weight, norm

    def passes_window(self, step: Step) -> bool:
        """Whether the step's batches are all that the window would hold, and so need not enter."""
        return self._single_batch and bool(step.batches)

    def take(self, step: Step, replica: int, forms: list[Kind]) -> Taken:
        if not self.passes_window(step):
            taken = step.windows[replica].take(forms, None, 0.0)
            if self.window_factor is None:
                return taken
            return taken._replace(grads=gradients.each_times(taken.grads, self.window_factor))
        batch = step.batches[replica]
        weight = tf.convert_to_tensor(batch.weight, tf.float64)
        factor = batch.scale if self.mean else weight * batch.scale
        grads = list(batch.grads)
        if len(step.windows) > 1 or tf.is_tensor(factor) or factor != 1:
            # A replica that had no rows adds nothing, even NaN.
            factor = tf.where(weight > 0, tf.convert_to_tensor(factor, tf.float64), 0)
            grads = gradients.each_times(grads, factor)
        if not self.unmerged:
            grads = list(map(gradients.distinct_rows, grads))
        return Taken(
            grads, tf.constant(kinds_of(grads), tf.int64), tf.constant(1, tf.int64), weight
        )

    def apply(
        self, state: Workspace, step: Step, grads: Any, held: Any, strategy: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        doubts = state.scratch(keras_update.Doubts)
        if not self.passes_window(step):
            doubts.find(step.batches, held, len(self.variables))
        return keras_update.apply(
            self.optimizer,
            self._call,
            self.variables,
            grads,
            doubts,
            measure=step.measure,
            strategy=strategy,
        )


@register
class GenericUpdate(Update):
    """Takes the window and calls the optimizer itself."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return "it serves one replica" if spec.options.get("strategy") else None

    def run(self, state: Workspace, step: Step, trace: dict[str, Any] | None) -> Result:
        (window,) = step.windows
        is_portable = type(window.component) is PortableAccumulator
        if (
            not (graphs.under_xla() and is_portable and step.batches)
            or trace is not None
            or self.passes_window(step)
        ):
            return super().run(state, step, trace)
        # XLA fuses the last add with the update only if they are in one branch.
        (batch,), held = step.batches, window.counters()
        full = step.is_full(held.count + 1, held.total_weight + batch.weight)

        def add(closes: bool) -> Result:
            added = window.add(batch)
            outcome, weight, norm = self.close(state, step) if closes else _open(added.total_weight)
            return Result(outcome, added.count, weight, [added.squared_norm], norm)

        accepted = state.lookup("window").would_accept(batch)
        return tf.cond(full & accepted, lambda: add(closes=True), lambda: add(closes=False))


def _open(weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """What stands for the result of `close` while the window stays open."""
    return tf.constant(int(Outcome.ADDED), tf.int64), weight, tf.zeros_like(weight)
