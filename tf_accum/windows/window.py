"""What every holder of a window does, and the values that go in and out of one."""

import abc
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
Stored = Mapping[str, Any]

NEVER_STALE = tf.int64.max
# The weight of a micro-batch whose loss divided by zero. Its regularisers then still count if the
# whole window is like it, as they would for the large batch.
NEGLIGIBLE_WEIGHT = 1e-15


class Kind(enum.IntEnum):
    """What a window holds for one tensor. The numbers are those of the ops and the format."""

    NONE = 0
    DENSE = 1
    SPARSE = 2


class MicroBatch(NamedTuple):
    """Adds `weight * scale * grads` to the sums, and `weight` to the total weight.

    Attributes:
        grads: One for each tensor of the window.
        weight: A Python float or a float64 scalar.
        scale: Likewise.
        local_step: A Python int or an int64 scalar.
        measure: Whether to compute the squared norm of `grads`.
    """

    grads: Sequence[Gradient]
    weight: Any = 1.0
    scale: Any = 1.0
    local_step: Any = NEVER_STALE
    measure: bool = False


class Added(NamedTuple):
    accepted: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    total_weight: tf.Tensor
    squared_norm: tf.Tensor


class Taken(NamedTuple):
    grads: list[Gradient]
    held_kinds: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    total_weight: tf.Tensor


class Counters(NamedTuple):
    count: tf.Tensor  # type: ignore[assignment]
    dropped: tf.Tensor
    global_step: tf.Tensor
    total_weight: tf.Tensor


class Window(abc.ABC):
    """Sums and counters. Each method is atomic, and one that fails changes nothing."""

    @abc.abstractmethod
    def add(self, batch: MicroBatch) -> Added: ...

    @abc.abstractmethod
    def take(self, kinds: Sequence[Kind] | None, num_required: Any, timeout: Any) -> Taken:
        """Returns the result, and begins the next window.

        Args:
            kinds: The form of each gradient, or None, when eager, for the form that is held.
            num_required: The micro-batches to wait for. None if the caller knows there are some.
            timeout: Seconds, which may be infinite.
        """

    @abc.abstractmethod
    def counters(self) -> Counters: ...

    @abc.abstractmethod
    def set_global_step(self, step: Any) -> tf.Operation | None: ...

    @abc.abstractmethod
    def close(self) -> tf.Operation | None: ...

    @abc.abstractmethod
    def export(self) -> Stored:
        """Returns the tensors of the stored format."""

    @abc.abstractmethod
    def load(self, stored: Stored) -> tf.Operation | None: ...


def kinds_of(grads: Sequence[Gradient]) -> list[int]:
    slices = tf.IndexedSlices
    return [0 if grad is None else 2 if isinstance(grad, slices) else 1 for grad in grads]


def widest(first: int, second: int) -> Kind:
    """The kind that holds gradients of both kinds."""
    return Kind.DENSE if Kind.DENSE in (first, second) else Kind(max(first, second))


def label(index: int, spec: tf.TensorSpec) -> str:
    return f"{index} ({spec.name})" if spec.name else str(index)


def invalid(message: str) -> tf.errors.InvalidArgumentError:
    return tf.errors.InvalidArgumentError(None, None, message)
