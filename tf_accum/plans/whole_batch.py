"""The plan that does not cut: what the user passes is one micro-batch."""

from typing import Any

import tensorflow as tf

from tf_accum.plans.plan import Batch, Plan, regulariser_share
from tf_accum.registry import ComponentSpec, register
from tf_accum.sources.source import Applied
from tf_accum.sources.weighing import weigh


@register
class WholeBatch(Plan):
    """Runs the step once."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return None

    def run(self, batch: Batch) -> Any:
        source = batch.source

        def add(applied: Applied, rows: tf.Tensor) -> None:
            weighed = weigh(applied, rows, source.summing, source.exactness)
            batch.windows.add_micro_batch(weighed, applied.trace)

        share = regulariser_share(batch)
        if source.is_own:
            # The rest of such a step may look at the weights, and expects them updated.
            return source.run(batch.data, share, at_once=add).logs
        report = source.run(batch.data, share)
        for applied in report.applied:
            add(applied, report.rows)
        return report.logs
