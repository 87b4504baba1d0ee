"""When a window is full."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import xla
from tf_accum.internals import graphs

Steps = int | Callable[[Any], Any] | None


class WindowSize:
    """A count, which may be a function of the number of updates; a weight; or both."""

    def __init__(self, steps: Steps, weight_per_update: float | None) -> None:
        if steps is None and weight_per_update is None:
            raise ValueError("Give steps, the micro-batches in a window, or weight_per_update.")
        if weight_per_update is not None and (
            isinstance(weight_per_update, bool)
            or not isinstance(weight_per_update, numbers.Real)
            or not 0 < float(weight_per_update) < math.inf
        ):
            raise ValueError(
                f"weight_per_update must be a positive number, but is {weight_per_update!r}."
            )
        self.steps = steps if steps is None or callable(steps) else _count("steps", steps)
        self.weight = math.inf if weight_per_update is None else float(weight_per_update)
        if callable(steps):
            _count("steps(0)", steps(0))

    def count_at(self, updates: Any) -> Any:
        """The micro-batches that fill the window which follows `updates`, a variable."""
        steps = self.steps
        if not callable(steps):
            return tf.int64.max if steps is None else steps

        def on_host(done: Any) -> int:
            return _count(f"steps({int(done)})", steps(int(done)))

        if tf.executing_eagerly():
            return on_host(updates)
        done = tf.cast(updates, tf.int64)
        traced = tf.function(
            lambda n: tf.cast(graphs.with_autograph(steps)(n), tf.int64), autograph=False
        )
        try:
            with xla.checking("steps"):
                count = traced(done)
        except Exception as error:  # Plain Python, such as indexing a list, cannot be traced.
            if graphs.under_xla():
                raise TypeError(
                    "Under XLA, steps must be a function that works on a tensor. Write it with "
                    "TensorFlow ops, or turn jit_compile off."
                ) from error
            return tf.ensure_shape(tf.py_function(on_host, [done], tf.int64), [])
        if graphs.under_xla():
            return count
        positive = tf.debugging.assert_positive(count, message="steps must give at least 1.")
        with tf.control_dependencies([positive]):
            return tf.identity(count)


def _count(name: str, value: Any) -> int:
    if tf.is_tensor(value) and not isinstance(value, tf.Variable) and tf.executing_eagerly():
        value = np.asarray(value)[()]
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # Keras turns "suggested_steps" into a float, like all logs.
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of micro-batches, but is {value!r}.")
    if not 1 <= int(value) <= tf.int64.max:
        raise ValueError(f"{name} must be at least 1 and fit in 64 bits, but is {value}.")
    return int(value)
