"""Keras 2's metrics. The Keras 3 adapter says what each function is for."""

from typing import Any

import tf_keras


def compiled_metrics(model: tf_keras.Model) -> Any:
    return model.compiled_metrics


def wraps_function(metric: tf_keras.metrics.Metric) -> bool:
    return type(metric).update_state is tf_keras.metrics.MeanMetricWrapper.update_state
