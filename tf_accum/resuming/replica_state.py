"""What differs from replica to replica, and so is stored by each process for its own.

A checkpoint has one value for a variable: the first replica's, or the sum of all. Restored from
that, the replicas would round otherwise, and validate with other moving averages.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks.keras3 import workers
from tf_accum.internals import copies
from tf_accum.training.optimizer import accumulation_of
from tf_accum.training.sizing import eager


def export(model: keras.Model, *, with_metrics: bool) -> dict[str, Any]:
    """It is empty if there is nothing to store."""
    state: dict[str, Any] = {}
    if with_metrics:
        state["metrics"] = [_values(model, metric.variables) for metric in model.metrics]
    if model.distribute_strategy.num_replicas_in_sync > 1:
        windows = accumulation_of(model.optimizer).placement.stored
        state["moving"] = _values(model, workers.moving_state(model))
        state["windows"] = [x.export() for x in windows.all] if windows.counters().count else []
    return state


def load(model: keras.Model, state: dict[str, Any]) -> None:
    """All but the metrics, onto as many replicas as it came from."""
    _assign(model, workers.moving_state(model), state.get("moving", []))
    windows = accumulation_of(model.optimizer).placement.stored.all
    for window, fields in zip(windows, state.get("windows", []), strict=False):
        window.load({name: tf.constant(value) for name, value in fields.items()})


def load_metrics(model: keras.Model, state: dict[str, Any]) -> None:
    """A metric that only validation builds may have no variables yet."""
    for metric, values in zip(model.metrics, state.get("metrics", []), strict=False):
        _assign(model, metric.variables, values)


def pooled_metrics(states: Sequence[dict[str, Any]], replicas: int, is_chief: bool) -> Any:
    """For another number of replicas: the first of all gets the sums of every process's."""

    def pooled(*per_process: list[Any]) -> list[Any]:
        total = np.sum([value for own in per_process for value in own], axis=0)
        return [total if is_chief and i == 0 else np.zeros_like(total) for i in range(replicas)]

    metrics = zip(*(state.get("metrics", []) for state in states), strict=True)
    return {"metrics": [list(map(pooled, *per_process)) for per_process in metrics]}


@contextlib.contextmanager
def undoing_writes(
    model: keras.Model, is_left: Callable[[Any], bool] = lambda _: False
) -> Iterator[None]:
    """Afterwards the variables of the model and its optimizers are as before. It copies nothing."""
    variables = [*eager.variables_around(model), *model.optimizer.variables]
    held = copies.snapshot(eager.handles_of(model, [x for x in variables if not is_left(x)]))
    yield
    copies.restore(held)


def _values(model: keras.Model, variables: Sequence[Any]) -> list[list[tf.Tensor]]:
    return [list(map(copies.read, eager.handles_of(model, [each]))) for each in variables]


def _assign(model: keras.Model, variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, own in zip(variables, values, strict=False):
        for handle, value in zip(eager.handles_of(model, [variable]), own, strict=True):
            with tf.device(handle.device):
                copies.assign(handle, tf.constant(value, variable.dtype))
