"""Keras 3's metrics."""

from collections.abc import Callable
from typing import Any

import keras


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def weighs_by_known_rows(model: keras.Model, metric: keras.metrics.Metric) -> bool:
    """Whether it tracks one output's loss, which Keras weighs by the rows if a trace knows them."""
    compiled = model._compile_loss
    return compiled is not None and any(metric is each for each in compiled.metrics)


def is_mean(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values that it is given."""
    return type(metric).update_state is keras.metrics.Mean.update_state


def update_mean(metric: keras.metrics.Metric, values: Any, sample_weight: Any) -> None:
    """For one that `is_mean` or `wraps_function`."""
    keras.metrics.Mean.update_state(metric, values, sample_weight)


def wraps_function(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values of a function of the targets and predictions."""
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state


def values_of(metric: keras.metrics.Metric, y_true: Any, y_pred: Any) -> Any:
    return metric._fn(y_true, y_pred, **metric._fn_kwargs)


def local_result(metric: keras.metrics.Metric) -> Callable[[], Any]:
    """Its `result`, in a form that needs nothing of the other replicas."""
    return metric.result
