"""Keras's metrics."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from tf_accum.overrides import overriding


def metrics_of(model: keras.Model) -> list[keras.metrics.Metric]:
    """All that the model has made so far, with those inside its compiled metrics."""
    compiled = model._compile_metrics
    found = [*model.metrics, *(compiled.metrics if compiled is not None else [])]
    return list({id(metric): metric for metric in found}.values())


def makers_of_metrics(model: keras.Model) -> list[Any]:
    """The objects whose `build` has yet to make more."""
    parts = (model._compile_loss, model._compile_metrics)
    return [part for part in parts if part is not None and not part.built]


def is_mean(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values that it is given."""
    return type(metric).update_state is keras.metrics.Mean.update_state


def function_of(metric: keras.metrics.Metric) -> Any:
    """The function whose values it averages, or None."""
    wraps = type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
    return metric._fn if wraps else None


@contextlib.contextmanager
def evaluated(metric: keras.metrics.Metric, y_true: Any, y_pred: Any) -> Iterator[Any]:
    """Gives the values of the metric's function, which an update meanwhile takes as they are."""
    values = metric._fn(y_true, y_pred, **metric._fn_kwargs)
    with overriding(metric, _fn=lambda *_, **__: values):
        yield values
