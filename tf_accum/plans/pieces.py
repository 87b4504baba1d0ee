"""Cuts a batch into micro-batches, runs a function on each in turn, and joins the results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import rows
from tf_accum.tracing import Traced

_DISAGREEMENT = "The batch cannot be split, because its parts disagree on the number of rows:"
_CONSEQUENCE = (
    "Give each one entry for each example or, if they are meant to differ, pass "
    'component="TwoPasses". No weight has moved.'
)


class Run(NamedTuple):
    """Micro-batches of one shape: the first's turn, their number, and their rows if known."""

    first: int
    turns: Any
    length: int | None


class Pieces:
    """A batch. Its scalars go whole to every micro-batch.

    Attributes:
        data: The batch, as tensors, of which some have rows.
        known_rows: Their number, if it is known before the graph runs.
        rows: The same as an int64 scalar, once all parts have been found to agree.
    """

    def __init__(self, data: Any, size: rows.Size) -> None:
        self.data = data
        self.size: Any = size() if callable(size) else size
        parts, known = rows.parts_of(data), rows.known_counts(data)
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

    def preview(self, fn: Callable[[Any], Any]) -> Any:
        """What `fn` gives for the first micro-batch. A graph only traces it."""
        if tf.executing_eagerly():
            return fn(self._cut(0, None))
        return Traced(fn, self.spec()).template

    def spec(self) -> Any:
        """That of the first micro-batch."""
        return self._spec(self._runs()[0].length)

    def map(self, fn: Callable[[Any, Any, Any], Any], before: Callable[[], Any] = tuple) -> Any:
        """Returns the results of `fn(micro_batch, start, is_last)`, joined along their first axis.

        A batch of no rows is one micro-batch. A graph holds a loop, in which a micro-batch begins
        only when the last has ended, and so has freed its activations.

        Args:
            fn: Returns a nest. Its scalars become vectors, and of anything but a tensor the last
                is kept.
            before: Is called before `fn` first runs, but after a graph has traced it.
        """

        def with_vectors(piece: Any, start: Any, is_last: Any) -> Any:
            return tf.nest.map_structure(_as_vector, fn(piece, start, is_last))

        if tf.executing_eagerly():
            before()
            turns = range(sum(int(run.turns) for run in self._runs()))
            return _joined([with_vectors(*self._arguments(turn, None)) for turn in turns])
        runs, place = self._runs(), (tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.bool))
        traces = [Traced(with_vectors, self._spec(run.length), *place) for run in runs]
        before()
        results, done = [], self.rows
        for traced, run in zip(traces, runs, strict=True):
            result, done = self._loop(traced, run, after=done)
            results.append(result)
        return _joined(results)

    def stretches(self, piece: Any) -> Mapping[Any, tf.Tensor]:
        """For a micro-batch's `Share`."""
        return {}

    def _runs(self) -> list[Run]:
        """In each, a layer knows as much of its input's shape as with the whole batch."""
        if self.known_rows is None or tf.is_tensor(self.size):
            return [Run(0, tf.maximum((self.rows + self.size - 1) // self.size, 1), None)]
        whole, rest = divmod(self.known_rows, self.size)
        runs = [Run(0, whole, self.size)] if whole else []
        return [*runs, Run(whole, 1, rest)] if rest or not whole else runs

    def _loop(self, traced: Traced, run: Run, after: tf.Tensor) -> tuple[Any, tf.Tensor]:
        """Returns the joined results, and a tensor that is ready when the loop has ended."""
        leaves = [leaf for leaf in tf.nest.flatten(traced.template) if tf.is_tensor(leaf)]

        def body(i: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, Any]:
            result = traced(*self._arguments(i + run.first, run.length))
            tensors = [leaf for leaf in tf.nest.flatten(result) if tf.is_tensor(leaf)]
            return i + 1, [array.write(i, x) for array, x in zip(arrays, tensors, strict=True)]

        turns = tf.cast(run.turns, tf.int32)
        with tf.control_dependencies([after]):
            start = [tf.identity(0), [_array(leaf, turns) for leaf in leaves]]
        done, arrays = tf.while_loop(lambda i, _: i < turns, body, start, parallel_iterations=1)
        wholes = (array.concat() for array in arrays)
        return tf.nest.map_structure(
            lambda leaf: next(wholes) if tf.is_tensor(leaf) else leaf, traced.template
        ), done

    def _arguments(self, turn: Any, length: int | None) -> tuple[Any, Any, Any]:
        start, stop = self._bounds(turn)
        return self._cut(turn, length), start, stop == self.rows

    def _bounds(self, turn: Any) -> tuple[Any, Any]:
        start = tf.cast(turn, tf.int64) * self.size
        return start, tf.minimum(start + self.size, self.rows)

    def _cut(self, turn: Any, length: int | None) -> Any:
        start, stop = self._bounds(turn)

        def cut(part: Any) -> Any:
            if not rows.has_rows(part):
                return part
            piece = rows.between(part, start, stop)
            if part.shape.rank and not isinstance(part, tf.RaggedTensor):
                piece.set_shape([length, *part.shape[1:]])
            return piece

        return tf.nest.map_structure(cut, self.data)

    def _spec(self, length: int | None) -> Any:
        return tf.nest.map_structure(
            lambda part: rows.spec_of(part, length) if tf.is_tensor(part) else part, self.data
        )


def _array(like: tf.Tensor, count: tf.Tensor) -> tf.TensorArray:
    shape = [None, *like.shape[1:]] if like.shape.rank else None
    return tf.TensorArray(like.dtype, count, element_shape=shape, infer_shape=False)


def _joined(results: Sequence[Any]) -> Any:
    """Joins nests leaf by leaf. A key of a dict may be missing from some."""
    last = results[-1]
    if len(results) == 1:
        return last
    if isinstance(last, Mapping):
        keys = dict.fromkeys(key for result in results for key in result)
        return {key: _joined([each[key] for each in results if key in each]) for key in keys}
    if isinstance(last, list | tuple):
        parts = list(map(_joined, zip(*results, strict=True)))
        return type(last)(*parts) if hasattr(last, "_fields") else type(last)(parts)
    return tf.concat(list(results), 0) if tf.is_tensor(last) else last


def _identity(part: Any) -> Any:
    return tf.identity(part) if tf.is_tensor(part) else part


def _as_vector(leaf: Any) -> Any:
    return leaf[None] if isinstance(leaf, tf.Tensor) and leaf.shape.rank == 0 else leaf
