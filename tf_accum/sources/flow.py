"""Notes where a step's tensors come from, eagerly or as they are traced. It changes nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.internals import tapes

# Ops that take nothing from their input's values, or only check them.
_IDLE_OPS = frozenset({"Assert", "Rank", "Shape", "ShapeN", "Size"})
_COPYING_OPS = frozenset({"Cast", "Identity"})


class Origin(NamedTuple):
    """The op that made a tensor, but for copies; and its inputs, for integers."""

    op: str
    inputs: Sequence[Any] = ()


class Flow:
    """An observer of ops.

    Attributes:
        has_applied: Set it when the step has called the optimizer.
        looks_back: Whether a variable, other than a metric's, was used after that.
    """

    def __init__(self, data: Any) -> None:
        self.has_applied = self.looks_back = False
        parts = [part for part in tf.nest.flatten(data) if tf.is_tensor(part)]
        with_rows = [part for part in parts if part.shape.rank != 0]
        self._from_data = set(map(_identify, tf.nest.flatten(with_rows, expand_composites=True)))
        self._origins: dict[int, Origin] = {}
        self._metrics_running = 0

    def observing(self) -> contextlib.AbstractContextManager[None]:
        return tapes.observe_ops(self._on_op)

    @contextlib.contextmanager
    def within_metric(self) -> Iterator[None]:
        """A metric's ops are not followed."""
        self._metrics_running += 1
        try:
            yield
        finally:
            self._metrics_running -= 1

    def origin(self, tensor: Any) -> Origin:
        return self._origins.get(_identify(tensor), Origin(""))

    def is_from_data(self, tensor: Any) -> bool:
        return _identify(tensor) in self._from_data

    def _on_op(self, name: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        name = tf.compat.as_str(name)
        if self._metrics_running or name in _IDLE_OPS:
            return outputs
        if self.has_applied:
            self.looks_back |= any(getattr(x, "dtype", None) is tf.resource for x in inputs)
        is_from_data = any(map(self.is_from_data, inputs))
        for output in outputs or ():
            own = Origin(name, inputs if output.dtype.is_integer else ())
            self._origins[_identify(output)] = (
                self.origin(inputs[0]) if name in _COPYING_OPS else own
            )
            if is_from_data:
                self._from_data.add(_identify(output))
        return outputs  # In a graph, the next observer is given what this one returns.


def _identify(value: Any) -> int:
    return tapes.tensor_id(value) if isinstance(value, tf.Tensor) else -1
