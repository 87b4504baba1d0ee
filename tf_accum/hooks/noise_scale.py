"""Estimates the gradient noise scale (McCandlish et al. 2018) from micro-batches and windows.

A micro-batch of weight w has a gradient g with E|g|^2 = |G|^2 + S/w, where G is the true gradient
and S the variance of one unit of weight. For n of them, with total weight W and weighted mean m,

    S = (sum(w |g|^2) - W |m|^2) / (n - 1)    and    |G|^2 = |m|^2 - S/W

are unbiased whatever the weights. The noise scale is the ratio of their moving averages.
"""

import math
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, MicroBatch

_SMOOTHING = 0.99


class NoiseScale:
    """A run's folder stores its state. After any other restore, the averages begin again."""

    def __init__(self) -> None:
        with tf.init_scope():
            # This window's micro-batch count, samples n, and sum(w |g|^2).
            self._window = graphs.local_variable([0.0] * 3, tf.float64)
            # S and |G|^2. Both start at zero, and so their bias cancels in the ratio.
            self._averages = graphs.local_variable([0.0] * 2, tf.float64)
            # The last update's gradient norm, and its weight for each micro-batch.
            self._last = graphs.local_variable([math.nan] * 2, tf.float64)

    @property
    def variables(self) -> list[tf.Variable]:
        return [self._window, self._averages, self._last]

    def observe(
        self,
        added: tf.Tensor,
        count: tf.Tensor,
        updated: tf.Tensor,
        total_weight: tf.Tensor,
        squared_norm: tf.Tensor,
        *,
        summed: bool,
    ) -> None:
        """Takes in one call of the optimizer.

        Args:
            added: What it added to the micro-batch count, to n, and to sum(w |g|^2).
            count: The micro-batches in the window.
            updated: Whether it updated.
            total_weight: The weight of the window, if it did.
            squared_norm: That of the window's gradient, if it did.
            summed: Whether that gradient is the sum, and not the mean.
        """
        count = tf.cast(count, tf.float64)
        window = tf.where(count == added[0], tf.zeros_like(added), self._window) + added
        self._window.assign(window)
        observed, samples, squares = tf.unstack(window)
        mean_square = squared_norm / total_weight**2 if summed else squared_norm
        noise = (squares - total_weight * mean_square) / (samples - 1)
        sample = tf.stack([noise, mean_square - noise / total_weight])
        # A window that was restored half full has micro-batches that were never measured.
        usable = updated & (observed == count) & (samples > 1)
        usable &= tf.reduce_all(tf.math.is_finite(sample))
        smoothed = _SMOOTHING * self._averages + (1 - _SMOOTHING) * sample
        self._averages.assign(tf.where(usable, smoothed, self._averages))
        last = tf.stack([tf.sqrt(squared_norm), total_weight / count])
        self._last.assign(tf.where(updated, last, self._last))

    def report(self) -> dict[str, float]:
        """The figures that are known so far."""
        norm, weight = self._last.numpy().tolist()
        noise, signal = self._averages.numpy().tolist()
        report = {} if math.isnan(weight) else {"gradient_norm": norm}
        if signal > 0 and weight > 0:
            report["noise_scale"] = max(noise, 0.0) / signal
            report["suggested_steps"] = max(1, math.ceil(report["noise_scale"] / weight))
        return report


def measurement(batch: MicroBatch, squared_norm: tf.Tensor, loss_scale: Any) -> tf.Tensor:
    """Whether a micro-batch is a sample of the noise, and its weight times its squared norm."""
    weight = tf.convert_to_tensor(batch.weight, tf.float64)
    square = weight * squared_norm * (batch.scale / loss_scale) ** 2
    return tf.where(weight > NEGLIGIBLE_WEIGHT, tf.stack([tf.ones_like(square), square]), 0)
