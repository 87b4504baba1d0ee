"""The update under a synchronous distribution strategy."""

import math
from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.registry import ComponentSpec, VariableStore, Workspace, register
from tf_accum.replicas import per_replica, sum_over_replicas
from tf_accum.updates import keras_update
from tf_accum.updates.generic import Update
from tf_accum.updates.step import Step


class AcrossReplicas(Update):
    """Keeps sums on their replicas, and all-reduces once a window. It runs across replicas."""

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        super().initialize(spec, variables, workspace)
        self._strategy = spec.options["strategy"]
        self._is_reduced = spec.options.get("reduced", False)

    def weight_so_far(self, step: Step, states: list[Any]) -> tf.Tensor:
        weights = [state.total_weight for state in states]
        if step.weight_per_update == math.inf or not step.batches:
            return tf.add_n(weights)
        return sum_over_replicas(self._strategy, weights)

    def close(self, state: Workspace, step: Step) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        strategy = self._strategy
        forms = keras_update.forms(*(window.seen for window in step.windows))
        grads, totals = strategy.extended.call_for_each_replica(
            lambda replica: self._all_reduce(self.take(step, replica, forms)),
            args=(per_replica(strategy, range(len(step.windows))),),
        )
        totals = strategy.experimental_local_results(totals)[0]
        outcome, norm = self.apply(state, step, grads, totals[1:], strategy)
        return outcome, totals[0], norm

    def _all_reduce(self, taken: Any) -> tuple[list[Any], tf.Tensor]:
        """Returns the gradients of all replicas together; and the weight, then who had which."""
        context = tf.distribute.get_replica_context()
        own = tf.concat([[taken.total_weight], tf.cast(taken.held_kinds, tf.float64)], 0)
        if self._is_reduced:  # Each replica has the gradients of them all already.
            return list(taken.grads), own
        totals = context.all_reduce("SUM", own)
        share = tf.math.divide_no_nan(taken.total_weight, totals[0]) if self.mean else 1.0
        grads = list(taken.grads)
        # A collective packs its tensors into one, so they must be of one dtype.
        for dtype in (tf.float32, tf.float64):
            group = [
                i
                for i, grad in enumerate(grads)
                if grad is not None and gradients.sum_dtype(grad.dtype) == dtype
            ]
            if not group:
                continue
            parts = [gradients.scaled(grads[i], share, dtype) for i in group]
            for i, total in zip(group, context.all_reduce("SUM", parts), strict=True):
                merged = total if self.unmerged else gradients.distinct_rows(total)
                grads[i] = gradients.cast(merged, grads[i].dtype)
        return grads, totals


@register
class ReplicatedUpdate(AcrossReplicas):
    """All-reduces, and calls the optimizer itself."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return None if spec.options.get("strategy") else "there is no distribution strategy"
