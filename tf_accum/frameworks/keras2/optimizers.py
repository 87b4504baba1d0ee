"""Keras 2's optimizers, the legacy ones among them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tf_accum.frameworks import kinds


def is_optimizer(thing: Any) -> bool:
    """`compile` also takes a list of them."""
    return hasattr(thing, "apply_gradients")


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def clips_on_each_replica(optimizer: Any) -> bool:
    return False


def norm_of_slices(optimizer: Any) -> tuple[Any, bool] | None:
    limits = (getattr(optimizer, name, None) for name in ("clipnorm", "global_clipnorm"))
    return next((each for each in zip(limits, (False, True), strict=True) if each[0]), None)


def build_for(optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    """Makes the state that `apply_gradients` would, unless that is a method of the user's."""
    if isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if not kinds.is_stock(type(optimizer).apply_gradients):
        return
    with tf.init_scope():
        if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
            pairs = zip(grads, variables, strict=True)
            optimizer._create_all_weights([each for grad, each in pairs if grad is not None])
        elif variables:
            optimizer.build(variables)
