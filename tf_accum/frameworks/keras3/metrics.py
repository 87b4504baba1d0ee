"""Keras's metrics."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_accum.overrides import overriding


def metrics_of(model: keras.Model) -> list[keras.metrics.Metric]:
    """All that the model has made so far, with those inside its compiled metrics."""
    compiled = model._compile_metrics
    found = [*model.metrics, *(compiled.metrics if compiled is not None else [])]
    return list({id(metric): metric for metric in found}.values())


@contextlib.contextmanager
def overriding_each(model: keras.Model, methods: Callable[[Any], dict[str, Any]]) -> Iterator[None]:
    """Overrides `methods(metric)` on each metric, also those that the compiled parts now make."""
    seen: set[int] = set()
    with contextlib.ExitStack() as stack:

        def override_new() -> None:
            for metric in metrics_of(model):
                if id(metric) not in seen:
                    seen.add(id(metric))
                    stack.enter_context(overriding(metric, **methods(metric)))

        def build(original: Any, *args: Any) -> None:
            original(*args)
            override_new()

        for part in (model._compile_loss, model._compile_metrics):
            if part is not None and not part.built:
                stack.enter_context(overriding(part, build=functools.partial(build, part.build)))
        override_new()
        yield


def is_compiled(model: keras.Model, metric: keras.metrics.Metric) -> bool:
    """Whether it is one that was given to `compile`."""
    compiled = model._compile_metrics
    return compiled is not None and any(metric is each for each in compiled.metrics)


def weighs_by_known_rows(model: keras.Model, metric: keras.metrics.Metric) -> bool:
    """Whether it tracks one output's loss, which Keras weighs by the rows if a trace knows them."""
    compiled = model._compile_loss
    return compiled is not None and any(metric is each for each in compiled.metrics)


def is_of_losses_or_metrics(model: keras.Model, metric: keras.metrics.Metric) -> bool:
    """Whether it only repeats what the losses or other metrics say."""
    return metric is model._compile_metrics or weighs_by_known_rows(model, metric)


def update_compiled(model: keras.Model, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
    if model._compile_metrics is not None:
        model._compile_metrics.update_state(y_true, y_pred, sample_weight)


def is_mean(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values that it is given."""
    return type(metric).update_state is keras.metrics.Mean.update_state


def wraps_function(metric: keras.metrics.Metric) -> bool:
    """Whether it averages the values of a function of the targets and predictions."""
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state


def values_of(metric: keras.metrics.Metric, y_true: Any, y_pred: Any) -> Any:
    return metric._fn(y_true, y_pred, **metric._fn_kwargs)


def giving(metric: keras.metrics.Metric, values: Any) -> contextlib.AbstractContextManager[None]:
    """The context in which an update takes these for its function's values."""
    return overriding(metric, _fn=lambda *_, **__: values)
