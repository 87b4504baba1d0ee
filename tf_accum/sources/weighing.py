"""Turns the terms of a loss into the one weight that a window takes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.sources.divisors import Term
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.source import Applied
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, MicroBatch


def weigh(applied: Applied, rows: tf.Tensor, summing: bool, exactness: Exactness) -> MicroBatch:
    """The gradient of `rows` rows, as it goes into the window."""
    # Keras divides each replica's mean by the number of replicas, and the window must not.
    if applied.weight is not None:
        return MicroBatch(applied.grads, applied.weight, float(1 if summing else replicas.count()))
    check_doubts(applied.terms, exactness, hidden=not applied.computed_loss)
    check_terms(applied.terms, rows, exactness)
    weight = weight_of(applied.terms, rows, summing)
    if summing:
        return MicroBatch(applied.grads, weight, 1 / weight)
    # The gradient of a mean over no rows may be NaN.
    return MicroBatch(applied.grads, tf.where(rows > 0, weight, 0), float(replicas.count()))


def weight_of(terms: Sequence[Term], rows: tf.Tensor, summing: bool) -> Any:
    """The first divisor of the window's own kind."""
    alike = [term for term in terms if term.summed == summing] or terms
    return tf.maximum(alike[0].divisor if alike else rows, NEGLIGIBLE_WEIGHT)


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
        exactness.watch_proportions(
            f"{' and '.join(term.name for term in means)} divide by numbers that are not "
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
