"""Makes one batch of several pieces, on the host."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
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
        found = zip(
            *([(own[i].dtype, *own[i].shape) for i in dense] for own in read()), strict=True
        )
        # For each dense part: its dtypes, its rows, and its sizes along each other axis.
        forms = {i: list(zip(*own, strict=True)) for i, own in zip(dense, found, strict=True)}
        if len({own[1] for own in forms.values()}) > len({sum(own[1]) for own in forms.values()}):
            raise CannotJoin("their parts differ in their rows, and would be paired wrongly")
        marks = _marks({i: own[2:] for i, own in forms.items()}, fillers)
        joined = list(parts)
        for i, part in enumerate(parts):
            column = map(operator.itemgetter(i), read())
            if i in forms:
                joined[i] = _dense(column, forms[i], marks.get(i), is_on_disk)
            elif isinstance(part, tf.SparseTensor):
                joined[i] = tf.sparse.concat(0, list(column), expand_nonconcat_dims=True)
            elif rows.has_rows(part):
                joined[i] = tf.concat(list(column), 0)
    return tf.nest.pack_sequence_as(form, joined)


def _marks(sizes: Mapping[int, Any], fillers: Callable[[], Mapping[int, Any]]) -> Mapping[int, Any]:
    """Each size that varies must be that of some part which marks its padding."""
    varying = {each for own in sizes.values() for each in own if len(set(each)) > 1}
    marks = fillers() if varying else {}
    if not varying <= {own[0] for i, own in sizes.items() if i in marks and own}:
        raise CannotJoin("their rows differ in shape, and the model has no mask for padding")
    return marks


def _dense(parts: Iterable[tf.Tensor], form: Any, filler: Any, is_on_disk: bool) -> tf.Tensor:
    (dtype, *others), counts, *sizes = form
    if any(each is not dtype for each in others):
        dtype = tf.as_dtype(np.result_type(*(each.as_numpy_dtype for each in (dtype, *others))))
        parts = (tf.cast(part, dtype) for part in parts)
    shape = [sum(counts), *map(max, sizes)]
    padded = (_padded(part, shape[1:], filler) for part in parts)
    if is_on_disk and (dtype.is_floating or dtype.is_integer) and all(shape):
        return _mapped(padded, shape, dtype)
    return tf.concat(list(padded), 0)


def _in_form(piece: Any, form: Any, parts: list[Any]) -> list[Any]:
    """Its parts, in the places of another's `parts`. Sample weights that it lacks are ones."""
    if all(isinstance(each, tuple | list) and len(each) in (2, 3) for each in (piece, form)):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(piece)
        if weights is None and len(form) == 3:
            weights = tf.nest.map_structure(lambda like: _ones(like, piece), form[2])
        piece = (x, y, weights)[: len(form)]
    try:
        tf.nest.assert_same_structure(form, piece, check_types=False)
    except (TypeError, ValueError):
        raise CannotJoin("they have different parts") from None
    return list(map(_checked, tf.nest.flatten(piece), parts))


def _ones(like: Any, piece: Any) -> Any:
    if not isinstance(like, tf.Tensor):
        return None
    targets = tensors_in(piece[1]) or tensors_in(piece)
    return tf.ones(targets[0].shape[: like.shape.rank], like.dtype)


def _checked(part: Any, other: Any) -> Any:
    if isinstance(part, tf.experimental.ExtensionType):
        raise CannotJoin(f"they hold a {type(part).__name__}")
    if isinstance(part, tf.Tensor) and isinstance(other, tf.Tensor) and part.ndim:
        is_alike = part.ndim == other.ndim and (part.dtype is tf.string) == (
            other.dtype is tf.string
        )
    elif rows.has_rows(part) or rows.has_rows(other):
        is_alike = type(part) is type(other) and (part.dtype, part.shape.rank) == (
            other.dtype,
            other.shape.rank,
        )
    else:
        is_alike = np.array_equal(part, other)
    if not is_alike:
        raise CannotJoin("a part differs in its type or its rank, or is a scalar that varies")
    return part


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
