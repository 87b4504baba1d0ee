"""Gives every worker the same logs: those of the whole batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.distribute.peers import meeting_on_host


def of_all_replicas(model: keras.Model, step: Callable[[Any], Any], batch: Any) -> Any:
    """Runs `step` on each replica's share of `batch`, and joins what it returns.

    A metric's result is read again, from all replicas' sums. Any other number is a mean over rows.
    """
    strategy = model.distribute_strategy
    found = strategy.run(lambda share: _in_replica(model, step, share), args=(batch,))
    logs, are_results, gate = strategy.experimental_local_results(found)[0]
    with tf.control_dependencies([gate]):  # Here, reading a metric is an exchange too.
        results = _by_path(model.get_metrics_result())

    def joined(path: Any, own: Any) -> Any:
        if path not in are_results:
            return own
        result = tf.cast(results[path], own.dtype)
        return result if own.shape.rank else tf.where(are_results[path], result, own)

    return keras.tree.pack_sequence_as(logs, [joined(*each) for each in _by_path(logs).items()])


def _in_replica(model: keras.Model, step: Callable[[Any], Any], share: Any) -> Any:
    """Returns the logs' means, whether each with a metric's name is its result, and the gate."""
    logs = step(share)
    own, results = _by_path(logs), _by_path(model.get_metrics_result())
    count = tf.cast(rows.count(next(iter(rows.parts_of(share).values()))), tf.float64)
    numbers = {
        path: tf.cast(value, tf.float64)
        for path, value in own.items()
        if value is not None and value.shape.rank == 0 and value.dtype != tf.string
    }
    named = [path for path in numbers if path in results]
    terms = [
        count,
        *(tf.math.multiply_no_nan(value, count) for value in numbers.values()),
        *(_unless_equal(numbers[path], results[path]) * count for path in named),
    ]
    gate = meeting_on_host(terms)
    with tf.control_dependencies([gate]):
        total, *sums = replicas.all_sum(terms)
    for path, each in zip(numbers, sums, strict=False):
        own[path] = tf.cast(tf.math.divide_no_nan(each, total), own[path].dtype)
    are_results = {path: tf.constant(True) for path in own if path in results}
    are_results |= {path: each == 0 for path, each in zip(named, sums[len(numbers) :], strict=True)}
    return keras.tree.pack_sequence_as(logs, list(own.values())), are_results, gate


def _unless_equal(number: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_any(number != tf.cast(result, tf.float64)), tf.float64)


def _by_path(logs: Any) -> dict[str, Any]:
    return {
        repr(path): None if leaf is None else tf.convert_to_tensor(leaf)
        for path, leaf in keras.tree.flatten_with_path(logs)
    }
