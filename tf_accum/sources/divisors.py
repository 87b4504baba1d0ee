"""Finds what a Keras loss divides by, by watching it run."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import overriding

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


class Term(NamedTuple):
    """One part of a loss.

    Attributes:
        name: Such as "output 'price'".
        divisor: What a mean divides by, or would: a float64 scalar.
        summed: Whether the term is a sum, and so not divided.
        doubt: Why `divisor` is a guess, if it is.
        counts_padding: Whether `divisor` counts tokens to which sample weights may give 0.
    """

    name: str
    divisor: tf.Tensor
    summed: bool = False
    doubt: str | None = None
    counts_padding: bool = False


def is_summed(loss: Any) -> bool:
    return isinstance(loss, keras.losses.Loss) and loss.reduction not in _MEANS


class WatchedLoss:
    """Stands in for one output's loss, and appends its term to `terms` when called."""

    def __init__(self, loss: Any, output: str, rows: tf.Tensor, terms: list[Term]) -> None:
        self._loss, self._rows, self._terms = loss, rows, terms
        self._name = f"the loss {output!r}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        loss, call, seen = self._loss, self._loss.call, []

        def watched_call(*args: Any, **kwargs: Any) -> Any:
            seen.append(call(*args, **kwargs))
            return seen[-1]

        mask = models.mask_of(y_pred)
        with overriding(loss, call=watched_call):
            result = loss(y_true, y_pred, sample_weight)
        is_stock = type(loss).__call__.__module__.startswith("keras.")
        if seen and (own_mask := models.mask_of(seen[0])) is not None:
            mask = own_mask if mask is None else mask & own_mask
        if len(seen) != 1 or not is_stock or len(seen[0].shape) == 0:
            return self._guess(result, reduced=is_stock and sample_weight is None and mask is None)
        doubt = None
        if isinstance(loss, getattr(keras.losses, "Circle", ())):
            doubt = "compares the rows of a batch with one another. Use a loss of single rows"
        divisor = _divisor(seen[0], sample_weight, mask, loss.reduction)
        by_size = mask is None and loss.reduction != "mean_with_sample_weight"
        counts_padding = by_size and len(getattr(sample_weight, "shape", ())) > 1
        self._terms.append(Term(self._name, divisor, is_summed(loss), doubt, counts_padding))
        return result

    def _guess(self, result: Any, reduced: bool) -> Any:
        doubt = (
            "reduces the batch by itself, and is taken to be a mean over its rows. Return one "
            "value for each row or token, and let Keras reduce them"
        )
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if replicas > 1:
            doubt += (
                ". If it calls a Keras loss object, which divides by the number of replicas, its "
                "gradients are now too small by that factor"
            )
        summed = is_summed(self._loss)
        self._terms.append(Term(self._name, self._rows, summed, None if summed else doubt))
        if reduced and not summed and replicas > 1:
            # Keras shares out a mean among the replicas only if it has taken that mean itself.
            return tf.where(self._rows > 0, result / replicas, tf.zeros_like(result))
        return result


def _divisor(values: Any, sample_weight: Any, mask: Any, reduction: str | None) -> tf.Tensor:
    """What Keras divides sum(values * sample_weight * mask) by, for a mean."""
    if mask is not None:
        mask = tf.cast(mask, tf.float64)
    if sample_weight is not None:
        sample_weight = tf.cast(tf.convert_to_tensor(sample_weight), tf.float64)
    weights = models.apply_mask(sample_weight, mask, "float64", "sum")
    if weights is None:
        return _size(values)
    if reduction == "mean_with_sample_weight":
        return tf.reduce_sum(weights)
    values, weights = models.to_same_rank(values, weights)
    size = tf.reduce_prod(
        tf.broadcast_dynamic_shape(tf.shape(values, tf.int64), tf.shape(weights, tf.int64))
    )
    size = tf.cast(size, tf.float64)
    return size if mask is None else tf.math.divide_no_nan(size * tf.reduce_sum(mask), _size(mask))


def _size(tensor: Any) -> tf.Tensor:
    return tf.cast(tf.size(tensor, tf.int64), tf.float64)
