"""Keras 2's metrics. The Keras 3 adapter says what each function is for."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.utils import losses_utils, metrics_utils

from tf_accum.frameworks.keras2.models import as_called

_MEAN = tf_keras.metrics.Mean


def compiled_metrics(model: tf_keras.Model) -> Any:
    return model.compiled_metrics


def weighs_by_known_rows(model: tf_keras.Model, metric: tf_keras.metrics.Metric) -> bool:
    return False  # It counts them as it runs.


def is_mean(metric: tf_keras.metrics.Metric) -> bool:
    # A sum has the same method.
    return isinstance(metric, _MEAN) and type(metric).update_state is _MEAN.update_state


def update_mean(metric: tf_keras.metrics.Metric, values: Any, sample_weight: Any) -> None:
    _MEAN.update_state(metric, values, sample_weight)


def wraps_function(metric: tf_keras.metrics.Metric) -> bool:
    return type(metric).update_state is tf_keras.metrics.MeanMetricWrapper.update_state


def values_of(metric: tf_keras.metrics.Metric, y_true: Any, y_pred: Any) -> Any:
    pair = [tf.cast(each, metric.dtype) for each in (y_true, y_pred)]
    (y_true, y_pred), _ = metrics_utils.ragged_assert_compatible_and_get_flat_values(pair)
    y_pred, y_true = losses_utils.squeeze_or_expand_dimensions(y_pred, y_true)
    return as_called(metric, metric._fn)(y_true, y_pred, **metric._fn_kwargs)


def local_result(metric: tf_keras.metrics.Metric) -> Callable[[], Any]:
    # The instance's own method merges the replicas.
    return functools.partial(as_called(metric, type(metric).result), metric)
