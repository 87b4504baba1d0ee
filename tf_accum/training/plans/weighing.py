"""Gives a batch's gradient the weight with which it goes into the window."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.rows import between, has_rows
from tf_accum.rows import count as count_rows
from tf_accum.training.losses.terms import Share, Term, first_nonzero
from tf_accum.training.plans.plan import Batch
from tf_accum.training.source import Applied
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, Gradient, MicroBatch


def share_for(batch: Batch) -> Share | None:
    """None if nothing needs the terms of the loss, as a window on one replica does not."""
    assert batch.windows is not None
    return None if batch.windows.spans_batches and replicas.count() == 1 else Share()


def weigh(batch: Batch, applied: Applied, rows: tf.Tensor) -> tuple[MicroBatch, tf.Tensor | None]:
    """For a batch of `rows` rows. Also returns the sign of its divisor, if that may be -1."""
    grads, summing = applied.grads, batch.source.summing
    # Keras divides each replica's mean by the number of replicas, and the window must not.
    scale = float(1 if summing else replicas.apart())
    if applied.weight is not None:
        return MicroBatch(grads, applied.weight, scale), None
    sign, least = None, NEGLIGIBLE_WEIGHT
    if survey := batch.survey and batch.survey():
        is_split = survey.proof.runs_model and batch.splitter
        divisor = _by_micro_batches(batch, survey) if is_split else survey.divisor(batch.data)
        divisor = rows if divisor is None else divisor
        if survey.proof.may_be_negative:
            sign = tf.where(divisor < 0, -tf.ones_like(divisor), tf.ones_like(divisor))
        if not all(each.is_safe for each in survey.proof.divisor):
            least = 0  # The gradient is then NaN, which a weight of 0 keeps out.
        if summing:
            grads = _with_regularisers_once(batch, survey.constants(batch.data), grads)
    else:
        divisor = _divisor_of(applied.terms, summing) if applied.terms else rows
    if summing:
        weight = tf.maximum(tf.abs(divisor), NEGLIGIBLE_WEIGHT)
        return MicroBatch(grads, weight, 1 / weight), None
    return MicroBatch(grads, tf.where(rows > 0, tf.maximum(tf.abs(divisor), least), 0), scale), sign


def _by_micro_batches(batch: Batch, survey: Any) -> tf.Tensor:
    """The divisor, where computing it for all rows at once could take too much memory."""
    assert batch.splitter is not None
    given, data = batch.splitter.tiles.size, batch.data
    size = tf.cast(given() if callable(given) else given, tf.int64)
    count = count_rows(next(filter(has_rows, tf.nest.flatten(data))))

    def add(start: tf.Tensor, total: tf.Tensor) -> Any:
        own = tf.nest.map_structure(
            lambda x: between(x, start, start + size) if has_rows(x) else x, data
        )
        return start + size, total + survey.divisor(own)

    first = tf.constant(0, tf.int64), tf.constant(0, tf.float64)
    return tf.while_loop(lambda start, _: start < count, add, first, parallel_iterations=1)[1]


def _divisor_of(terms: Sequence[Term], summing: bool) -> tf.Tensor:
    """The first that is of the window's own kind, and not 0."""
    alike = [term for term in terms if term.summed == summing] or terms
    return first_nonzero([term.divisor for term in alike])


def _with_regularisers_once(
    batch: Batch, constants: dict[int, Any], grads: Sequence[Gradient]
) -> list[Gradient]:
    """`constants` are the parts of the gradients that every batch has again."""
    assert batch.windows is not None
    surplus = 1 - batch.windows.regulariser_share() if constants else None
    return [
        grad - gradients.scaled(constants[i], surplus) if i in constants else grad
        for i, grad in enumerate(grads)
    ]
