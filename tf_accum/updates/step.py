"""What goes into and comes out of the Update stage."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import MicroBatch


class Outcome(enum.IntEnum):
    ADDED = 0
    UPDATED = 1
    SKIPPED = 2


class Step(NamedTuple):
    """Add a micro-batch, and update if that fills the window.

    Attributes:
        windows: One for each replica of this process.
        batches: One for each window; or none, to update with whatever is there.
        steps: The micro-batches that fill a window: a Python int or an int64 scalar.
        weight_per_update: The weight that fills one.
        measure: Whether norms are wanted.
    """

    windows: Sequence[LazyWindow]
    batches: Sequence[MicroBatch]
    steps: Any
    weight_per_update: float = math.inf
    measure: bool = False

    def is_full(self, count: Any, total_weight: Any) -> Any:
        """Whether a window is due, given what it holds once the batches are in."""
        if not self.batches:
            return count > 0
        if self.weight_per_update == math.inf:
            return count >= self.steps
        return (count >= self.steps) | (total_weight >= self.weight_per_update)


class Result(NamedTuple):
    """The counts are those of the window before an update clears it.

    Attributes:
        outcome: An `Outcome`, as an int64 scalar.
        count: The window's micro-batches.
        total_weight: The window's weight: over all replicas, if it was closed.
        squared_norms: That of each of the step's batches, as given, if measured.
        window_squared_norm: That of the update's gradient, unscaled and unclipped, if measured.
    """

    outcome: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    total_weight: tf.Tensor
    squared_norms: Sequence[tf.Tensor]
    window_squared_norm: tf.Tensor
