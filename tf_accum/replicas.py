"""Counts, numbers and sums the replicas of a distribution strategy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.overrides import overriding


def count() -> int:
    """The replicas in sync under the current strategy."""
    return tf.distribute.get_strategy().num_replicas_in_sync


_AS_ONE = "_tf_accum_as_one"


@contextlib.contextmanager
def acting_as_one() -> Iterator[None]:
    """In a replica that has been given the whole batch, of which it is to compute only a share."""
    with overriding(tf.distribute.get_replica_context(), **{_AS_ONE: True}):
        yield


def act_as_one() -> bool:
    """Not within a recording, which has a replica's context of its own."""
    return getattr(tf.distribute.get_replica_context(), _AS_ONE, False)


def apart() -> int:
    """The replicas that each have a loss and a gradient of their own."""
    return 1 if act_as_one() else count()


def index() -> int:
    """The running replica's place among all of them."""
    if count() == 1 or (context := tf.distribute.get_replica_context()) is None:
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group))


def local_index() -> int:
    """Its place among those of this process."""
    number = index()
    return number and number % len(tf.distribute.get_strategy().extended.worker_devices)


def all_sum(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """In a replica: each float64 scalar, summed over all replicas in one exchange."""
    if count() == 1 or not values:
        return list(values)
    total = tf.distribute.get_replica_context().all_reduce("SUM", tf.stack(list(values)))
    return tf.unstack(total, num=len(values))


def local_values(value: Any) -> list[Any]:
    """In a replica: the Python object that each replica of this process has passed."""
    if count() == 1:
        return [value]

    @tf.autograph.experimental.do_not_convert
    def gather(strategy: tf.distribute.Strategy, getters: Any) -> Any:
        values = [each() for each in strategy.experimental_local_results(getters)]
        return lambda: values

    return tf.distribute.get_replica_context().merge_call(gather, (lambda: value,))()


def per_replica(strategy: tf.distribute.Strategy, values: Sequence[Any]) -> Any:
    """Makes a distributed value from one value for each replica of this process."""
    remaining = iter(values)
    return strategy.experimental_distribute_values_from_function(lambda _: next(remaining))


def batch_of(strategy: tf.distribute.Strategy, shares: Sequence[Any]) -> Any:
    """What `strategy.run` takes, given one share for each replica of this process."""
    return shares[0] if len(shares) == 1 else per_replica(strategy, shares)


def part_for(strategy: tf.distribute.Strategy | None, value: Any, replica: int) -> Any:
    """One replica's part of a distributed value or variable. Any other value is every replica's."""
    parts = strategy.experimental_local_results(value) if strategy else [value]
    return parts[replica if len(parts) > 1 else 0]


def is_on_each(strategy: tf.distribute.Strategy, variable: Any) -> bool:
    """Whether each replica of this process has its own copy of a variable, on its own device."""

    def place(device: str) -> tuple[Any, Any]:
        spec = tf.DeviceSpec.from_string(device)
        return spec.device_type, spec.device_index

    copies = strategy.experimental_local_results(variable)
    wanted = strategy.extended.worker_devices
    return [place(copy.device) for copy in copies] == list(map(place, wanted))


def sum_over_replicas(strategy: tf.distribute.Strategy, values: Sequence[tf.Tensor]) -> tf.Tensor:
    return strategy.reduce("SUM", per_replica(strategy, values), axis=None)


def spans_processes(strategy: tf.distribute.Strategy | None) -> bool:
    """Whether some replicas in sync are in other processes."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def process_of(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """This process's index among those that have replicas in sync, and their number."""
    if not spans_processes(strategy):
        return 0, 1
    resolver = strategy.cluster_resolver
    chiefs = len(resolver.cluster_spec().as_dict().get("chief", []))
    index = 0 if resolver.task_type == "chief" else chiefs + resolver.task_id
    return index, strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
