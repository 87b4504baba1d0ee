"""Where a batch's padding is, and the few lengths to which its rows are cut.

A row's level, from 1 to 16, counts the steps of tokens that it needs. Each part
has a step to suit its own width, so one level serves sequences of several widths.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import devices
from tf_accum.rows import least

# XLA compiles for each length, and oneDNN keeps buffers for each.
_LEVELS = 16
# Keras squeezes an axis of length 1 here and there.
_STEPS = 2 ** np.arange(1, 40, dtype=np.int64)


def step_of(width: Any) -> tf.Tensor:
    """A power of two, so that batches of different widths share their lengths."""
    steps = tf.constant(_STEPS)
    return least(tf.where(steps * _LEVELS >= width, steps, _STEPS[-1]))


def width_of(part: tf.Tensor) -> tf.Tensor:
    return devices.shape_of(part, tf.int64)[1]


def last_level(widths: Iterable[Any]) -> tf.Tensor:
    return tf.maximum(tf.reduce_max([-(-width // step_of(width)) for width in widths]), 1)


def length_at(level: Any, width: Any) -> tf.Tensor:
    return tf.minimum(level * step_of(width), width)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Parts go by their places in the flat batch, and have their tokens on the second axis.

    Attributes:
        fillers: The end of a row is padding where each of these parts has this value.
        cut: The parts that are cut: those, and any that run beside them.
        inputs: The number of parts that go to the model. The targets and weights follow.
        fixed: The share of a full row's activations that does not shrink with its length.
    """

    fillers: Mapping[int, Any]
    cut: Sequence[int]
    inputs: int
    fixed: float = 1.0

    @property
    def leader(self) -> int:
        """The part by which tokens are counted."""
        return min(self.fillers)

    def lengths(self, flat: Sequence[Any], place: int) -> tf.Tensor:
        """For each row, one past its last token. Padding that lies before a token stays."""
        ends = tf.range(1, width_of(flat[place]) + 1, dtype=tf.int64)
        return tf.maximum(tf.reduce_max(tf.cast(self._used(flat, place), tf.int64) * ends, 1), 0)

    def levels(self, flat: Sequence[Any]) -> tf.Tensor:
        """For each row. One that is unlike those which were tried keeps its whole length."""
        lengths = {place: self.lengths(flat, place) for place in self.fillers}
        widths = {place: width_of(flat[place]) for place in self.cut}
        needed = [-(-own // step_of(widths[place])) for place, own in lengths.items()]
        # With every key masked, attention spreads over all of the padding.
        is_odd = least(list(lengths.values()), 0) == 0
        for target in (place for place in self.fillers if place >= self.inputs):
            is_odd |= self._counts_padding(flat, target)
        if varying := [widths[place] for place in self.cut if flat[place].shape[1] is None]:
            is_odd |= least(varying) != tf.reduce_max(varying)
        return tf.where(is_odd, last_level(widths.values()), tf.reduce_max(needed, 0))

    def _used(self, flat: Sequence[Any], place: int) -> tf.Tensor:
        filler, axes = self.fillers[place], [*range(2, flat[place].shape.rank)]
        return devices.beside(flat[place], lambda x: tf.reduce_any(tf.not_equal(x, filler), axes))

    def _counts_padding(self, flat: Sequence[Any], target: int) -> Any:
        """For each row, whether the loss wants an output where the inputs have no token."""
        width = flat[target].shape[1]
        beside = [i for i in self.fillers if i < self.inputs and flat[i].shape[1] == width]
        if not beside:
            return False
        shared = least([width_of(flat[place]) for place in (target, *beside)])
        wanted, *given = (self._used(flat, place)[:, :shared] for place in (target, *beside))
        return tf.reduce_any(wanted & ~tf.reduce_any(given, 0), 1)
