"""Lets a trace hold an `all_reduce`, which replicas cannot do from within an inner graph."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.internals import copies, graphs, tapes


@dataclasses.dataclass(frozen=True)
class Exchange:
    """What an `Identity` op stands for. It is that op's gradient function too.

    Attributes:
        place: How many exchanges the trace had before the first of this line.
        order: That of the derivative.
    """

    reduce_op: Any
    options: Any
    place: int
    order: int = 0

    def mark(self, tensor: tf.Tensor) -> tf.Tensor:
        marked = tf.identity(tensor)
        tapes.set_graph_gradient(marked.op, self)
        return marked

    def __call__(self, _: tf.Operation, grad: Any) -> tf.Tensor:
        return dataclasses.replace(self, order=self.order + 1).mark(tf.convert_to_tensor(grad))

    def run(self, value: tf.Tensor) -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        context.merge_call(_check_in_step, (f"{self.place}.{self.order}",))
        return context.all_reduce(self.reduce_op, value, self.options)


@tapes.hide_from_autograph
def _check_in_step(strategy: tf.distribute.Strategy, labels: Any) -> None:
    if len(set(strategy.experimental_local_results(labels))) > 1:
        raise ValueError(
            "The replicas have reached different all_reduce calls, so their inputs cannot have "
            "been split alike. Give each replica at least two rows."
        )


def exchange_of(op: tf.Operation) -> Exchange | None:
    gradient = copies.own_gradient(op)
    return gradient if isinstance(gradient, Exchange) else None


class _Marking(tf.distribute.ReplicaContext):
    def __init__(self, real: tf.distribute.ReplicaContext, replica: int) -> None:
        super().__init__(real.strategy, replica)
        self._real, self._graph, self._places = real, graphs.current_graph(), itertools.count()

    def merge_call(self, *args: Any, **kwargs: Any) -> Any:
        with self._real:
            return self._real.merge_call(*args, **kwargs)

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        is_dense = all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(value))
        if graphs.current_graph() is not self._graph or not is_dense:
            with self._real:
                return self._real.all_reduce(reduce_op, value, options)
        if self.num_replicas_in_sync == 1:
            return value
        exchange = functools.partial(Exchange, reduce_op, options)
        return tf.nest.map_structure(lambda x: exchange(next(self._places)).mark(x), value)


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """Meanwhile, an `all_reduce` in the current graph only leaves a mark there."""
    real = tf.distribute.get_replica_context()
    replica = None if real is None else tf.get_static_value(real.replica_id_in_sync_group)
    with contextlib.nullcontext() if replica is None else _Marking(real, int(replica)):
        yield
