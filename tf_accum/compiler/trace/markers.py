"""Puts off the Python that cannot run in an inner trace, such as an exchange between replicas.

A marker is an op that stands for a call. The call is made when that op is emitted, with the
emitted tensors in place of the traced ones.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs, tapes

_NAME, _SAVED = "tf_accum_marker", "tf_accum_saved"


def tensors_in(nest: Any) -> list[tf.Tensor]:
    """With the parts of ragged and sparse tensors. A variable has none."""
    found: list[tf.Tensor] = []
    with_tensors(nest, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def with_tensors(nest: Any, replace: Callable[[tf.Tensor], Any]) -> Any:
    """Calls `replace` on each of `tensors_in(nest)`, in that order."""

    def in_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Promise):
            return leaf.value if leaf.is_known else leaf
        if isinstance(leaf, tf.Variable):
            return leaf
        parts = tf.nest.flatten(leaf, expand_composites=True)
        if not any(isinstance(each, tf.Tensor) for each in parts):
            return leaf
        parts = [replace(each) if isinstance(each, tf.Tensor) else each for each in parts]
        return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)

    return tf.nest.map_structure(in_leaf, nest)


@dataclasses.dataclass(eq=False)
class Promise:
    """Stands for what a `merge_call` will return. A step can only hand it on, or return it."""

    value: Any = None
    is_known: bool = False

    def __bool__(self) -> bool:
        raise TypeError("The result of a merge_call is not known while the step is traced.")


@dataclasses.dataclass(eq=False)
class Marker:
    """Its op takes the tensors in `arguments`, and gives those in the result.

    Attributes:
        uses_variables: Whether the call may read or write any variable.
    """

    fn: Callable[..., Any]
    arguments: Sequence[Any]
    uses_variables: bool

    def call(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(inputs)
        return tensors_in(self.fn(*with_tensors(self.arguments, lambda _: next(remaining))))


class Markers:
    """Those of one trace."""

    def __init__(self) -> None:
        self._made: list[tuple[Marker, int]] = []
        self._packers: list[Any] = []

    def defer(
        self, fn: Callable[..., Any], *arguments: Any, like: Any = (), uses_variables: bool = True
    ) -> Any:
        """Stands for `fn(*arguments)`, whose result has the shapes and dtypes of `like`."""
        inputs, name = tensors_in(arguments), f"{_NAME}.{len(self._made)}."
        self._made.append((Marker(fn, arguments, uses_variables), len(inputs)))
        with tapes.stop_recording():
            outputs = tf.identity_n([*inputs, *tensors_in(like), tf.constant(0)], name)
        remaining = iter(outputs[len(inputs) :])
        return with_tensors(like, lambda _: next(remaining))

    def find(self, op: tf.Operation) -> tuple[Marker, int] | None:
        """The marker that an op is, and its number of inputs."""
        found = re.search(rf"{_NAME}\.(\d+)\.$", op.name) if op.type == "IdentityN" else None
        return self._made[int(found[1])] if found else None

    def saved(self, activation: tf.Tensor, packer: Any) -> tf.Tensor:
        """A copy for the backward pass. See `emit.saving` for what `packer` must do."""
        self._packers.append(packer)
        return tf.identity(activation, f"{_SAVED}.{len(self._packers) - 1}.")

    def packer_of(self, op: tf.Operation) -> Any:
        """If the op is such a copy."""
        found = re.search(rf"{_SAVED}\.(\d+)\.$", op.name) if op.type == "Identity" else None
        return self._packers[int(found[1])] if found else None

    @contextlib.contextmanager
    def deferring_exchanges(self) -> Iterator[None]:
        """Meanwhile, whatever this replica would exchange with the others only leaves a marker."""
        real = tf.distribute.get_replica_context()
        # The plain class is that of replicas which never wait for each other.
        if not tf.distribute.has_strategy() or type(real) in (type(None), _PLAIN_CONTEXT):
            yield
            return
        with _Deferring(real, self):
            yield


_PLAIN_CONTEXT = tf.distribute.ReplicaContext


def _exchange(method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(tf.distribute.get_replica_context(), method)(*args, **kwargs)


class _Deferring(tf.distribute.ReplicaContext):
    def __init__(self, real: tf.distribute.ReplicaContext, markers: Markers) -> None:
        super().__init__(real.strategy, int(tf.get_static_value(real.replica_id_in_sync_group)))
        self._real, self._markers, self._graph = real, markers, graphs.current_graph()

    def _is_outside(self) -> bool:
        """As in `tf.init_scope`."""
        return self._graph not in graphs.enclosing_graphs()

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_outside():
            with self._real:
                return self._real.merge_call(merge_fn, args, kwargs)
        result = Promise()

        def call(*given: Any) -> None:
            result.value, result.is_known = _exchange("merge_call", merge_fn, *given), True

        self._markers.defer(call, args, kwargs)
        return result

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if self._is_outside():
            with self._real:
                return self._real.all_reduce(reduce_op, value, options)
        exchange = functools.partial(_exchange, "all_reduce", reduce_op, options=options)

        def defer(parts: list[Any]) -> list[Any]:
            like = list(map(_reduced_like, parts))
            return self._markers.defer(exchange, parts, like=like, uses_variables=False)

        @tf.custom_gradient
        def dense(*parts: tf.Tensor) -> Any:
            return defer(list(parts)), lambda *grads: self.all_reduce(reduce_op, grads, options)

        flat = [_converted(each) for each in tf.nest.flatten(value)]
        is_dense = all(isinstance(each, tf.Tensor) for each in flat)
        return tf.nest.pack_sequence_as(value, dense(*flat) if is_dense else defer(flat))

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        exchange = functools.partial(_exchange, "all_gather", axis=axis, options=options)

        @tf.custom_gradient
        def gathered(part: tf.Tensor) -> Any:
            def gradient(grad: tf.Tensor) -> tf.Tensor:
                size = tf.shape(part)[axis]
                rows = tf.range(size) + size * self.replica_id_in_sync_group
                return tf.gather(self.all_reduce("SUM", grad), rows, axis=axis)

            like = _of_any_size(part, axis)
            return self._markers.defer(exchange, part, like=like, uses_variables=False), gradient

        return tf.nest.map_structure(lambda each: gathered(_converted(each)), value)


def _converted(value: Any) -> Any:
    return (
        value if isinstance(value, tf.IndexedSlices) else tf.identity(tf.convert_to_tensor(value))
    )


def _of_any_size(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    shape = tensor.shape
    wider = None if shape.rank is None else [None if i == axis else n for i, n in enumerate(shape)]
    return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=wider)


def _reduced_like(value: Any) -> Any:
    if not isinstance(value, tf.IndexedSlices):
        return value
    parts = _of_any_size(value.values, 0), _of_any_size(value.indices, 0)
    return tf.IndexedSlices(*parts, value.dense_shape)
