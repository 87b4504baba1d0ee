"""The plan that does not cut: what the user passes is one micro-batch."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_accum import tracing
from tf_accum.distribute.placement import Contribution
from tf_accum.registry import ComponentSpec, register
from tf_accum.training.plans.plan import Batch, Gathered, Plan
from tf_accum.training.plans.weighing import share_for, weigh
from tf_accum.training.source import Applied


@register
class WholeBatch(Plan):
    """Runs the step once. It serves `steps=`, and a batch that is no larger than the size."""

    better_than = ("OnePass", "TwoPasses")

    def objection(self, spec: ComponentSpec) -> str | None:
        return "the batch may be larger than micro_batch_size" if spec.options["cut"] else None

    def run(self, batch: Batch) -> Gathered:
        source = batch.source
        if batch.windows is None:
            return Gathered([], source.run_plainly(batch.data))
        # Code that follows the optimizer's call may use the weights, and expects them updated. A
        # trace shows whether any does; if so, XLA has to compile the window and update too.
        if source.needs_update_within(batch.data):
            compiles = source.compiles and batch.splitter is None
            through = functools.partial(run_through, batch)
            return Gathered([], tracing.call(through, batch.data, jit_compile=compiles))
        report = source.run(batch.data, share_for(batch))
        own = [_contribution(batch, applied, report.rows) for applied in report.applied]
        return Gathered(own, report.logs)


def run_through(batch: Batch, data: Any) -> Any:
    """Runs the step, whose call of the optimizer adds to the window. Returns the logs."""
    return batch.source.run_through(data, share_for(batch), functools.partial(add, batch))


def add(batch: Batch, applied: Applied, rows: tf.Tensor) -> None:
    assert batch.windows is not None
    batch.windows.add(_contribution(batch, applied, rows))


def _contribution(batch: Batch, applied: Applied, rows: tf.Tensor) -> Contribution:
    assert batch.windows is not None
    weighed, sign = weigh(batch, applied, rows)
    return dataclasses.replace(batch.windows.contribution(weighed, applied.trace.value), sign=sign)
