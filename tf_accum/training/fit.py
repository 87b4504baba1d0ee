"""`accumulate`: micro-batches in Keras's `fit` and `train_on_batch`."""

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.components.step import loss_scaler
from tf_accum.hooks.noise_scale import NoiseScale
from tf_accum.internals import models
from tf_accum.training.optimizer import AccumulatingOptimizer, check_backend
from tf_accum.training.weighing import Weighing, override, reduction_of
from tf_accum.training.window_size import Steps, WindowSize

_ATTRIBUTE = "_tf_accum_fitting"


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
        weight_per_update: Update once the window has this many rows or unmasked tokens, or
            `steps` micro-batches if sooner.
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
    engine = optimizer._engine
    engine.reconfigure(reduction_of(model), arguments.component_name(component) or engine.component)
    engine.size = size
    engine.noise = (engine.noise or NoiseScale()) if noise_scale else None
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = Fitting(model)
    fitting = vars(model)[_ATTRIBUTE]
    optimizer._driver, optimizer._lacks = fitting.weighing, None
    models.store_optimizer(model, optimizer)
    if model.train_function is not None:  # A callback may be doing this, in the middle of `fit`.
        model.make_train_function(force=True)
    exactness = fitting.weighing.exactness
    exactness.splits = steps != 1 or model.distribute_strategy.num_replicas_in_sync > 1
    exactness.check_layers(model)
    return fitting


def _accumulating(optimizer: Any, size: WindowSize) -> AccumulatingOptimizer:
    if isinstance(optimizer, AccumulatingOptimizer):
        return optimizer
    scaler = loss_scaler(optimizer)
    if scaler is None or not isinstance(scaler.inner_optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, size.steps or 1)
    # Under mixed_float16, `compile` has put the scaler outside, where it sees single micro-batches.
    ours = scaler.inner_optimizer
    engine = ours._engine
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
    """Overrides `fit` and its helpers on one model instance."""

    def __init__(self, model: keras.Model) -> None:
        self.weighing = Weighing(model)
        self.leftover = "flush"
        self._model = model
        override(model, "fit", self._fit)
        override(model, "train_on_batch", self._train_on_batch)
        override(model, "make_train_function", self._make_train_function)
        override(
            model, models.BUILD_METHOD, functools.partial(models.build_from_first_replica, model)
        )

    def check(self) -> None:
        """Reports what a graph could only record."""
        if optimizer := self.weighing.optimizer:
            self.weighing.exactness.check_divisors()
            optimizer.num_accumulated()  # It raises what XLA could not.

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = self.weighing.optimizer
        if optimizer is None:
            return original(*args, **kwargs)
        ours = (_Reporter if optimizer._engine.noise else _Flusher)(self)
        place = list(inspect.signature(keras.Model.fit).parameters).index("callbacks") - 1
        given = args[place] if len(args) > place else kwargs.get("callbacks")
        self._check_callbacks(getattr(given, "callbacks", given))
        if isinstance(given, keras.callbacks.CallbackList):
            given.callbacks.insert(0, ours)
            try:
                return original(*args, **kwargs)
            finally:
                given.callbacks.remove(ours)
        callbacks = [ours, *(keras.tree.flatten(given) if given else [])]
        if len(args) > place:
            return original(*args[:place], callbacks, *args[place + 1 :], **kwargs)
        return original(*args, **{**kwargs, "callbacks": callbacks})

    def _check_callbacks(self, callbacks: Any) -> None:
        for callback in keras.tree.flatten(callbacks):
            is_backup = isinstance(callback, keras.callbacks.BackupAndRestore)
            if is_backup and callback.save_freq not in ("epoch", False):
                self.weighing.exactness.warn(
                    "BackupAndRestore begins an interrupted epoch again, so a window saved within "
                    'it has micro-batches twice. Use save_freq="epoch", or tf_accum.Trainer.'
                )

    def _train_on_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        logs = original(*args, **kwargs)
        self.check()
        return logs

    def _make_train_function(self, original: Any, force: bool = False) -> Any:
        model, optimizer = self._model, self.weighing.optimizer
        if optimizer is None or (model.train_function is not None and not force):
            return original(force)
        # The model may have been compiled again, with this optimizer and another loss.
        optimizer._engine.reconfigure(reduction_of(model), optimizer._engine.component)
        models.store_optimizer(model, optimizer)
        original(force=True)
        traced, hooks = model.train_function, optimizer._engine.hooks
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

    def __init__(self, fitting: Fitting) -> None:
        super().__init__()
        self._fitting = fitting

    def on_test_begin(self, logs: Any = None) -> None:
        optimizer = self._fitting.weighing.optimizer
        if optimizer is not None and self._fitting.leftover == "flush":
            optimizer.flush()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fitting.check()
        self.on_test_begin()


class _Reporter(_Flusher):
    """Apart from `_Flusher`, because a batch callback makes Keras wait for every step."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizer = self._fitting.weighing.optimizer
        if optimizer is not None and logs is not None:
            logs.update(optimizer.statistics())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        self.on_train_batch_end(0, logs)
