"""Ready tensor hooks that limit each micro-batch's gradient."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum import gradients


def clip_by_norm_hook(max_norm: float) -> Callable[[Any], Any]:
    """Returns a hook that scales a micro-batch's gradient down to a norm of at most `max_norm`.

    Example:
        >>> optimizer.register_hook(kernel, tf_accum.clip_by_norm_hook(1.0))
    """
    _check_positive(max_norm=max_norm)

    def clip_by_norm(grad: Any) -> Any:
        grad = gradients.distinct_rows(grad)
        norm = _norms(gradients.values_of(grad), axes=None)
        return gradients.scaled(grad, max_norm / tf.maximum(norm, max_norm))

    return clip_by_norm


def adaptive_clip_hook(
    variable: Any, clipping: float = 0.01, *, epsilon: float = 1e-3, unit_axis: int = -1
) -> Callable[[Any], Any]:
    """Returns a hook for adaptive gradient clipping (Brock et al. 2021).

    Each unit's gradient is scaled down to a norm of at most `clipping` times that of the unit's
    weights, or of `epsilon` if they are smaller. A vector or scalar is one unit.

    Args:
        variable: The variable that the hook is registered on.
        clipping: The largest ratio of the two norms.
        epsilon: Lets weights that start at zero move.
        unit_axis: The axis that counts the units: the last for Dense and convolution kernels, and
            0 for embeddings, whose gradients then stay sparse.

    Example:
        >>> optimizer.register_hook(kernel, tf_accum.adaptive_clip_hook(kernel, 0.01))
    """
    _check_positive(clipping=clipping, epsilon=epsilon)
    rank = len(variable.shape)
    if rank > 1 and not -rank <= unit_axis < rank:
        raise ValueError(f"unit_axis is {unit_axis}, but the variable has {rank} axes.")
    axes = [axis for axis in range(rank) if rank < 2 or axis != unit_axis % rank]

    def adaptive_clip(grad: Any) -> Any:
        grad = gradients.distinct_rows(grad)
        weights = tf.convert_to_tensor(variable)
        if isinstance(grad, tf.IndexedSlices) and 0 not in axes:
            weights = tf.gather(weights, grad.indices)
        limit = clipping * tf.maximum(_norms(weights, axes), epsilon)
        norms = _norms(gradients.values_of(grad), axes)
        return gradients.scaled(grad, limit / tf.maximum(norms, limit))

    return adaptive_clip


def _norms(tensor: tf.Tensor, axes: list[int] | None) -> tf.Tensor:
    # The square of an exploding gradient overflows float32, which would clip it to zeros.
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(tensor, tf.float64)), axes, keepdims=True))


def _check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, but is {number!r}.")
