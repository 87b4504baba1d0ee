"""Makes one batch of several pieces, on the host."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.trace.markers import tensors_in
from tf_accum.devices import HOST
from tf_accum.spool import Spool


class CannotJoin(Exception):
    """No one batch has what the pieces have. The message says why."""


@dataclasses.dataclass
class Join:
    """`pieces` gives them anew each time, so that those on disk need not all be in memory.

    Attributes:
        fillers: Gives the value that marks padding, for each part that has one.
        is_on_disk: Whether the result is too large for the host's memory.
    """

    pieces: Callable[[], Iterable[Any]]
    fillers: Callable[[], Mapping[int, Any]]
    is_on_disk: bool = False

    def run(self) -> Any:
        """Shorter rows are padded at their ends. Raises `CannotJoin`."""
        # `fit` and `train_on_batch` give the same data in different forms.
        self._form = first = max(self._given(), key=lambda x: len(tensors_in(x)), default=None)
        shapes = [
            [part.shape if rows.has_rows(part) else None for part in tf.nest.flatten(piece)]
            for piece in self._with_rows()
        ]
        if len(shapes) < 2:
            return next(iter(self.pieces())) if first is None else first
        parts, columns = tf.nest.flatten(first), list(zip(*shapes, strict=True))
        dense = [i for i, x in enumerate(parts) if isinstance(x, tf.Tensor) and rows.has_rows(x)]
        varying = [i for i in dense if any(x[1:] != columns[i][0][1:] for x in columns[i])]
        fillers = self.fillers() if varying else {}
        if varying and fillers.keys().isdisjoint(varying):
            raise CannotJoin("their rows differ in shape, and the model has no mask for padding")
        with tf.device(HOST):
            joined = [
                part if own[0] is None else self._joined(i, part, own, fillers.get(i))
                for i, (part, own) in enumerate(zip(parts, columns, strict=True))
            ]
        return tf.nest.pack_sequence_as(first, joined)

    def _with_rows(self) -> Iterator[Any]:
        return (_in_form(each, self._form) for each in self._given())

    def _given(self) -> Iterator[Any]:
        """An empty share may have any shape."""
        return (each for each in self.pieces() if rows.most_known(each) != 0)

    def _joined(self, place: int, first: Any, shapes: Sequence[Any], filler: Any) -> Any:
        parts = (tf.nest.flatten(piece)[place] for piece in self._with_rows())
        if isinstance(first, tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if not isinstance(first, tf.Tensor):
            return tf.concat(list(parts), 0)
        widest = np.max([shape.as_list()[1:] for shape in shapes], 0).astype(int).tolist()
        padded = (_padded(part, widest, filler) for part in parts)
        shape = [sum(each[0] for each in shapes), *widest]
        if self.is_on_disk and (first.dtype.is_floating or first.dtype.is_integer) and all(shape):
            return _mapped(padded, shape, first.dtype)
        return tf.concat(list(padded), 0)


def _in_form(piece: Any, form: Any) -> Any:
    """With the parts and the dtypes of another. Sample weights that it lacks are ones."""
    if all(isinstance(each, tuple | list) and len(each) in (2, 3) for each in (piece, form)):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(piece)
        if weights is None and len(form) == 3:
            weights = tf.nest.map_structure(lambda like: _ones(like, piece), form[2])
        piece = (x, y, weights)[: len(form)]
    try:
        tf.nest.assert_same_structure(form, piece, check_types=False)
    except (TypeError, ValueError):
        raise CannotJoin("they have different parts") from None
    return tf.nest.pack_sequence_as(form, list(map(_like, *map(tf.nest.flatten, (piece, form)))))


def _ones(like: Any, piece: Any) -> Any:
    if not isinstance(like, tf.Tensor):
        return None
    targets = tensors_in(piece[1]) or tensors_in(piece)
    return tf.ones(targets[0].shape[: like.shape.rank], like.dtype)


def _like(part: Any, other: Any) -> Any:
    if isinstance(part, tf.experimental.ExtensionType):
        raise CannotJoin(f"they hold a {type(part).__name__}")
    if not (rows.has_rows(part) and rows.has_rows(other)):
        if rows.has_rows(part) or rows.has_rows(other) or not np.array_equal(part, other):
            raise CannotJoin("a part that has no rows differs between them")
        return part
    forms = [
        (type(x), x.shape.rank, x.dtype.is_floating, x.dtype.is_numeric) for x in (part, other)
    ]
    if forms[0] != forms[1]:
        raise CannotJoin("a part differs in its type or its rank")
    return part if part.dtype == other.dtype else tf.cast(part, other.dtype)


def _padded(part: tf.Tensor, widest: list[int], filler: Any) -> tf.Tensor:
    if part.shape[1:] == widest:
        return part
    ends = [[0, 0], *([0, most - own] for most, own in zip(widest, part.shape[1:], strict=True))]
    value = tf.zeros([], part.dtype) if filler is None else tf.constant(filler, part.dtype)
    return tf.raw_ops.PadV2(input=part, paddings=ends, constant_values=value)


def _mapped(parts: Iterable[tf.Tensor], shape: list[int], dtype: tf.DType) -> tf.Tensor:
    """A tensor whose memory is a temporary file, of which the host holds only what is in use."""
    spool = Spool()
    for part in parts:
        spool.write(part.numpy())
    words = spool.mapped().view(f"i{dtype.size}").reshape(shape)
    return tf.bitcast(tf.experimental.dlpack.from_dlpack(words.__dlpack__()), dtype)
