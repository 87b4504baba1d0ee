"""Turns the terms of a loss into the one weight that a window takes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.training.exactness import Exactness
from tf_accum.training.source import Applied
from tf_accum.training.weights.divisors import Term, first_nonzero
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, MicroBatch


def weigh(applied: Applied, rows: tf.Tensor, summing: bool, exactness: Exactness) -> MicroBatch:
    """The gradient of `rows` rows, as it goes into the window."""
    # Keras divides each replica's mean by the number of replicas, and the window must not.
    if applied.weight is not None:
        return MicroBatch(applied.grads, applied.weight, float(1 if summing else replicas.count()))
    check_doubts(applied.terms, exactness, hidden=not applied.computed_loss)
    check_terms(applied.terms, rows, exactness)
    check_reduction(applied.terms, summing, exactness)
    weight = weight_of(applied.terms, rows, summing)
    if summing:
        return MicroBatch(applied.grads, weight, 1 / weight)
    # The gradient of a mean over no rows may be NaN.
    return MicroBatch(applied.grads, tf.where(rows > 0, weight, 0), float(replicas.count()))


def weight_of(terms: Sequence[Term], rows: tf.Tensor, summing: bool) -> Any:
    """The size of the first divisor that is of the window's own kind, and not 0."""
    return tf.maximum(tf.abs(_divisor_of(terms, summing) if terms else rows), NEGLIGIBLE_WEIGHT)


def sign_of(terms: Sequence[Term], exactness: Exactness) -> tf.Tensor | None:
    """That divisor's sign in a window of means, as 1 or -1; or None if it cannot be negative."""
    signed = [term for term in terms if term.magnitude is not None]
    for term in signed:
        exactness.watch_for(
            f"the sample weights of {term.name} add up to 0 in a micro-batch, so Keras gives it no "
            "gradient.",
            (term.divisor == 0) & (tf.convert_to_tensor(term.magnitude) > 0),
        )
    one = tf.constant(1, tf.float64)
    return tf.where(_divisor_of(terms, False) < 0, -one, one) if signed else None


def _divisor_of(terms: Sequence[Term], summing: bool) -> tf.Tensor:
    alike = [term for term in terms if term.summed == summing] or terms
    return first_nonzero([term.divisor for term in alike])


def check_doubts(terms: Sequence[Term], exactness: Exactness, *, hidden: bool) -> None:
    """`hidden` says that a gradient did not come from `compute_loss`."""
    if hidden:
        exactness.warn_of_rows(
            "train_step computes its loss without compute_loss, which hides the weight, so "
            "micro-batches count by their rows. Pass weight= to the optimizer."
        )
    for term in terms:
        if term.doubt:
            exactness.warn_of_rows(f"{term.name} {term.doubt}.")


def check_reduction(terms: Sequence[Term], summing: bool, exactness: Exactness) -> None:
    if summing and terms and not any(term.summed for term in terms):
        exactness.warn(
            f'the optimizer has reduction="sum", but {terms[0].name} is a mean, so an update is '
            "the sum of its batches' means. Leave that out, or give it to the loss."
        )


def check_terms(terms: Sequence[Term], rows: tf.Tensor, exactness: Exactness) -> None:
    """Warns, now or once a graph has run, unless one weight serves all the terms."""
    means = [term for term in terms if not term.summed]
    sums = [term for term in terms if term.summed]
    if means and sums:
        exactness.warn_of_rows(
            f"{sums[0].name} is a sum and {means[0].name} a mean, and a micro-batch has only "
            "one weight. Give them the same reduction."
        )
    elif len(means) > 1:
        names = dict.fromkeys(term.name for term in means)
        exactness.watch_proportions(
            f"{' and '.join(names)} divide by numbers that are not "
            "proportional from one micro-batch to the next, and a micro-batch has only one "
            'weight: that of the first. Use reduction="sum" for every output with fixed '
            "loss_weights, or give all terms the same mask.",
            [term.divisor for term in means],
        )
    for term in means:
        if term.counts_padding:
            exactness.watch_proportions(
                f"{term.name} divides by the padded length, which differs between "
                "micro-batches and would be the longest in a large batch. Give the loss "
                'reduction="mean_with_sample_weight", or mask the padding.',
                [term.divisor, rows],
            )
