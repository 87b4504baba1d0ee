"""Keras 3's metrics."""

from typing import Any

import keras


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def tracks_a_loss(model: keras.Model, metric: keras.metrics.Metric) -> bool:
    """Whether it is the mean of one output's loss."""
    compiled = model._compile_loss
    return compiled is not None and any(metric is each for each in compiled.metrics)


def wraps_function(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values of a function of the targets and predictions."""
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
