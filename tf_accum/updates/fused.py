"""Updates that one native op makes: with the window's last add, or after the all-reduce."""

import abc
import functools
import math
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.keras3.optimizers import is_overwritten, loss_scale, loss_scaler, unwrapped
from tf_accum.native import raw_ops
from tf_accum.registry import ComponentSpec, VariableStore, Workspace
from tf_accum.updates.keras_update import Doubts
from tf_accum.updates.replicated import AcrossReplicas
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.native import NativeWindow, batch_arguments
from tf_accum.windows.window import MicroBatch

# It vanishes beside a weight of 1, and its inverse is exact.
_TINY_WEIGHT = 2.0**-80


class Fused(AcrossReplicas):
    """Writes the Keras optimizer's own slots, so that either can carry on from the other.

    Attributes:
        optimizer_types: Those that it reproduces. Their subclasses may differ, and do not count.
        lazy: Whether the rows that a sparse gradient lacks stay as they are, whatever Keras does.
    """

    better_than = ("GenericUpdate", "ReplicatedUpdate")
    optimizer_types: ClassVar[tuple[type, ...]]
    lazy: ClassVar[bool] = False

    @abc.abstractmethod
    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        """The op's rule, and its slots."""

    @abc.abstractmethod
    def rates(self, optimizer: Any) -> list[Any]:
        """The op's first three hyperparameters."""

    def gives_way(self) -> bool:
        return type(self).__module__.startswith("tf_accum.")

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
        if optimizers.accumulates(optimizer):
            return "the optimizer has gradient_accumulation_steps"
        if spec.options["window_component"] != "NativeAccumulator":
            return "it needs NativeAccumulator's window"
        strategy = spec.options["strategy"]
        place = "each replica's device" if strategy else spec.device

        def is_in_place(variable: Any) -> bool:
            own = optimizers.backend_variable(variable)
            return replicas.is_on_each(strategy, own) if strategy else own.device == spec.device

        for variable, tensor in zip(spec.options["variables"], spec.tensors, strict=True):
            if variable.constraint is not None:
                return f"{tensor.name} has a constraint"
            if is_overwritten(variable):
                return f"{tensor.name} is overwritten with its gradient"
            if tensor.dtype not in (tf.float32, tf.float64):
                return f"{tensor.name} is {tensor.dtype.name}"
            if not is_in_place(variable):
                return f"{tensor.name} is not on {place}"
        try:
            slots = self._rule_with_averages(optimizer)[1]
        except LookupError as error:
            return str(error)
        for slot in slots:
            if not is_in_place(slot):
                return f"the optimizer's {slot.name} is not on {place}"
        return None

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        super().initialize(spec, variables, workspace)
        self._inner = unwrapped(self.optimizer)

    def run(self, state: Workspace, step: Step, trace: dict[str, Any] | None) -> Result:
        if self._strategy:
            return super().run(state, step, trace)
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

        if scheduled:
            # A schedule is evaluated once an update, as it would be for the large batch.
            rate = tf.cond(full, self._learning_rate, lambda: tf.constant(0, tf.float64))
        else:
            rate = self._learning_rate()
        arguments, settings = batch_arguments(batch), self._settings(step, 0)
        if self.window_factor is not None:
            settings["loss_scale"] /= self.window_factor
        done = state.lookup("window").call(
            raw_ops.AccumulatorUpdate,
            **arguments,
            **settings,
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

    def apply(
        self, state: Workspace, step: Step, grads: Any, held: Any, strategy: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each replica's window, now empty, takes the reduced gradients as a window of one."""
        doubts = Doubts()
        if not self.passes_window(step):
            doubts.find(step.batches, held, len(self.variables))
        rate, done = self._learning_rate(), []
        for replica, lazy_window in enumerate(step.windows):
            window = lazy_window.window()
            own = [replicas.part_for(strategy, grad, replica) for grad in grads]
            with tf.device(lazy_window.spec.device):
                for i, had_gradient in doubts.items():
                    tf.cond(had_gradient, functools.partial(_enter, window, own, i), lambda: None)
                    own[i] = None
                done.append(
                    window.call(
                        raw_ops.AccumulatorUpdate,
                        **batch_arguments(MicroBatch(own, measure=step.measure)),
                        **self._settings(step, replica),
                        steps=1,
                        weight_per_update=math.inf,
                        learning_rate=rate,
                    )
                )
        # They are all the same, but what follows must wait for each.
        outcome = tf.reduce_max([each.outcome for each in done])
        self._count(outcome)
        return outcome, done[0].window_squared_norm

    def _learning_rate(self) -> tf.Tensor:
        return _float64(self._inner.learning_rate)

    def _rule_with_averages(self, optimizer: Any) -> tuple[str, list[Any]]:
        rule, slots = self.rule(optimizer)
        averages = optimizers.slots(optimizer, "average") if optimizer.use_ema else []
        return rule, [*slots, *averages]

    def _settings(self, step: Step, replica: int) -> dict[str, Any]:
        def handle(variable: Any) -> tf.Tensor:
            own = optimizers.backend_variable(variable)
            return replicas.part_for(self._strategy, own, replica).handle

        inner = self._inner
        rule, slots = self._rule_with_averages(inner)
        clip, limit = optimizers.clipping(inner)
        decay = 0.0 if inner.weight_decay is None else inner.weight_decay
        numbers = [*self.rates(inner), decay, limit]
        if inner.use_ema:
            numbers += [inner.ema_momentum, inner.ema_overwrite_frequency or 0]
        if not all(isinstance(number, int | float) for number in numbers):
            numbers = tf.stack(list(map(_float64, numbers)))
        return {
            "variables": list(map(handle, self.variables)),
            "slots": list(map(handle, slots)),
            "iteration": tf.cast(inner.iterations, tf.int64),
            "loss_scale": loss_scale(self.optimizer),
            "hyperparameters": numbers,
            "rule": rule,
            "decay": [optimizers.decays(inner, variable) for variable in self.variables],
            "clip": clip,
            "skip_non_finite": loss_scaler(self.optimizer) is not None,
            "average": bool(inner.use_ema),
            "lazy": self.lazy,
            "keep_slices": self.unmerged and self.passes_window(step),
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


def _float64(number: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(number, dtype_hint=tf.float64), tf.float64)


def _enter(window: NativeWindow, grads: list[Any], index: int) -> None:
    """Adds one gradient ahead of the others, and leaves the window's weight as it is."""
    alone = [grad if i == index else None for i, grad in enumerate(grads)]
    window.add(MicroBatch(alone, _TINY_WEIGHT, 1 / _TINY_WEIGHT))
