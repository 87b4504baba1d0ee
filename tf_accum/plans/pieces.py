"""Cuts a batch into micro-batches, runs a function on each in turn, and joins the results."""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.plans import joining
from tf_accum.sources import logs
from tf_accum.sources.tracing import Traced

_DISAGREEMENT = "The batch cannot be split, because its parts disagree on the number of rows:"
_CONSEQUENCE = "Give each one entry for each example. No weight has moved."


def checked_size(size: Any) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"micro_batch_size must be a whole number of rows, but is {size!r}.")
    if not 1 <= int(size) <= tf.int32.max:
        raise ValueError(f"micro_batch_size must be from 1 to {tf.int32.max}, but is {size}.")
    return int(size)


class Pieces:
    """A batch. Its scalars go whole to every micro-batch.

    Attributes:
        data: The batch, as tensors.
        known_rows: Their number, if it is known before the graph runs.
        rows: The same as an int64 scalar, once all parts have been found to agree.
    """

    def __init__(self, data: Any, size: int) -> None:
        self.data, self.size = tf.nest.map_structure(_as_tensor, data), size
        paths = keras.tree.flatten_with_path(self.data)
        parts = {_name(path, self.data): part for path, part in paths if _has_rows(part)}
        if not parts:
            raise ValueError("The batch has only scalars, and so no rows to split. Batch the data.")
        known = {
            name: p.shape[0] for name, p in parts.items() if p.shape.rank and p.shape[0] is not None
        }
        if len(set(known.values())) > 1:
            counts = ", ".join(f"{name} has {count}" for name, count in known.items())
            raise ValueError(f"{_DISAGREEMENT} {counts}. {_CONSEQUENCE}")
        self.known_rows = next(iter(known.values()), None)
        if len(known) == len(parts):
            self.rows = tf.constant(self.known_rows, tf.int64)
            return
        counted = tf.stack([rows.count(part) for part in parts.values()])
        message = [_DISAGREEMENT, f"{', '.join(parts)} have", counted, _CONSEQUENCE]
        check = tf.debugging.Assert(tf.reduce_all(counted == counted[0]), message, len(parts))
        with tf.control_dependencies([check]):
            self.rows = tf.identity(counted[0])
            self.data = tf.nest.map_structure(_identity, self.data, expand_composites=True)

    @property
    def fits(self) -> bool:
        """Whether the batch is known to be no larger than one micro-batch."""
        return self.known_rows is not None and self.known_rows <= self.size

    def preview(self, fn: Callable[[Any], Any]) -> Any:
        """What `fn` gives for the first micro-batch. A graph only traces it."""
        if tf.executing_eagerly():
            return fn(self._piece(0, min(self.size, int(self.rows))))
        return Traced(fn, self.spec()).template

    def spec(self) -> Any:
        """That of the first micro-batch."""
        return self._spec(None if self.known_rows is None else min(self.size, self.known_rows))

    def map(self, fn: Callable[[Any, Any], Any], before: Callable[[], Any] = tuple) -> Any:
        """Returns the results of `fn(micro_batch, is_last)`, joined along their first axis.

        A batch of no rows is one micro-batch. A graph holds a loop, in which a micro-batch begins
        only when the last has ended, and so has freed its activations.

        Args:
            fn: Returns a nest. Its scalars become vectors, and of anything but a tensor the last
                is kept.
            before: Is called before `fn` first runs, but after a graph has traced it.
        """

        def with_vectors(piece: Any, is_last: Any) -> Any:
            return tf.nest.map_structure(_as_vector, fn(piece, is_last))

        if tf.executing_eagerly():
            before()
            total = int(self.rows)
            return joining.joined(
                [
                    with_vectors(
                        self._piece(start, min(self.size, total - start)),
                        start + self.size >= total,
                    )
                    for start in range(0, max(total, 1), self.size)
                ]
            )
        runs, flag = self._runs(), tf.TensorSpec([], tf.bool)
        traces = [Traced(with_vectors, self._spec(length), flag) for *_, length in runs]
        before()
        results, done = [], self.rows
        for traced, run in zip(traces, runs, strict=True):
            result, done = self._loop(traced, *run, after=done)
            results.append(result)
        return joining.joined(results)

    def _runs(self) -> list[tuple[int, Any, int | None]]:
        """Runs of alike micro-batches: the first's place, their number, and their rows if known.

        Each of Keras's layers then knows as much of its input's shape as with the whole batch.
        """
        if self.known_rows is None:
            return [(0, tf.maximum((self.rows + self.size - 1) // self.size, 1), None)]
        whole, rest = divmod(self.known_rows, self.size)
        runs: list[tuple[int, Any, int | None]] = [(0, whole, self.size)] if whole else []
        return [*runs, (whole, 1, rest)] if rest or not whole else runs

    def _loop(
        self, traced: Traced, first: int, count: Any, length: int | None, after: tf.Tensor
    ) -> tuple[Any, tf.Tensor]:
        """Returns the joined results, and a tensor that is ready when the loop has ended."""
        leaves = [leaf for leaf in tf.nest.flatten(traced.template) if tf.is_tensor(leaf)]
        forms = list(map(joining.Form, leaves))

        def body(i: tf.Tensor, arrays: list[list[tf.TensorArray]]) -> tuple[tf.Tensor, Any]:
            start = (tf.cast(i, tf.int64) + first) * self.size
            stop = tf.minimum(start + self.size, self.rows)
            result = traced(self._cut(start, stop, length), stop == self.rows)
            tensors = [leaf for leaf in tf.nest.flatten(result) if tf.is_tensor(leaf)]
            return i + 1, [
                [array.write(i, part) for array, part in zip(own, form.parts(tensor), strict=True)]
                for own, form, tensor in zip(arrays, forms, tensors, strict=True)
            ]

        turns = tf.cast(count, tf.int32)
        with tf.control_dependencies([after]):
            start = [tf.identity(0), [form.arrays(turns) for form in forms]]
        done, arrays = tf.while_loop(lambda i, _: i < turns, body, start, parallel_iterations=1)
        wholes = (form.whole(own) for form, own in zip(forms, arrays, strict=True))
        return tf.nest.map_structure(
            lambda leaf: next(wholes) if tf.is_tensor(leaf) else leaf, traced.template
        ), done

    def _piece(self, start: int, length: int) -> Any:
        return self._cut(start, start + length, length)

    def _cut(self, start: Any, stop: Any, length: int | None) -> Any:
        def cut(part: Any) -> Any:
            if not _has_rows(part):
                return part
            piece = rows.between(part, start, stop)
            if part.shape.rank and not isinstance(part, tf.RaggedTensor):
                piece.set_shape([length, *part.shape[1:]])
            return piece

        return tf.nest.map_structure(cut, self.data)

    def _spec(self, length: int | None) -> Any:
        def spec(part: Any) -> Any:
            if not tf.is_tensor(part):
                return part
            shape = [length, *part.shape[1:]] if part.shape.rank else part.shape
            if isinstance(part, tf.RaggedTensor):
                return tf.RaggedTensorSpec(
                    [None, *shape[1:]], part.dtype, part.ragged_rank, part.row_splits.dtype
                )
            kind = tf.SparseTensorSpec if isinstance(part, tf.SparseTensor) else tf.TensorSpec
            return kind(shape, part.dtype)

        return tf.nest.map_structure(spec, self.data)


def _as_tensor(part: Any) -> Any:
    is_array = hasattr(part, "__array__") and not tf.is_tensor(part)
    return tf.convert_to_tensor(part) if is_array else logs.as_tensor(part)


def _has_rows(part: Any) -> bool:
    return tf.is_tensor(part) and part.shape.rank != 0


def _identity(part: Any) -> Any:
    return tf.identity(part) if tf.is_tensor(part) else part


def _as_vector(leaf: Any) -> Any:
    return leaf[None] if isinstance(leaf, tf.Tensor) and leaf.shape.rank == 0 else leaf


def _name(path: tuple[Any, ...], data: Any) -> str:
    """Such as x['ids'], for a part of what Keras packs as (x, y, sample_weight)."""
    if isinstance(data, tuple | list) and len(data) <= 3 and isinstance(path[0], int):
        root, path = ("x", "y", "sample_weight")[path[0]], path[1:]
    else:
        root = "x"
    return root + "".join(f"[{key!r}]" for key in path)
