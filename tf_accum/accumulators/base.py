"""What all three accumulators do."""

from typing import Any

import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.internals import checkpoints
from tf_accum.windows import saving
from tf_accum.windows.lazy import LazyWindow

# Autograph has nothing to convert here, and would only make tracing slow.
unconverted = tf.autograph.experimental.do_not_convert


class Accumulator(checkpoints.Trackable):
    """Counters, closing and checkpointing. Every method may be called from any thread."""

    def __init__(self, window: LazyWindow) -> None:
        self._window = window
        self._track_trackable(saving.WindowSaver(window), "window")

    @property
    def component(self) -> str:
        """The name of the component that holds the window."""
        return type(self._window.component).__name__

    def explain(self) -> str:
        """Says which component holds the window, and why each of the others does not."""
        return self._window.explain()

    @unconverted
    def num_accumulated(self, name: str | None = None) -> tf.Tensor:
        """The number of micro-batches in the window, as an int32."""
        count = tf.minimum(self._window.counters().count, tf.int32.max)
        return tf.cast(count, tf.int32, name=name)

    @unconverted
    def num_dropped(self) -> tf.Tensor:
        """The number of stale micro-batches ever dropped, as an int64."""
        return self._window.counters().dropped

    @unconverted
    def global_step(self) -> tf.Tensor:
        """The step below which a `local_step` is stale, as an int64. Each take adds 1."""
        return self._window.counters().global_step

    @unconverted
    def set_global_step(self, new_global_step: Any, name: str | None = None) -> tf.Operation | None:
        """Sets the global step, lower or higher. What is in the window stays."""
        step = arguments.integer("new_global_step", new_global_step)
        return operation(self._window.set_global_step(step), name)

    @unconverted
    def close(self) -> tf.Operation | None:
        """Makes later applies fail. A take gets what is left, or `tf.errors.OutOfRangeError`."""
        return operation(self._window.close(), None)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "savedmodel":
            return saving.saved_model_children(self._window)
        return super()._trackable_children(save_type, **kwargs)


def operation(effect: Any, name: str | None) -> tf.Operation | None:
    """What a Session runs to bring about `effect`, which is a tensor or an operation."""
    if tf.executing_eagerly() or effect is None:
        return None
    if tf.compat.v1.executing_eagerly_outside_functions():
        # A tf.function cannot return an operation. A tensor serves as a dependency just as well.
        with tf.control_dependencies([effect]):
            return tf.constant(True, name=name)
    op = effect if isinstance(effect, tf.Operation) else effect.op
    return op if name is None else tf.group(op, name=name)
