"""`explain` for a batch that has not run: what the step would do with it."""

import math
from typing import Any

import tensorflow as tf

from tf_accum.frameworks import models
from tf_accum.overrides import overriding
from tf_accum.rows import spec_of
from tf_accum.training import explanation, given_batch, memory_table, window_lines
from tf_accum.training.automatic import PREDICT, TRAIN
from tf_accum.training.explanation import Choice
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.sizing.forecast import Forecast
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.step import TrainStep
from tf_accum.training.survey import specs_of

_NO_GRAPH = "  No memory is predicted, because the step has no one graph that can be cut."


def describe(step: TrainStep, batch: Any) -> str:
    """For training, or for prediction if the model has not been compiled."""
    model, name = step.model, TRAIN if models.is_compiled(step.model) else PREDICT
    given_batch.build_for(model, _share_of(step, name, batch))
    if name == PREDICT:
        return "\n".join(_of_batch(step, name, batch))
    specs = specs_of(batch)
    if step.accumulation and step.streaming.may_keep and not step.is_global:
        step.streaming.must_keep(specs)
    lines = _of_window(step, batch) if step.keeps_batches else _of_batch(step, name, batch)
    return "\n".join(
        [*window_lines.of_window(step), *lines, *window_lines.of_replicas(step, specs)]
    )


def _of_window(step: TrainStep, batch: Any) -> list[str]:
    """For as many batches like that one as fill it."""
    size, rows = step.settings.size, Shape.of([batch]).rows
    count = min(size.count_at(step.model.optimizer.iterations), size.weight / rows)

    def joined(part: Any) -> Any:
        return spec_of(part, math.ceil(count) * part.shape[0]) if part.shape.rank else part

    parts = tf.nest.flatten(batch)
    if all(isinstance(part, tf.TensorSpec | tf.Tensor) for part in parts):
        batch = tf.nest.map_structure(joined, batch)
    share = -(-rows // step.model.distribute_strategy.num_replicas_in_sync)
    given = {} if step.splits else {"given_size": share}
    with step.joiner.whole.split.active() as twin, overriding(twin.automatic or twin, **given):
        return _of_batch(twin, TRAIN, batch)


def _share_of(step: TrainStep, name: str, batch: Any) -> Any:
    """What the first replica's step is given."""
    replicas = step.model.distribute_strategy.num_replicas_in_sync
    if replicas == 1 or (step.is_global and name == TRAIN):
        return batch
    return given_batch.between(batch, 0, -(-Shape.of([batch]).rows // replicas))


def _of_batch(step: TrainStep, name: str, batch: Any) -> list[str]:
    share, forecaster = _share_of(step, name, batch), step.forecasters[name]
    forecaster.forget()  # The model may have changed since, and may again before its next step.
    try:
        if step.automatic:
            lines = _automatic(step, name, share)
        else:
            lines = _fixed(step, name, Shape.of([share]).rows, forecaster.forecast(share))
        if forecaster.error and not step.model.run_eagerly:
            raise forecaster.error
    finally:
        forecaster.forget()
    return lines


def _automatic(step: TrainStep, name: str, share: Any) -> list[str]:
    assert step.automatic is not None
    sizer = step.automatic.sizers[name]
    shape = sizer.shape_of([share])
    outlook = sizer.predict(share)
    if outlook.refusal:
        return explanation.refused(step.model, name, outlook)
    decision = sizer.decisions.find(shape) or outlook.decision
    way, forecast = decision.way, outlook.forecast
    lines = [*_plan(step, name, shape.rows, way, forecast), explanation.why(way.size, decision)]
    return lines + _memory(step, way, forecast, outlook.limit.bytes)


def _fixed(step: TrainStep, name: str, rows: int, forecast: Forecast | None) -> list[str]:
    size = step.settings.micro_batch_size
    way = Way(size if isinstance(size, int) and size < rows else None)
    return _plan(step, name, rows, way, forecast) + _memory(step, way, forecast, None)


def _plan(step: TrainStep, name: str, rows: int, way: Way, forecast: Forecast | None) -> list[str]:
    title, replicas = explanation.TITLES[name], step.model.distribute_strategy.num_replicas_in_sync
    findings = forecast.trace.findings if forecast and way.size else None
    if way.size is None or findings is None:
        how = f"in micro-batches of {way.size:,}" if way.size else "whole (WholeBatch)"
        return [f"{explanation.batches_of(title, rows, replicas)} run {how}."]
    if way.room and forecast and forecast.trace.schedule:
        findings = forecast.nested(way).findings(forecast.trace.schedule, findings)
    plan = "TwoPasses" if findings.causes else "OnePass"
    choice = Choice(plan, False, rows, findings.causes, None, findings, replicas)
    return explanation.choice_lines(title, choice, way.size)


def _memory(step: TrainStep, way: Way, forecast: Forecast | None, allowed: int | None) -> list[str]:
    if forecast is None or (way.size and not forecast.can_cut):
        return [_NO_GRAPH]
    return memory_table.describe(step.model, forecast, way, allowed)
