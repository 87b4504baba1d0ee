"""What a probe uses in place of a model's weights, predictions, random numbers and gradients."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import gradients
from tf_accum.compiler.rules import movement
from tf_accum.frameworks import models

# The features that stand for a wide output.
_NARROW = 8


def gradient_summary(grads: Sequence[Any], weights: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The norm of all gradients, and then the length of each along an arbitrary direction."""
    squares, lengths = [tf.constant(0.0)], []
    for grad, weight in zip(grads, weights, strict=True):
        if grad is not None:
            own = tf.gather(weight, grad.indices) if isinstance(grad, tf.IndexedSlices) else weight
            values, own = (tf.cast(each, tf.float32) for each in (gradients.values_of(grad), own))
            squares.append(tf.reduce_sum(tf.square(values)))
            lengths.append(tf.reduce_sum(values * tf.sin(1e3 * own)))
    return [tf.sqrt(tf.add_n(squares)), *lengths]


def degenerate_weights(model: keras.Model) -> list[Any]:
    """The trainable ones that are constant or have zeros, as biases, gates and adapters begin."""
    found = []
    for variable in model.trainable_weights:
        value = tf.convert_to_tensor(variable.value)
        if value.dtype.is_floating and tf.reduce_any(_degenerate(value)):
            found.append(variable)
    return found


def guessed(others: float, predicted: Any) -> Any:
    """Predicts 0.9 for class 1, and `others` for the rest."""
    if not (isinstance(predicted, tf.Tensor) and predicted.dtype.is_floating):
        return predicted
    scores = tf.cast(tf.one_hot(1, tf.shape(predicted)[-1], 0.9, others), predicted.dtype)
    # It follows from the predictions, so that it is scheduled in the same loop.
    result = tf.ensure_shape(tf.raw_ops.ZerosLike(x=predicted) + scores, predicted.shape)
    models.set_notes(result, models.mask_of(predicted), None)
    return result


def _degenerate(value: tf.Tensor) -> tf.Tensor:
    """For each element, whether it is zero or the whole weight is constant."""
    return (value == 0) | (tf.reduce_min(value) == tf.reduce_max(value))


def shaken_value(variable: Any, seed: int | None) -> tf.Tensor:
    value = tf.convert_to_tensor(variable.value)
    if seed is None:
        return value
    noise = tf.random.stateless_uniform(variable.shape, [seed, 0], 0.01, 0.1)
    return tf.where(_degenerate(value), value + tf.cast(noise, value.dtype), value)


def constant_draws(op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
    """Dropout keeps every value. Noise is the same at any length, unless it is scaled by that."""
    if tf.compat.as_str(op) not in movement.DRAWS or not tf.is_symbolic_tensor(outputs[0]):
        return outputs
    like = outputs[0]
    value = inputs[4] if len(inputs) > 4 else np.asarray(0.99).astype(like.dtype.as_numpy_dtype)
    constant = tf.fill(inputs[0], value)
    constant.set_shape(like.shape)
    return [constant]


def narrowed(output: tf.Tensor) -> tf.Tensor:
    """For each token of a wide output, such as logits, a few weighted means in place of it all."""
    width = output.shape[-1] if (output.shape.rank or 0) > 2 else None
    if not (output.dtype.is_floating and width and width > _NARROW):
        return output
    weights = np.random.default_rng(0).normal(size=[width, _NARROW]) / np.sqrt(width)
    return tf.tensordot(output, tf.constant(weights, output.dtype), 1)
