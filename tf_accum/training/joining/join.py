"""Makes one batch of several pieces, on the host."""

import itertools
import operator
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


def join(
    pieces: Callable[[], Iterable[Any]],
    fillers: Callable[[], Mapping[int, Any]],
    *,
    is_on_disk: bool = False,
) -> Any:
    """Shorter rows are padded at their ends. Raises `CannotJoin`.

    Args:
        pieces: Gives them anew each time, so that those on disk need not all be in memory.
        fillers: Gives the value that marks padding, for each part that has one.
        is_on_disk: Whether the result is too large for the host's memory.
    """

    def given() -> Iterator[Any]:
        return filter(rows.most_in, pieces())  # An empty share may have any shape.

    if len(first := list(itertools.islice(given(), 2))) < 2:
        return first[0] if first else next(iter(pieces()))
    # `fit` and `train_on_batch` give the same data in different forms.
    form = max(given(), key=lambda each: sum(map(tf.is_tensor, tf.nest.flatten(each))))
    parts = tf.nest.flatten(form)

    def flat() -> Iterator[list[Any]]:
        return (_in_form(each, form, parts) for each in given())

    with tf.device(HOST):
        read = flat if is_on_disk else list(flat()).copy
        dense = [i for i, x in enumerate(parts) if isinstance(x, tf.Tensor) and rows.has_rows(x)]
        found = zip(*([tuple(own[i].shape) for i in dense] for own in read()), strict=True)
        shapes = dict(zip(dense, found, strict=True))
        varying = [i for i, own in shapes.items() if len({shape[1:] for shape in own}) > 1]
        marks = fillers() if varying else {}
        if varying and marks.keys().isdisjoint(varying):
            raise CannotJoin("their rows differ in shape, and the model has no mask for padding")
        joined = list(parts)
        for i, part in enumerate(parts):
            column = map(operator.itemgetter(i), read())
            if i in shapes:
                joined[i] = _dense(column, part.dtype, shapes[i], marks.get(i), is_on_disk)
            elif isinstance(part, tf.SparseTensor):
                joined[i] = tf.sparse.concat(0, list(column), expand_nonconcat_dims=True)
            elif rows.has_rows(part):
                joined[i] = tf.concat(list(column), 0)
    return tf.nest.pack_sequence_as(form, joined)


def _dense(
    parts: Iterable[tf.Tensor],
    dtype: tf.DType,
    shapes: Sequence[Any],
    filler: Any,
    is_on_disk: bool,
) -> tf.Tensor:
    counts, *sizes = zip(*shapes, strict=True)
    shape = [sum(counts), *map(max, sizes)]
    padded = (_padded(part, shape[1:], filler) for part in parts)
    if is_on_disk and (dtype.is_floating or dtype.is_integer) and all(shape):
        return _mapped(padded, shape, dtype)
    return tf.concat(list(padded), 0)


def _in_form(piece: Any, form: Any, parts: list[Any]) -> list[Any]:
    """Its parts, with the dtypes of another's `parts`. Sample weights that it lacks are ones."""
    if all(isinstance(each, tuple | list) and len(each) in (2, 3) for each in (piece, form)):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(piece)
        if weights is None and len(form) == 3:
            weights = tf.nest.map_structure(lambda like: _ones(like, piece), form[2])
        piece = (x, y, weights)[: len(form)]
    try:
        tf.nest.assert_same_structure(form, piece, check_types=False)
    except (TypeError, ValueError):
        raise CannotJoin("they have different parts") from None
    return list(map(_like, tf.nest.flatten(piece), parts))


def _ones(like: Any, piece: Any) -> Any:
    if not isinstance(like, tf.Tensor):
        return None
    targets = tensors_in(piece[1]) or tensors_in(piece)
    return tf.ones(targets[0].shape[: like.shape.rank], like.dtype)


def _like(part: Any, other: Any) -> Any:
    is_dense = isinstance(part, tf.Tensor) and isinstance(other, tf.Tensor)
    if is_dense and part.dtype is other.dtype and 0 < part.ndim == other.ndim:
        return part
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
    if part.shape.as_list()[1:] == widest:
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
