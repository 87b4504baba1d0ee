"""Finds what a Keras loss divides by, by watching it run."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.frameworks import kinds, models
from tf_accum.internals import tapes
from tf_accum.overrides import overriding

_MEANS = ("auto", "sum_over_batch_size", "mean", "mean_with_sample_weight")
_ADDING = frozenset({"Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Sub"})
# An op, and whether its constant comes last.
_SCALING = {("Mul", False), ("Mul", True), ("RealDiv", True)}


class Term(NamedTuple):
    """One part of a loss.

    Attributes:
        divisor: What a mean divides by, or would: a float64 scalar.
        summed: Whether the term is a sum, and so not divided.
        mask: That of a mean over the tokens which it marks, if the `Share` asks for it.
    """

    divisor: tf.Tensor
    summed: bool = False
    mask: tf.Tensor | None = None


def first_nonzero(numbers: Sequence[tf.Tensor]) -> tf.Tensor:
    """Or 0, if all are."""
    return functools.reduce(lambda found, later: tf.where(found != 0, found, later), numbers)


def is_summed(loss: Any) -> bool:
    return kinds.is_a(loss, kinds.LOSS) and loss.reduction not in _MEANS


class Share(NamedTuple):
    """What is wanted of a batch's terms.

    Attributes:
        notes_masks: Whether they are to have their masks.
        pooling: Rescales them to the divisors of all replicas, if that may be wanted.
    """

    notes_masks: bool = False
    pooling: Any = None


def means_in(scalar: tf.Tensor) -> list[tf.Operation]:
    """The `Mean` ops, if a traced scalar only adds up some means times constants."""
    op = scalar.op
    if op.type == "Mean":
        return [op]
    varying = [each for each in op.inputs if tf.get_static_value(each) is None]
    is_scaled = len(varying) == 1 and (op.type, varying[0] is op.inputs[0]) in _SCALING
    found = [means_in(each) for each in varying] if is_scaled or op.type in _ADDING else []
    return [each for own in found for each in own] if all(found) else []


class WatchedLoss:
    """Stands in for one output's loss, and appends its term to `terms` when called."""

    def __init__(self, loss: Any, rows: tf.Tensor, terms: list[Term], share: Share) -> None:
        self._loss, self._rows, self._terms, self._share = loss, rows, terms, share

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        loss, call, seen = self._loss, models.as_called(self._loss, self._loss.call), []

        @tapes.hide_from_autograph
        def watched_call(*args: Any, **kwargs: Any) -> Any:
            values = call(*args, **kwargs)
            # Keras also takes a Python number, a list or an array.
            seen.append(values if tf.is_tensor(values) else tf.convert_to_tensor(values))
            return values

        mask = models.mask_of(y_pred)
        with overriding(loss, call=watched_call):
            result = loss(y_true, y_pred, sample_weight)
        is_stock = kinds.is_stock(type(loss).__call__)
        if seen and (own_mask := models.mask_of(seen[0])) is not None:
            mask = own_mask if mask is None else mask & own_mask
        reduced = False
        if len(seen) != 1 or not is_stock or len(seen[0].shape) == 0:
            reduced = is_stock and sample_weight is None and mask is None
            result = self._guess(result, reduced, y_true)
        else:
            self._terms.append(self._term(seen[0], sample_weight, mask))
        if (pooling := self._share.pooling) is not None and not is_summed(loss):
            is_shared_out = not reduced or models.replicas_within(loss) == 1
            self._terms[-1], result = pooling.term(
                self._terms[-1], result, self._rows, is_shared_out=is_shared_out
            )
        return result

    def _term(self, values: Any, sample_weight: Any, mask: Any) -> Term:
        loss = self._loss
        by_weight = loss.reduction == "mean_with_sample_weight"
        is_signed = by_weight and sample_weight is not None
        weights = _weights(sample_weight, mask)
        if by_weight and weights is not None:
            # In the loss's own precision, since weights that nearly cancel leave only rounding.
            divisor = tf.cast(tf.reduce_sum(tf.cast(weights, loss.dtype)), tf.float64)
        else:
            divisor = _elements(values, weights, mask)
        has_mask = self._share.notes_masks and not (is_signed or is_summed(loss))
        return Term(divisor, is_summed(loss), mask if has_mask else None)

    def _guess(self, result: Any, reduced: bool, y_true: Any) -> Any:
        """For a loss that reduces the batch by itself, which is taken for a mean over its rows."""
        summed, own = is_summed(self._loss), self._rows
        targets = list(filter(rows.has_rows, tf.nest.flatten(y_true)))
        if targets:  # Other parts may have other rows.
            own = tf.cast(rows.count(targets[0]), tf.float64)
        self._terms.append(Term(own, summed))
        if not reduced or summed or replicas.count() == 1 or self._share.pooling is not None:
            return result

        @tf.custom_gradient
        def zero_if_empty(mean: tf.Tensor) -> Any:
            return tf.where(self._rows > 0, mean, tf.zeros_like(mean)), lambda grad: grad

        # Keras shares out a mean among the replicas only if it has taken that mean itself.
        return zero_if_empty(result / models.replicas_within(self._loss))


def _weights(sample_weight: Any, mask: Any) -> Any:
    """Their product as a float64, or None if there is neither."""
    if mask is not None:
        mask = tf.cast(mask, tf.float64)
    if sample_weight is not None:
        sample_weight = tf.cast(tf.convert_to_tensor(sample_weight), tf.float64)
    return models.apply_mask(sample_weight, mask, "float64", "sum")


def _elements(values: Any, weights: Any, mask: Any) -> tf.Tensor:
    """What Keras divides sum(values * weights) by, for a mean over elements."""
    if weights is None:
        return _size(values)
    values, weights = models.to_same_rank(values, weights)
    size = tf.reduce_prod(
        tf.broadcast_dynamic_shape(tf.shape(values, tf.int64), tf.shape(weights, tf.int64))
    )
    size = tf.cast(size, tf.float64)
    if mask is None:
        return size
    return tf.math.divide_no_nan(size * tf.reduce_sum(tf.cast(mask, tf.float64)), _size(mask))


def _size(tensor: Any) -> tf.Tensor:
    return tf.cast(tf.size(tensor, tf.int64), tf.float64)
