"""Gives the metrics and logs of a batch that was cut what the whole batch would have given them.

Most metrics add up over rows, and need nothing. But a mean that is given one number for each step,
such as the loss, must be given one for the batch.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks import metrics
from tf_accum.overrides import overriding
from tf_accum.sources.divisors import Share
from tf_accum.sources.flow import Flow
from tf_accum.sources.scope import Scope


@dataclasses.dataclass(frozen=True)
class _Reading:
    """Stands in the logs for what `read` gives, a metric's result or all of them, or one entry."""

    read: Callable[[], Any]
    path: tuple[Any, ...]


class _Average(NamedTuple):
    """Stands for a number. Each field has an entry for each micro-batch, once they are joined."""

    value: Any
    weight: Any


class _Latest(NamedTuple):
    """Likewise, for one that cannot be averaged."""

    value: Any


class _Update(NamedTuple):
    metric: Any
    values: Any
    sample_weight: Any


class Logged(NamedTuple):
    """What a micro-batch leaves for the end of its batch."""

    updates: dict[tuple[int, int], _Update]
    logs: Any


class MetricWatcher:
    """Watches the metrics during one step, and holds back the updates that need the whole batch."""

    def __init__(self, model: keras.Model, flow: Flow, scope: Scope, share: Share) -> None:
        self._model, self._flow, self._scope = model, flow, scope
        self._holds_back, self._stretches = share.batch_rows is not None, share.stretches
        self._updates: dict[tuple[int, int], _Update] = {}
        # The results are kept too, so that no later tensor takes the id of one.
        self._readings: dict[int, tuple[Any, _Reading]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def methods(metric: Any) -> dict[str, Any]:
            return {
                "update_state": functools.partial(self._update_state, metric, metric.update_state),
                "result": functools.partial(
                    self._result, metric.result, metrics.local_result(metric)
                ),
            }

        # An older Keras turns eager results into floats there, so they are no longer known by id.
        read_all = self._model.get_metrics_result
        results = functools.partial(self._result, read_all, read_all)
        with (
            metrics.overriding_each(self._model, methods),
            overriding(self._model, get_metrics_result=results),
        ):
            yield

    def _update_state(self, metric: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._flow.within_metric():
            if self._holds_back and metrics.is_mean(metric):
                return self._update_mean(metric, original, *args, **kwargs)
            if self._holds_back and metrics.wraps_function(metric):
                return self._update_function(metric, original, *args, **kwargs)
            return original(*args, **kwargs)

    def _update_mean(
        self, metric: Any, original: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        by_step = sample_weight is not None and _is_scalar(sample_weight)
        if not (by_step or (sample_weight is None and _is_scalar(values))):
            return original(values, sample_weight)
        return self._hold_back(metric, values, sample_weight)

    def _update_function(
        self, metric: Any, original: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        values = metrics.values_of(metric, y_true, y_pred)
        if (stretch := self._stretches.get(metric)) is not None:
            weight = 1.0 if sample_weight is None else sample_weight
            sample_weight = tf.cast(_wide(weight) / stretch, metric.dtype)
        if sample_weight is not None or not _is_scalar(values):
            with metrics.giving(metric, values):
                return original(y_true, y_pred, sample_weight)
        return self._hold_back(metric, values, None)

    def _hold_back(self, metric: Any, values: Any, sample_weight: Any) -> None:
        self._scope.require("updates a metric")
        earlier = sum(update.metric is metric for update in self._updates.values())
        place = [id(each) for each in metrics.metrics_of(self._model)].index(id(metric))
        weight = None if sample_weight is None else _wide(sample_weight)
        self._updates[place, earlier] = _Update(metric, _wide(values), weight)

    def _result(self, original: Any, local: Any) -> Any:
        with self._flow.within_metric():
            result = local() if self._holds_back else original()
        for path, leaf in keras.tree.flatten_with_path(result):
            self._readings[id(leaf)] = leaf, _Reading(original, path)
        return result

    def logged(self, logs: Any) -> Logged:
        """`logs` is what the step returned."""

        def entry(leaf: Any) -> Any:
            return self._readings[id(leaf)][1] if id(leaf) in self._readings else as_tensor(leaf)

        return Logged(self._updates, tf.nest.map_structure(entry, logs))


def muted(model: keras.Model, scope: Scope) -> contextlib.AbstractContextManager[None]:
    """The context in which the model's metrics ignore their updates."""

    def ignore(*_: Any, **__: Any) -> None:
        scope.require("updates a metric")

    return metrics.overriding_each(model, lambda _: {"update_state": ignore})


def as_tensor(leaf: Any) -> Any:
    """Reads a variable, which no graph can return."""
    return tf.convert_to_tensor(leaf) if isinstance(leaf, tf.Variable | keras.Variable) else leaf


def weighted(logged: Logged, weight: tf.Tensor) -> Logged:
    """Makes a micro-batch's numbers ready to be joined with those of the others."""

    def entry(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor) or leaf.shape.rank != 0:
            return leaf
        return _Average(leaf, weight) if leaf.dtype.is_floating else _Latest(leaf)

    updates = {
        key: each._replace(values=entry(each.values)) for key, each in logged.updates.items()
    }
    return Logged(updates, tf.nest.map_structure(entry, logged.logs))


def finish(joined: Logged, model: keras.Model, known_rows: int | None) -> Any:
    """Makes the updates that were held back, and returns the batch's logs."""
    entries: list[Any] = []
    _map_entries(entries.append, joined)
    averages = [entry for entry in entries if isinstance(entry, _Average)]
    parts = [
        tf.reduce_sum(part)
        for value, weight in averages
        for part in (tf.math.multiply_no_nan(_wide(value), weight), weight)
    ]
    totals = iter(replicas.all_sum(parts))

    def number(entry: Any) -> Any:
        if isinstance(entry, _Average):
            return tf.cast(tf.math.divide_no_nan(next(totals), next(totals)), entry.value.dtype)
        return entry.value[-1] if isinstance(entry, _Latest) else entry

    updates, logs = _map_entries(number, joined)
    for metric, values, sample_weight in updates.values():
        weight = None if sample_weight is None else tf.reduce_sum(sample_weight)
        if weight is None and metrics.weighs_by_known_rows(model, metric):
            weight = known_rows  # The batch may know them, and its micro-batches not.
        metrics.update_mean(metric, values, weight)
    results: dict[int, Any] = {}

    def read(entry: Any) -> Any:
        if not isinstance(entry, _Reading):
            return entry
        if id(entry.read) not in results:
            results[id(entry.read)] = entry.read()
        return functools.reduce(lambda part, key: part[key], entry.path, results[id(entry.read)])

    return tf.nest.map_structure(read, logs)


def _map_entries(fn: Callable[[Any], Any], nest: Any) -> Any:
    """Maps a nest in which averages and latest values count as leaves."""
    if isinstance(nest, _Average | _Latest) or not tf.nest.is_nested(nest):
        return fn(nest)
    if isinstance(nest, Mapping):
        return {key: _map_entries(fn, part) for key, part in nest.items()}
    parts = [_map_entries(fn, part) for part in nest]
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


def _is_scalar(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 0


def _wide(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float64)
