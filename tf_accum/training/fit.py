"""`accumulate`: micro-batches in Keras's `fit` and `train_on_batch`."""

from typing import Any

import keras
import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.frameworks.keras3 import models
from tf_accum.registry import Registry
from tf_accum.training.keras_loop import KerasLoop
from tf_accum.training.optimizer import check_backend
from tf_accum.training.step import TrainStep
from tf_accum.training.window_size import Steps, WindowSize

_ATTRIBUTE = "_tf_accum_loop"


def accumulate(
    model: keras.Model,
    steps: Steps = None,
    *,
    leftover: str = "flush",
    weight_per_update: float | None = None,
    noise_scale: bool = False,
    component: str | type | None = None,
    registry: Registry | None = None,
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
        registry: Where to choose from; by default where the optimizer already does.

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
    size = WindowSize(steps, weight_per_update)
    prepare(model, size, noise_scale, component, registry, flushes=leftover == "flush")
    return model


def prepare(
    model: keras.Model,
    size: WindowSize,
    noise_scale: bool,
    component: str | type | None,
    registry: Registry | None,
    *,
    flushes: bool = True,
) -> TrainStep:
    """Gives a compiled model an accumulating optimizer, and its step an owner."""
    if not isinstance(registry, Registry | None):
        raise TypeError(f"registry must be a tf_accum.Registry, but is {registry!r}.")
    kept: dict[str, Any] = {"component": arguments.component_name(component), "registry": registry}
    given = {name: value for name, value in kept.items() if value is not None}
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = KerasLoop(TrainStep(model))
    loop = vars(model)[_ATTRIBUTE]
    loop.step.attach(size=size, noise_scale=noise_scale, **given)
    loop.restart(flushes=flushes)
    models.retrace(model)
    return loop.step
