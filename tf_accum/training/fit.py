"""`accumulate`: micro-batches in Keras's `fit` and `train_on_batch`."""

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.components.step import loss_scaler
from tf_accum.hooks.noise_scale import NoiseScale
from tf_accum.internals import models
from tf_accum.training.engine import Engine
from tf_accum.training.optimizer import AccumulatingOptimizer, check_backend, engine_of
from tf_accum.training.weighing import Weighing, override, reduction_of
from tf_accum.training.window_size import Steps, WindowSize

_ATTRIBUTE = "_tf_accum_fitting"
_COMPILED_AGAIN = (
    "the model has been compiled with another optimizer, and now updates after every micro-batch. "
    "Call tf_accum.accumulate again, with steps=1 if that is what you want."
)


def accumulate(
    model: keras.Model,
    steps: Steps = None,
    *,
    leftover: str = "flush",
    weight_per_update: float | None = None,
    noise_scale: bool = False,
    component: str | type | None = None,
) -> keras.Model:
    """Makes a compiled model train as it would on batches `steps` times as large.

    The model is changed in place, and returned. Its optimizer becomes an `AccumulatingOptimizer`
    around the compiled one. A model that already accumulates keeps its window.

    Args:
        model: A compiled Keras model.
        steps: The micro-batches in a window, or a function from the number of updates to that.
        leftover: What becomes of a window that is not full when an epoch ends. "flush" applies
            it; "carry" goes on filling it in the next epoch, and applies it when `fit` ends.
        weight_per_update: Update once the window has this much weight, or `steps`
            micro-batches if sooner. The unit is what the loss divides by: rows, or unmasked tokens.
        noise_scale: Log "gradient_norm", "noise_scale" and "suggested_steps".
        component: The name of a component to use in place of the registry's choice.

    Example:
        >>> model.compile(optimizer="adamw", loss="mse")
        >>> model = tf_accum.accumulate(model, steps=8)
        >>> model.fit(x, y, batch_size=32)  # The weights of batch_size=256.
    """
    check_backend()
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a Keras 3 model, but is a {type(model).__name__}.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(
            f"Model {model.name!r} is not compiled with an optimizer. Call model.compile first."
        )
    if leftover not in ("flush", "carry"):
        raise ValueError(f'leftover must be "flush" or "carry", but is {leftover!r}.')
    strategy = model.distribute_strategy
    if isinstance(
        strategy, tf.distribute.MultiWorkerMirroredStrategy | tf.distribute.ParameterServerStrategy
    ):
        raise ValueError(
            "Keras 3's fit does not work under MultiWorkerMirroredStrategy or "
            "ParameterServerStrategy, with accumulation or without. Use tf_accum.Trainer."
        )
    prepare(model, steps, weight_per_update, noise_scale, component).leftover = leftover
    return model


def prepare(
    model: keras.Model,
    steps: Steps,
    weight_per_update: float | None,
    noise_scale: bool,
    component: str | type | None,
) -> "Fitting":
    """Gives a compiled model an accumulating optimizer, and a `train_step` that weighs."""
    size = WindowSize(steps, weight_per_update)
    optimizer = _accumulating(model.optimizer, size)
    engine = engine_of(optimizer)
    engine.reconfigure(reduction_of(model), arguments.component_name(component) or engine.component)
    engine.size = size
    engine.noise = (engine.noise or NoiseScale()) if noise_scale else None
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = Fitting(model)
    fitting = vars(model)[_ATTRIBUTE]
    engine.driver, engine.lacks = fitting.weighing, None
    models.store_optimizer(model, optimizer)
    exactness = fitting.weighing.exactness
    exactness.splits = steps != 1 or model.distribute_strategy.num_replicas_in_sync > 1
    exactness.forget(_COMPILED_AGAIN)
    exactness.check_layers(model)
    models.retrace(model)
    return fitting


def _accumulating(optimizer: Any, size: WindowSize) -> AccumulatingOptimizer:
    if isinstance(optimizer, AccumulatingOptimizer):
        return optimizer
    scaler = loss_scaler(optimizer)
    if scaler is None or not isinstance(scaler.inner_optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, size.steps or 1)
    # Under mixed_float16, `compile` has put the scaler outside, where it sees single micro-batches.
    ours = scaler.inner_optimizer
    engine = engine_of(ours)
    if loss_scaler(engine.optimizer) is None:
        ours.flush()  # What is in the window is not scaled.
        inside = keras.optimizers.LossScaleOptimizer(
            engine.optimizer, scaler.initial_scale, scaler.dynamic_growth_steps
        )
        if ours.built:
            inside.build(engine.variables.all)
        engine.optimizer = inside
    return ours


class Fitting:
    """Overrides the helpers of `fit` on one model instance."""

    def __init__(self, model: keras.Model) -> None:
        self.weighing = Weighing(model)
        self.leftover = "flush"
        self.model = model
        override(model, "train_on_batch", self._train_on_batch)
        override(model, "make_train_function", self._make_train_function)
        override(
            model, models.BUILD_METHOD, functools.partial(models.build_from_first_replica, model)
        )

    def check(self) -> None:
        """Reports what a graph could only record."""
        if optimizer := self.weighing.optimizer:
            held = optimizer.num_accumulated()  # It raises what XLA could not.
            self.weighing.exactness.check_proportions(window_is_empty=int(held) == 0)

    def _join_fit(self, engine: Engine) -> None:
        """Puts our callback first among those of the `fit` that is running, if one is."""
        callbacks = models.callbacks_of_running_fit(self.model)
        if callbacks is None:
            return
        others = [each for each in callbacks.callbacks if not isinstance(each, _Flusher)]
        for callback in others:
            is_backup = isinstance(callback, keras.callbacks.BackupAndRestore)
            if is_backup and callback.save_freq not in ("epoch", False):
                self.weighing.exactness.warn(
                    "BackupAndRestore begins an interrupted epoch again, so a window saved within "
                    'it has micro-batches twice. Use save_freq="epoch", or tf_accum.Trainer.'
                )
        if engine.noise:
            models.call_in_step(callbacks)
        # A new list, because Keras may be in the middle of the old one.
        callbacks.callbacks = [_Flusher(self, callbacks), *others]

    def _train_on_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        logs = original(*args, **kwargs)
        self.check()
        return logs

    def _make_train_function(self, original: Any, force: bool = False) -> Any:
        model, optimizer = self.model, self.weighing.optimizer
        if optimizer is None:
            self.weighing.exactness.warn(_COMPILED_AGAIN)
            return original(force)
        engine = engine_of(optimizer)
        self._join_fit(engine)
        if model.train_function is not None and not force:
            return original(force)
        # The model may have been compiled again, with this optimizer and another loss.
        engine.reconfigure(reduction_of(model), engine.component)
        models.store_optimizer(model, optimizer)
        original(force=True)
        traced, hooks = model.train_function, engine.hooks
        version = hooks.version

        def train_function(iterator: Any) -> Any:
            if hooks.version != version:
                return model.make_train_function(force=True)(iterator)
            with hooks.retraceable():
                return traced(iterator)

        model.train_function = train_function
        return train_function


class _Flusher(keras.callbacks.Callback):
    """The first callback, so that validation and all the others see the epoch's last update."""

    def __init__(self, fitting: Fitting, callbacks: keras.callbacks.CallbackList) -> None:
        super().__init__()
        self._fitting, self._callbacks = fitting, callbacks

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizer = self._fitting.weighing.optimizer
        if optimizer is not None and engine_of(optimizer).noise and logs is not None:
            logs.update(optimizer.statistics())

    def on_test_begin(self, logs: Any = None) -> None:
        optimizer = self._fitting.weighing.optimizer
        # An interrupted `fit` leaves this in a list that the user may go on to give to `evaluate`.
        in_fit = models.callbacks_of_running_fit(self._fitting.model) is self._callbacks
        if in_fit and optimizer is not None and self._fitting.leftover == "flush":
            optimizer.flush()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
        self._fitting.check()
        self.on_train_batch_end(0, logs)

    def on_train_end(self, logs: Any = None) -> None:
        """The list may be the user's own."""
        self._callbacks.callbacks = [each for each in self._callbacks.callbacks if each is not self]
