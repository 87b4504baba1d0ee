"""Says so, once, where micro-batches cannot give the large batch's weights."""

import warnings
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.frameworks.keras3 import models, optimizers

_TOLERANCE = 1e-5
USE_SPLIT_MODE = (
    "Split mode is exact: pass the whole batch, to accumulate(model) with no steps. It chooses a "
    "micro_batch_size, unless you give one."
)


class InexactWarning(UserWarning):
    """Accumulation may not give the large batch's weights. The message says why, and what to do."""


class Exactness:
    """The warnings about one model.

    Attributes:
        splits: Whether these are about rows that are split at all. If not, it stays silent.
    """

    def __init__(self, model: keras.Model, *, splits: bool = True) -> None:
        self._model = model
        self.splits = splits
        self._told: set[str] = set()
        # For each warning that may be due, the least and the greatest share of each number.
        self._shares: dict[tuple[str, int], tf.Variable] = {}

    def warn(self, message: str) -> None:
        if self.splits and message not in self._told:
            self._told.add(message)
            warnings.warn(f"Not exactly the large batch: {message}", InexactWarning, stacklevel=3)

    def warn_of_rows(self, message: str) -> None:
        """For a cause that the whole batch, split, would not have."""
        self.warn(f"{message} {USE_SPLIT_MODE}")

    def check_causes(self, causes: Sequence[Cause]) -> None:
        """Warns of the first certain cause of each culprit that `check_layers` does not know."""
        for cause in causes:
            is_new = cause.culprit not in self._told and not _problem_with(cause.layer)
            if cause.is_certain and is_new:
                self.warn_of_rows(f"{cause}, and sees only one micro-batch.")
                self._told.update([cause.culprit] * self.splits)

    def check_layers(self) -> None:
        found: dict[str, list[str]] = {}
        for layer in models.layers_of(self._model):
            if problem := _problem_with(layer):
                found.setdefault(problem, []).append(layer.name)
        for problem, names in found.items():
            if problem not in self._told:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                self.warn_of_rows(problem.format(", ".join(map(repr, names[:3])) + more))
                self._told.update([problem] * self.splits)

    def watch_proportions(self, message: str, numbers: Sequence[tf.Tensor]) -> None:
        """Has `check_proportions` warn unless every micro-batch's numbers are in one proportion."""
        if not self.splits:
            return
        extremes, stacked = self._extremes(message, len(numbers)), tf.stack(numbers)
        total = tf.reduce_sum(tf.abs(stacked))
        shares = stacked / tf.where(numbers[0] < 0, -total, total)
        widened = [tf.minimum(extremes[0], shares), tf.maximum(extremes[1], shares)]
        extremes.assign(tf.where(total > 0, tf.stack(widened), extremes))

    def watch_for(self, message: str, happens: tf.Tensor) -> None:
        """Has `check_proportions` warn if that is ever true."""
        if self.splits:
            extremes = self._extremes(message, 1)
            extremes.assign(tf.where(happens, np.array([[0.0], [1.0]]), extremes))

    def _extremes(self, message: str, count: int) -> tf.Variable:
        if (message, count) not in self._shares:
            self._shares[message, count] = models.new_tally(self._model, _no_extremes(count))
        return self._shares[message, count]

    def check_proportions(self, *, window_is_empty: bool) -> None:
        """Only the micro-batches of one window need agree, so an empty one starts afresh."""
        for (message, _), extremes in self._shares.items():
            least, most = extremes.numpy()
            if np.any(most - least > np.abs(least) * _TOLERANCE):
                self.warn_of_rows(message)
            if window_is_empty:
                extremes.assign(_no_extremes(len(least)))


def _no_extremes(count: int) -> np.ndarray:
    return np.array([[np.inf] * count, [-np.inf] * count])


def _problem_with(layer: keras.layers.Layer | None) -> str | None:
    if layer is None:
        return None
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        return (
            "BatchNormalization layer {} normalises each micro-batch by itself. Freeze it with "
            "trainable=False, or have split mode run it in stages, with the batch's statistics."
        )
    if isinstance(layer, keras.layers.SpectralNormalization):
        return (
            "SpectralNormalization layer {} rescales its kernel in every micro-batch. Raise its "
            "power_iterations until that has converged, or use a kernel constraint."
        )
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        return (
            "stateful layer {} carries its state from each micro-batch to the next. Pass the "
            "state in and out yourself, with stateful=False."
        )
    if not isinstance(layer, keras.Model) and any(
        map(optimizers.is_overwritten, layer.trainable_weights)
    ):
        return "layer {} takes new float8 scales from every micro-batch. Train it in 16 bits."
    return None
