"""A window that is spread over parameter servers, each part beside its variables."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.components import gpu_check, keras_update, stored
from tf_accum.components.native_window import NativeWindow, host_of
from tf_accum.components.step import Result, loss_scale
from tf_accum.components.window import Kind, MicroBatch, kinds_of, widest
from tf_accum.internals import optimizers
from tf_accum.native import raw_ops
from tf_accum.training.engine import Engine, measurement

# The gate's verdicts.
ADMITTED, LATE, REPEATED = range(3)


class Shards:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._variables = engine, engine.variables
        self._indices: dict[str, list[int]] = {}
        for i, variable in enumerate(self._variables.all):
            device = optimizers.backend_variable(variable).device
            if "GPU" in device and gpu_check.objection(device):
                device = host_of(device)
            self._indices.setdefault(device, []).append(i)
        self._windows = {
            device: NativeWindow(
                engine.window_spec(self._own(self._variables.specs, device), device)
            )
            for device in self._indices
        }
        self._gate = NativeWindow(engine.window_spec([], next(iter(self._indices))))
        self._seen = [Kind.NONE] * len(self._variables.all)
        self._restored = stored.Contents([None] * len(self._seen))
        self._traced: list[MicroBatch] = []

    def _own(self, values: Any, device: str) -> list[Any]:
        return [values[i] for i in self._indices[device]]

    def deliver(
        self, batch: MicroBatch, step: tf.Tensor, identity: tf.Tensor, capacity: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """On a worker: asks the gate, then adds. Returns the verdict and the noise measurement."""
        self._seen = list(map(widest, self._seen, kinds_of(batch.grads)))
        self._traced = [batch]
        scale = loss_scale(self._engine.optimizer)
        # The step vouches for the weights only if they have all been read by now.
        ready = [gradients.values_of(grad) for grad in batch.grads if grad is not None]
        with tf.control_dependencies(ready):
            verdict = raw_ops.AccumulatorAdmit(
                handle=self._gate.handle, local_step=step, gradient_id=identity, capacity=capacity
            )

        def add() -> tf.Tensor:
            norms = []
            for device, window in self._windows.items():
                with tf.device(device):
                    own = batch._replace(grads=self._own(batch.grads, device), local_step=step)
                    norms.append(window.add(own).squared_norm)
            return tf.add_n(norms)

        norm = tf.cond(verdict == ADMITTED, add, lambda: tf.constant(0, tf.float64))
        return verdict, measurement(batch, norm, scale)

    def all_hold(self, count: int) -> bool:
        return all(int(window.counters().count) == count for window in self._windows.values())

    def adopt_restored(self) -> int:
        """Takes over a half-filled window from a checkpoint, and returns its count."""
        windows, specs = self._engine.windows, self._variables.specs
        self._restored = stored.Contents([None] * len(specs))
        if int(windows.counters().count):
            self._restored = stored.decode(windows.export(), specs)
            self._seen = list(map(widest, self._seen, map(stored.kind_of, self._restored.sums)))
            self._reset(advance=0)
            windows.load(stored.encode(stored.Contents([]), []))
        return self._restored.count

    def discard(self) -> None:
        """Forgets this step's gradients, and refuses any of them that are still on their way."""
        self._reset(advance=1)

    def _reset(self, advance: int) -> None:
        step = int(self._gate.counters().global_step) + advance
        for device, window in self._windows.items():
            sums = self._own(self._restored.sums, device)
            own = dataclasses.replace(self._restored, sums=sums, global_step=step)
            window.load(stored.encode(own, self._own(self._variables.specs, device)))

    def open_gate(self, step: int) -> None:
        self._gate.set_global_step(step)

    def update(self) -> Result:
        """On the coordinator: takes every shard and updates, with the work done on the servers."""
        engine, size = self._engine, len(self._seen)
        grads: list[Any] = [None] * size
        present: list[Any] = [None] * size
        forms = keras_update.forms(self._seen)
        for device, window in self._windows.items():
            with tf.device(device):
                taken = window.take(self._own(forms, device), None, 0.0)
                for place, i in enumerate(self._indices[device]):
                    grads[i], present[i] = taken.grads[place], taken.held_kinds[place] > 0
        doubts = keras_update.Doubts()
        doubts.find(self._traced, present, size)
        assert engine.strategy is not None
        with engine.strategy.scope():
            outcome, norm = keras_update.apply(
                engine.optimizer,
                self._variables.all,
                grads,
                doubts,
                measure=engine.noise is not None,
                strategy=engine.strategy,
            )
        return Result(outcome, taken.count, taken.total_weight, [], norm)
