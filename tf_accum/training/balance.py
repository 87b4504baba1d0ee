"""Makes a window's mean right where a loss divides by sample weights, and some are negative.

A window's own weights cannot be negative. So a micro-batch whose loss divided by -w goes in with
weight w and its gradient negated. If such weights make up N of the window's W, the large batch
would have divided by W - 2N, and the update takes the window's mean times W / (W - 2N).
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.distribute.placement import Contribution, Placement
from tf_accum.internals import graphs
from tf_accum.overrides import overriding
from tf_accum.registry import Workspace
from tf_accum.registry.declared import DeclaredState
from tf_accum.training.stage import Stage
from tf_accum.updates.generic import Update
from tf_accum.updates.step import Result, Step

# Below this part of W, what is left of W - 2N is rounding.
_CANCELLED = 1e-12
# Stands for a factor of 0, by which a fused update could not divide.
_VANISHING = 2.0**-100


class Balance:
    """N is stored beside the window. Parameter servers, and an Update of the user's, ignore it."""

    def __init__(self, placement: Placement, declared: DeclaredState) -> None:
        self._placement, self._declared = placement, declared
        self._negative: tf.Variable | None = None

    def update(self, stage: Stage, step: Step, given: Sequence[Contribution], trace: Any) -> Result:
        """Runs `step`, whose batches are those of `given`, with their signs and the factor."""
        if not isinstance(stage.component, Update):
            return stage.evaluate(step, trace)
        negative, counters = self._variable(), [window.counters() for window in step.windows]
        parts = [tf.stack([each.total_weight, 0]) for each in counters]
        batches = list(step.batches)
        for i, each in enumerate(given):
            sign = 1.0 if each.sign is None else each.sign
            weight = tf.convert_to_tensor(each.batch.weight, tf.float64)
            parts[i] += tf.stack([weight, weight * (1 - sign) / 2])
            batches[i] = each.batch._replace(scale=each.batch.scale * sign)
        total, new = tf.unstack(self._placement.total(parts))
        # So whatever empties the window need not know of this sum.
        held = new + tf.where(counters[0].count > 0, negative, 0)
        cancels = tf.abs(total - 2 * held) < _CANCELLED * total
        factor = tf.where(held > 0, total / (total - 2 * held), 1)
        factor = tf.where(cancels, tf.constant(_VANISHING, tf.float64), factor)
        with overriding(stage.component, window_factor=factor):
            result = stage.evaluate(step._replace(batches=batches), trace)
        with tf.control_dependencies([result.outcome]):
            negative.assign(held)
        return result

    def _variable(self) -> tf.Variable:
        if self._negative is None:
            with tf.init_scope(), tf.device(self._placement.windows[0].spec.device):
                workspace = Workspace()
                self._negative = workspace.declare("negative", graphs.local_variable(0, tf.float64))
                self._declared.adopt("Balance", workspace)
        return self._negative
