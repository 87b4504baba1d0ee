"""Finds what a Keras loss divides by, by watching it run."""

import functools
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.frameworks import kinds, models
from tf_accum.internals import tapes
from tf_accum.overrides import overriding

_MEANS = ("auto", "sum_over_batch_size", "mean", "mean_with_sample_weight")
# Keeps the replicas of a batch that divides by zero in proportion, for the sake of its other terms.
_LEAST_DIVISOR = 1e-6


class Term(NamedTuple):
    """One part of a loss.

    Attributes:
        name: Such as "output 'price'".
        divisor: What a mean divides by, or would: a float64 scalar.
        summed: Whether the term is a sum, and so not divided.
        doubt: Why `divisor` is a guess, if it is.
        counts_padding: Whether `divisor` counts tokens to which sample weights may give 0.
        varies: Whether it is a mean whose `divisor` differs from row to row, as with a mask.
        magnitude: If `divisor` adds up sample weights, which may be negative: that of their sizes.
        mask: That of a mean over the tokens which it marks, if the `Share` asks for it.
    """

    name: str
    divisor: tf.Tensor
    summed: bool = False
    doubt: str | None = None
    counts_padding: bool = False
    varies: bool = False
    magnitude: tf.Tensor | None = None
    mask: tf.Tensor | None = None


def first_nonzero(numbers: Sequence[tf.Tensor]) -> tf.Tensor:
    """Or 0, if all are."""
    return functools.reduce(lambda found, later: tf.where(found != 0, found, later), numbers)


def is_summed(loss: Any) -> bool:
    return kinds.is_a(loss, kinds.LOSS) and loss.reduction not in _MEANS


class Share(NamedTuple):
    """Where a micro-batch stands in its batch, and the batch in its window.

    The loss of a micro-batch that was cut from a batch is made to stand for that batch's: the
    weighted mean of those losses is the batch's, term by term.

    Attributes:
        regularisers: Gives the part of the weight regularisers to keep; None keeps all.
        batch_rows: Those of the batch on all replicas, as a float64; None if it was not cut.
        divisors: The batch's own, for the terms at these places.
        stretches: For the places of terms, and for metrics, that divide by the padded length: the
            batch's over the trimmed micro-batch's.
        start: The rows of this replica's batch that come before the micro-batch.
        notes_masks: Whether terms are to have their masks.
        pooling: Rescales the terms to the divisors of all replicas, if that may be wanted.
    """

    regularisers: Callable[[], tf.Tensor] | None = None
    batch_rows: tf.Tensor | None = None
    divisors: Mapping[int, tf.Tensor] = types.MappingProxyType({})
    stretches: Mapping[Any, tf.Tensor] = types.MappingProxyType({})
    start: Any = 0
    notes_masks: bool = False
    pooling: Any = None

    def as_mean(self, total: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """A sum over `rows` rows, as a mean that stands for the batch's sum."""
        if self.batch_rows is None:
            return total
        factor = tf.math.divide_no_nan(self.batch_rows, rows) / replicas.count()
        if total.shape.rank == 0:
            return total * tf.cast(factor, total.dtype)
        # Unreduced values are logged row by row, so only their gradient may change.
        values = tf.stop_gradient(total)
        return values + tf.cast(factor, total.dtype) * (total - values)


class StandIn:
    """For one output's loss. It calls `on_call(loss, name, y_true, y_pred, sample_weight)`."""

    def __init__(self, on_call: Callable[..., Any], loss: Any, name: str) -> None:
        self._loss, self._call = loss, functools.partial(on_call, loss, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self._call(y_true, y_pred, sample_weight)


class WatchedLoss:
    """Stands in for one output's loss, and appends its term to `terms` when called.

    Of a loss that is among the `judged` it has no doubts: a survey has cleared it, or warned.
    """

    def __init__(
        self,
        loss: Any,
        output: str,
        rows: tf.Tensor,
        terms: list[Term],
        share: Share,
        judged: Container[str],
    ) -> None:
        self._loss, self._rows, self._terms = loss, rows, terms
        self._share = share
        self._name = f"the loss {output!r}"
        self._is_judged = self._name in judged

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
        known = self._share.divisors.get(len(self._terms))
        undivided = {} if known is None else {"reduction": "sum"}
        with overriding(loss, call=watched_call, **undivided):
            result = loss(y_true, y_pred, sample_weight)
        is_stock = kinds.is_stock(type(loss).__call__)
        if seen and (own_mask := models.mask_of(seen[0])) is not None:
            mask = own_mask if mask is None else mask & own_mask
        reduced = False
        if len(seen) != 1 or not is_stock or len(seen[0].shape) == 0:
            reduced = is_stock and sample_weight is None and mask is None
            result = self._guess(result, reduced, y_true)
        else:
            term = self._term(seen[0], sample_weight, mask)
            # Such as a loss that picks some values with tf.boolean_mask.
            picks = seen[0].shape[0] != tf.nest.flatten(y_pred)[0].shape[0] and not term.summed
            self._terms.append(term._replace(varies=term.varies or picks))
        if (stretch := self._share.stretches.get(len(self._terms) - 1)) is not None:
            result = self._stretch(result, stretch)
        if (pooling := self._share.pooling) is not None and not is_summed(loss):
            is_shared_out = not reduced or models.replicas_within(loss) == 1
            self._terms[-1], result = pooling.term(
                self._terms[-1], result, is_shared_out=is_shared_out
            )
        if known is not None:
            return self._divide(result, known)
        return self._share.as_mean(result, self._rows) if is_summed(loss) else result

    def _term(self, values: Any, sample_weight: Any, mask: Any) -> Term:
        loss = self._loss
        by_weight = loss.reduction == "mean_with_sample_weight"
        by_size = mask is None and not by_weight
        is_signed = by_weight and sample_weight is not None
        varies, weights = mask is not None or is_signed, _weights(sample_weight, mask)
        if by_weight and weights is not None:
            # In the loss's own precision, since weights that nearly cancel leave only rounding.
            divisor = tf.cast(tf.reduce_sum(tf.cast(weights, loss.dtype)), tf.float64)
        else:
            divisor = _elements(values, weights, mask)
        return Term(
            self._name,
            divisor,
            summed=is_summed(loss),
            counts_padding=by_size and len(getattr(sample_weight, "shape", ())) > 1,
            varies=(varies or not isinstance(values, tf.Tensor)) and not is_summed(loss),
            magnitude=tf.reduce_sum(tf.abs(weights)) if is_signed else None,
            mask=mask if self._share.notes_masks and not (is_signed or is_summed(loss)) else None,
        )

    def _stretch(self, result: tf.Tensor, stretch: tf.Tensor) -> tf.Tensor:
        term = self._terms[-1]
        self._terms[-1] = term._replace(divisor=term.divisor * stretch)
        return result if term.summed else result / tf.cast(stretch, result.dtype)

    def _divide(self, total: tf.Tensor, batch_divisor: tf.Tensor) -> tf.Tensor:
        """Divides by this micro-batch's part, by rows, of what the batch divides by."""
        part = tf.math.divide_no_nan(self._rows, self._share.batch_rows)
        weight = tf.maximum(tf.abs(batch_divisor), _LEAST_DIVISOR) * part
        self._terms[-1] = self._terms[-1]._replace(divisor=weight, varies=False)
        divisor = batch_divisor * part * models.replicas_within(self._loss)
        return tf.math.divide_no_nan(total, tf.cast(divisor, total.dtype))

    def _guess(self, result: Any, reduced: bool, y_true: Any) -> Any:
        doubt = (
            "reduces the batch by itself, and is taken to be a mean over its rows. Return one "
            "value for each row or token, and let Keras reduce them"
        )
        if replicas.count() > 1:
            doubt += (
                ". If it calls a Keras loss object, which divides by the number of replicas, its "
                "gradients are now too small by that factor"
            )
        summed, own = is_summed(self._loss), self._rows
        targets = list(filter(rows.has_rows, tf.nest.flatten(y_true)))
        if targets and self._share.batch_rows is None:  # Other parts may have other rows.
            own = tf.cast(rows.count(targets[0]), tf.float64)
        self._terms.append(
            Term(self._name, own, summed, None if summed or self._is_judged else doubt)
        )
        if reduced and not summed and replicas.count() > 1 and self._share.pooling is None:
            # Keras shares out a mean among the replicas only if it has taken that mean itself.
            share = result / models.replicas_within(self._loss)
            return tf.where(self._rows > 0, share, tf.zeros_like(result))
        return result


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
