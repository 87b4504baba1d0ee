"""Checks a micro-batch with stock ops, as the native kernels do in C++."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.rows import least
from tf_accum.windows.window import MicroBatch, invalid, label

# Sums are float32, which a factor outside this range would turn into zeros or infinities.
_LEAST, _MOST = 1e-30, 1e30


class Checks:
    """Conditions on input. Each is enforced as early as it can be.

    XLA drops assertions. There, `passed` tells the caller to leave the input out.
    """

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._pending: list[tf.Tensor] = []
        self._assertions: list[tf.Operation] = []

    def require(self, condition: Any, *message: Any, error: Any = None) -> None:
        """The message is text, and tensors to print. Graphs can raise only InvalidArgumentError."""
        known = tf.get_static_value(condition) if tf.is_tensor(condition) else condition
        if known is None and graphs.under_xla():
            self._pending.append(condition)
        elif known is None:
            data = [*message, self._consequence]
            self._assertions.append(tf.debugging.Assert(condition, data, summarize=8))
        elif not known:
            text = " ".join([*map(_describe, message)]) + f". {self._consequence}"
            raise error(None, None, text) if error else invalid(text)

    def passed(self) -> tf.Tensor:
        with tf.control_dependencies(self._assertions):
            return tf.identity(tf.reduce_all(self._pending) if self._pending else True)

    def scalar(self, name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value, dtype)
        shape = tensor.shape
        is_scalar = tf.rank(tensor) == 0 if shape.rank is None else shape.rank == 0
        self.require(is_scalar, f"{name} must be a scalar (rank 0), but has shape {shape}")
        return tf.ensure_shape(tensor, []) if shape.rank is None else tensor


def check_batch(batch: MicroBatch, specs: Sequence[tf.TensorSpec]) -> tuple[MicroBatch, tf.Tensor]:
    """Returns the batch with tensors for numbers, and whether it may be added."""
    checks = Checks("Nothing was accumulated.")
    weight = checks.scalar("weight", batch.weight, tf.float64)
    scale = checks.scalar("scale", batch.scale, tf.float64)
    step = checks.scalar("local_step", batch.local_step, tf.int64)
    known = tf.get_static_value(weight)
    for name, factor in (
        ("weight", weight if known is None else known),
        ("the size of weight * scale", tf.abs(weight * scale)),
    ):
        checks.require(
            ((factor >= _LEAST) & (factor <= _MOST))
            | (weight == 0 if known is None else known == 0),
            f"{name} must be finite and not negative (0, or from 1e-30 to 1e30), but is",
            factor,
        )
    for i, (grad, spec) in enumerate(zip(batch.grads, specs, strict=True)):
        if grad is not None:
            _check_gradient(checks, f"Gradient {label(i, spec)}", grad, spec)
    passed = checks.passed()
    with tf.control_dependencies([passed]):
        grads = list(map(_detached, batch.grads, specs))
    return MicroBatch(grads, weight, scale, step, batch.measure), passed


def _detached(grad: Any, spec: tf.TensorSpec) -> Any:
    """Gives unknown sizes a new identity.

    The graph optimiser would else infer them from the ops that use them, and drop their checks.
    """

    def reshaped(tensor: tf.Tensor, shape: list[Any]) -> tf.Tensor:
        return tf.reshape(tf.reshape(tensor, [-1])[: math.prod(shape)], shape)

    dims = spec.shape.as_list()
    if not isinstance(grad, tf.IndexedSlices):
        return grad if grad is None or grad.shape.is_fully_defined() else reshaped(grad, dims)
    if grad.values.shape.is_fully_defined() and grad.indices.shape.is_fully_defined():
        return grad
    rows = tf.minimum(tf.shape(grad.values, tf.int64)[0], tf.size(grad.indices, tf.int64))
    return tf.IndexedSlices(
        reshaped(grad.values, [rows, *dims[1:]]), reshaped(grad.indices, [rows])
    )


def _check_gradient(checks: Checks, name: str, grad: Any, spec: tf.TensorSpec) -> None:
    dims = spec.shape.as_list()
    checks.require(
        grad.dtype == spec.dtype,
        f"{name} has dtype {grad.dtype.name}, but the accumulator holds {spec.dtype.name}",
    )
    if not isinstance(grad, tf.IndexedSlices):
        expected = f"but the accumulator expects {dims}"
        checks.require(_has_shape(grad, dims), f"{name} has shape", _shape(grad), expected)
        return
    checks.require(bool(dims), f"{name} is sparse, but a scalar has no rows")
    count = grad.indices.shape.num_elements()
    count = tf.size(grad.indices, tf.int64) if count is None else count
    checks.require(
        _has_shape(grad.indices, [count]),
        f"{name} needs a vector of indices, not",
        _shape(grad.indices),
    )
    checks.require(
        _has_shape(grad.values, [count, *dims[1:]]),
        f"{name} has values of shape",
        _shape(grad.values),
        f"which are not one row of a {dims} tensor for each index",
    )
    if grad.dense_shape is not None:
        given = tf.cast(grad.dense_shape, tf.int64)
        given = tf.concat([tf.where(given[:1] == -1, np.int64(dims[0]), given[:1]), given[1:]], 0)
        checks.require(
            _same(given, dims),
            f"{name} has dense_shape",
            grad.dense_shape,
            f"but the accumulator expects {dims}",
        )
    rows = tf.cast(grad.indices, tf.int64)
    checks.require(
        tf.reduce_all((rows >= 0) & (rows < dims[0])),
        f"{name} has indices from",
        least(rows),
        "to",
        tf.reduce_max(rows),
        f"but rows must be in [0, {dims[0]})",
    )


def _shape(tensor: tf.Tensor) -> Any:
    return str(tensor.shape.as_list()) if tensor.shape.is_fully_defined() else tf.shape(tensor)


def _has_shape(tensor: tf.Tensor, dims: list[Any]) -> Any:
    static = tf.TensorShape([None if tf.is_tensor(size) else size for size in dims])
    if not tensor.shape.is_compatible_with(static):
        return False
    if tensor.shape.is_fully_defined() and static.is_fully_defined():
        return True
    return _same(tf.shape(tensor, tf.int64), dims)


def _same(vector: tf.Tensor, sizes: list[Any]) -> tf.Tensor:
    # Padding keeps vectors of different lengths from broadcasting, or failing to.
    padded = tf.concat([vector, tf.fill([len(sizes) + 1], np.int64(-2))], 0)[: len(sizes) + 1]
    return tf.reduce_all(padded == tf.convert_to_tensor([*sizes, -2], tf.int64))


def _describe(part: Any) -> str:
    value = tf.get_static_value(part) if tf.is_tensor(part) else part
    return str(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
