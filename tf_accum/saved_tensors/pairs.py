"""Ready hooks that keep activations in memory: smaller, or on the host."""

from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.saved_tensors.hooks import SavedTensorsHooks

# Of int8's 127 magnitudes, the first stands for "too small to count, but not zero".
_STEPS = 126
_TINY = 2.0**-10


def refuse_xla(name: str) -> None:
    """Raises if the hooks called `name` are being traced for XLA."""
    if graphs.under_xla():
        raise NotImplementedError(
            f"{name} cannot run under XLA, which keeps a whole computation on one device. Pass "
            "jit_compile=False to compile() or tf.function, or use save_as_bfloat16 or "
            "save_as_int8."
        )


def _is_vector(x: tf.Tensor) -> bool:
    # Such as a normalisation's means and variances: little to save, and every element's gradient
    # depends on them.
    return x.shape.rank is not None and sum(size != 1 for size in x.shape) <= 1


def _pack_bfloat16(x: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
    return x if x.dtype.size <= 2 or _is_vector(x) else tf.cast(x, tf.bfloat16), x.dtype


def _unpack_bfloat16(kept: tuple[tf.Tensor, tf.DType]) -> tf.Tensor:
    return tf.cast(*kept)


def save_as_bfloat16() -> SavedTensorsHooks:
    """Returns hooks that keep activations as bfloat16, in half the memory of float32.

    Each value is off by at most 1 part in 256. Scalars, vectors and 16-bit activations are kept
    as they are.

    Example:
        >>> block = save_as_bfloat16()(keras.layers.Dense(8, "relu"))
    """
    return SavedTensorsHooks(_pack_bfloat16, _unpack_bfloat16, lossy=True)


def _pack_int8(x: tf.Tensor) -> Any:
    if x.shape.rank is None or _is_vector(x):
        return x
    wide = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    axis = max(index for index, size in enumerate(x.shape) if size != 1)
    peak = tf.maximum(
        tf.reduce_max(wide, axis, keepdims=True), -tf.reduce_min(wide, axis, keepdims=True)
    )
    # Below the floor, a step would be flushed to zero.
    step = tf.maximum(peak / _STEPS, 1e-300 if x.dtype == tf.float64 else 1e-34)
    # Under XLA a maximum can skip a NaN. A sum cannot.
    total = tf.reduce_sum(wide, axis, keepdims=True)
    step = tf.where(tf.math.is_nan(total), total, step)
    return tf.cast(tf.math.rint(wide / step) + tf.sign(wide), tf.int8), step, x.dtype


def _unpack_int8(kept: Any) -> tf.Tensor:
    if isinstance(kept, tf.Tensor):
        return kept
    codes, step, dtype = kept
    codes = tf.cast(codes, step.dtype)
    return tf.cast((codes - tf.clip_by_value(codes, _TINY - 1, 1 - _TINY)) * step, dtype)


def save_as_int8() -> SavedTensorsHooks:
    """Returns hooks that keep activations as int8, in about a quarter of the memory of float32.

    Each row along the last axis has its own scale, and each value is off by at most 1/250 of its
    row's largest. Zeros stay zero and other values keep their sign, so a ReLU's gradient passes
    where it did. A row with an infinity or a NaN comes back non-finite. Scalars and vectors are
    kept as they are.

    Example:
        >>> block = save_as_int8()(keras.layers.Dense(8, "relu"))
    """
    return SavedTensorsHooks(_pack_int8, _unpack_int8, lossy=True)


def _pack_on_host(x: tf.Tensor) -> tf.Tensor:
    refuse_xla("save_on_host")
    with tf.device("/device:CPU:0"):
        return tf.identity(x)


def save_on_host() -> SavedTensorsHooks:
    """Returns hooks that keep activations in host memory, without loss.

    They free an accelerator's memory, and do nothing for a model on the CPU. They cannot run
    under XLA.

    Example:
        >>> block = save_on_host()(keras.layers.Dense(8, "relu"))
    """
    return SavedTensorsHooks(_pack_on_host, tf.identity)
