"""`explain` for a batch that has not run: what the step would do with it."""

from typing import Any

from tf_accum.frameworks import models
from tf_accum.training import explanation, given_batch, memory_table
from tf_accum.training.automatic import PREDICT, TRAIN
from tf_accum.training.explanation import Choice
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.sizing.forecast import Forecast
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.step import TrainStep

_NO_GRAPH = "  No memory is predicted, because the step has no one graph that can be cut."


def describe(step: TrainStep, batch: Any) -> str:
    """For training, or for prediction if the model has not been compiled."""
    model, name = step.model, TRAIN if models.is_compiled(step.model) else PREDICT
    replicas, rows = model.distribute_strategy.num_replicas_in_sync, Shape.of([batch]).rows
    share = batch if replicas == 1 else given_batch.between(batch, 0, rows := -(-rows // replicas))
    given_batch.build_for(model, share)
    forecaster = step.forecasters[name]
    forecaster.forget()  # The model may have changed since, and may again before its next step.
    try:
        if step.automatic:
            lines = _automatic(step, name, share)
        else:
            lines = _fixed(step, name, rows, forecaster.forecast(share))
        if forecaster.error and not model.run_eagerly:
            raise forecaster.error
    finally:
        forecaster.forget()
    return "\n".join([*explanation.window_lines(step.settings), *lines])


def _automatic(step: TrainStep, name: str, share: Any) -> list[str]:
    assert step.automatic is not None
    sizer, shape = step.automatic.sizers[name], Shape.of([share])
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
