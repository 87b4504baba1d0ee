"""Gives a step of one pass on several replicas the gradient that one device would give.

Keras has each replica divide its loss by its own rows or tokens, and then averages the replicas.
That is another mean where they have different numbers. So each term is rescaled to the
divisor of all replicas together.
"""

from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.distribute.peers import meeting_on_host
from tf_accum.internals import graphs
from tf_accum.training.losses.terms import Term, means_in
from tf_accum.training.plans.compiled import Deferred


class Pooling:
    """For one trace. Whether it applies is known only once that has been scheduled.

    Attributes:
        is_possible: False once a term has turned up whose divisor is hidden.
        factors: For each mean so far, what its gradient is multiplied by.
        rows: The replicas' average, once `evened_rows` has been called.
    """

    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred
        deferred.may_pool = True
        self.is_possible, self.factors = True, list[tf.Tensor]()
        self.rows: tf.Tensor | None = None

    @property
    def applies(self) -> bool:
        return self.is_possible and self._deferred.pools

    def evened(self, divisor: Any) -> tf.Tensor:
        """The replicas' average."""

        def average(own: tf.Tensor) -> tf.Tensor:
            if not self.applies:
                return own
            has_peers = replicas.spans_processes(tf.distribute.get_strategy())
            with tf.control_dependencies([meeting_on_host([own])] if has_peers else []):
                return replicas.all_sum([own])[0] / replicas.count()

        return self._later(average, tf.convert_to_tensor(divisor, tf.float64))

    def evened_rows(self, rows: tf.Tensor) -> tf.Tensor:
        if self.rows is None or not graphs.is_reachable(self.rows):
            self.rows = self.evened(rows)
        return self.rows

    def tracked(self, rows: tf.Tensor, update: Any, value: Any, sample_weight: Any = None) -> Any:
        """Updates the mean of one output's loss, which has no weight if the rows are not known."""
        by_rows = _ratio(rows, self.evened_rows(rows))
        return update(value, by_rows if sample_weight is None else sample_weight)

    def term(
        self, term: Term, result: tf.Tensor, rows: tf.Tensor, *, is_shared_out: bool
    ) -> tuple[Term, tf.Tensor]:
        """`is_shared_out` says whether Keras divides the term by the number of replicas."""
        one, count = tf.constant(1, tf.float64), replicas.count()
        if term.summed:
            return term, _scaled(result, self._choice(count if is_shared_out else 1, 1), one)
        if not (is_shared_out or means_in(result)):
            return term, result
        average = self.evened(term.divisor)
        self.factors.append(_ratio(term.divisor, average))
        # Keras weighs each replica's loss by its rows when it logs their mean.
        by_rows = _ratio(rows, self.evened_rows(rows))
        share = one if is_shared_out else self._choice(1 / count, 1)
        return term._replace(divisor=average), _scaled(
            result, share * tf.math.divide_no_nan(self.factors[-1], by_rows), by_rows
        )

    def _choice(self, if_applies: float, otherwise: float) -> tf.Tensor:
        def choose(_: tf.Tensor) -> tf.Tensor:
            return tf.constant(if_applies if self.applies else otherwise, tf.float64)

        return self._later(choose, tf.constant(0, tf.float64))

    def _later(self, fn: Any, given: tf.Tensor) -> tf.Tensor:
        return self._deferred.markers.defer(fn, given, like=given, uses_variables=False)


def _ratio(own: tf.Tensor, average: tf.Tensor) -> tf.Tensor:
    return tf.where(average == own, tf.ones_like(average), tf.math.divide_no_nan(own, average))


def _scaled(result: tf.Tensor, factor: tf.Tensor, of_gradient: tf.Tensor) -> tf.Tensor:
    """`of_gradient` leaves the value as it is."""

    @tf.custom_gradient
    def rescaled(x: tf.Tensor) -> Any:
        return tf.identity(x), lambda grad: grad * tf.cast(of_gradient, grad.dtype)

    return rescaled(result * tf.cast(factor, result.dtype))
