"""Updates that one native op makes, in the same pass as the window's last add."""

import abc
import math
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.keras3.optimizers import is_overwritten, loss_scale, loss_scaler, unwrapped
from tf_accum.native import raw_ops
from tf_accum.registry import ComponentSpec, VariableStore, Workspace, register
from tf_accum.updates.generic import Update
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.native import batch_arguments
from tf_accum.windows.window import MicroBatch


class Fused(Update):
    """Writes the Keras optimizer's own slots, so that either can carry on from the other."""

    better_than = ("GenericUpdate",)
    optimizer_types: ClassVar[tuple[type, ...]]

    @abc.abstractmethod
    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        """The op's rule, and its slots."""

    @abc.abstractmethod
    def rates(self, optimizer: Any) -> list[Any]:
        """The op's first three hyperparameters."""

    def objection(self, spec: ComponentSpec) -> str | None:
        wrapper = spec.options["optimizer"]
        optimizer = unwrapped(wrapper)
        if type(optimizer) not in self.optimizer_types or (
            wrapper is not optimizer and type(wrapper) is not keras.optimizers.LossScaleOptimizer
        ):
            names = " and ".join(kind.__name__ for kind in self.optimizer_types)
            return f"it reproduces only Keras's own {names}"
        for part in (wrapper, optimizer):
            if replaced := optimizers.replaced_methods(part):
                return f"the optimizer's {replaced[0]} has been replaced"
        if spec.options["strategy"]:
            return "it serves one replica"
        if spec.options["window_component"] != "NativeAccumulator":
            return "it needs NativeAccumulator's window"
        if spec.options.get("unmerged"):
            return (
                "it adds up repeated ids first, as Keras does not. Pass merge_rows=True to allow it"
            )
        for option in ("use_ema", "amsgrad"):
            if getattr(optimizer, option, False):
                return f"it does not reproduce {option}"
        for variable, tensor in zip(spec.options["variables"], spec.tensors, strict=True):
            if variable.constraint is not None:
                return f"{tensor.name} has a constraint"
            if is_overwritten(variable):
                return f"{tensor.name} is overwritten with its gradient"
            if tensor.dtype not in (tf.float32, tf.float64):
                return f"{tensor.name} is {tensor.dtype.name}"
            if optimizers.backend_variable(variable).device != spec.device:
                return f"{tensor.name} is not on {spec.device}"
        for slot in self.rule(optimizer)[1]:
            if optimizers.backend_variable(slot).device != spec.device:
                return f"the optimizer's {slot.name} is not on {spec.device}"
        return None

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        super().initialize(spec, variables, workspace)
        self._inner = unwrapped(self.optimizer)

    def run(self, state: Workspace, step: Step, trace: dict[str, Any] | None) -> Result:
        (window,) = step.windows
        batch = step.batches[0] if step.batches else MicroBatch([], measure=step.measure)
        scheduled = optimizers.has_schedule(self._inner)
        full = True
        if tf.executing_eagerly() or scheduled:
            held: Any = window.counters()
            count = int(held.count) if tf.executing_eagerly() else held.count
            # Only a window that is sized by weight needs that sum, which costs an op.
            sized = step.weight_per_update < math.inf
            weight = held.total_weight + batch.weight if sized else 0.0
            full = step.is_full(count + len(step.batches), weight)
        if tf.executing_eagerly() and not full:
            # Much cheaper than passing every variable and slot to an op that will not use them.
            held = window.add(batch, trace) if step.batches else held
            zero = tf.constant(0, tf.float64)
            norms = [held.squared_norm] if step.batches else []
            added = tf.constant(int(Outcome.ADDED), tf.int64)
            return Result(added, held.count, held.total_weight, norms, zero)

        def learning_rate() -> tf.Tensor:
            rate = self._inner.learning_rate
            return tf.cast(tf.convert_to_tensor(rate, dtype_hint=tf.float64), tf.float64)

        if scheduled:
            # A schedule is evaluated once an update, as it would be for the large batch.
            rate = tf.cond(full, learning_rate, lambda: tf.constant(0, tf.float64))
        else:
            rate = learning_rate()
        arguments = batch_arguments(batch)
        done = state.lookup("window").call(
            raw_ops.AccumulatorUpdate,
            **arguments,
            **self._settings(),
            steps=step.steps,
            weight_per_update=step.weight_per_update,
            learning_rate=rate,
            flush=not step.batches,
        )
        if step.batches:
            window.note_kinds(arguments["kinds"])
        self._count(done.outcome)
        norms = [done.squared_norm] if step.batches else []
        return Result(done.outcome, done.count, done.total_weight, norms, done.window_squared_norm)

    def _settings(self) -> dict[str, Any]:
        inner = self._inner
        rule, slots = self.rule(inner)
        limits = {
            "norm": inner.clipnorm,
            "global_norm": inner.global_clipnorm,
            "value": inner.clipvalue,
        }
        clip, limit = next(((k, v) for k, v in limits.items() if v and v > 0), ("none", 0.0))
        decay = 0.0 if inner.weight_decay is None else inner.weight_decay
        numbers = [*self.rates(inner), decay, limit]
        if not all(isinstance(number, int | float) for number in numbers):
            numbers = [tf.convert_to_tensor(n, dtype_hint=tf.float64) for n in numbers]
            numbers = tf.stack([tf.cast(number, tf.float64) for number in numbers])
        return {
            "variables": [optimizers.backend_variable(v).handle for v in self.variables],
            "slots": [optimizers.backend_variable(slot).handle for slot in slots],
            "iteration": tf.cast(inner.iterations, tf.int64),
            "loss_scale": loss_scale(self.optimizer),
            "hyperparameters": numbers,
            "rule": rule,
            "decay": [optimizers.decays(inner, variable) for variable in self.variables],
            "clip": clip,
            "skip_non_finite": loss_scaler(self.optimizer) is not None,
        }

    def _count(self, outcome: tf.Tensor) -> None:
        """Moves the counters that the optimizer's own `apply` would have moved."""
        updated = outcome == int(Outcome.UPDATED)
        iterations = optimizers.backend_variable(self._inner.iterations)
        iterations.assign_add(tf.cast(updated, iterations.dtype), read_value=False)
        if scaler := loss_scaler(self.optimizer):
            run = tf.convert_to_tensor(scaler.step_counter)
            skipped = outcome == int(Outcome.SKIPPED)
            grows = updated & (run == scaler.dynamic_growth_steps - 1)
            factor = tf.where(grows, 2.0, tf.where(skipped, 0.5, 1.0))
            scaler.dynamic_scale.assign(factor * tf.convert_to_tensor(scaler.dynamic_scale))
            longer = run + tf.cast(updated, run.dtype)
            scaler.step_counter.assign(tf.where(grows | skipped, tf.zeros_like(run), longer))


@register
class FusedAdam(Fused):
    """Adam and AdamW."""

    optimizer_types = (keras.optimizers.Adam, keras.optimizers.AdamW)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        return "adam", optimizers.adam_slots(optimizer)

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.beta_1, optimizer.beta_2, optimizer.epsilon]


@register
class FusedSgd(Fused):
    """SGD, with momentum or Nesterov's. Without momentum or decay it touches only given rows."""

    optimizer_types = (keras.optimizers.SGD,)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        if optimizer.momentum == 0:
            return "sgd", []
        return "nesterov" if optimizer.nesterov else "momentum", list(optimizer.momentums)

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.momentum, 0.0, 0.0]
