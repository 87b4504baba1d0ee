"""Counts and cuts the rows of dense, ragged and sparse tensors."""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import devices

# A number, or what reads it as an int64 scalar, so that one graph serves every size.
Size = int | Callable[[], tf.Tensor]
AUTO = "auto"
# The size at which no batch is cut.
ALL = tf.int32.max


def least(lengths: Any, axis: int | None = None) -> tf.Tensor:
    """`tf.reduce_min`, which has no GPU kernel for int64."""
    return -tf.reduce_max(-tf.convert_to_tensor(lengths), axis)


def checked_size(size: Any) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"micro_batch_size must be a whole number of rows, but is {size!r}.")
    if not 1 <= int(size) <= tf.int32.max:
        raise ValueError(f"micro_batch_size must be from 1 to {tf.int32.max}, but is {size}.")
    return int(size)


def has_rows(part: Any) -> bool:
    return tf.is_tensor(part) and part.shape.rank != 0


def as_tensors(data: Any) -> Any:
    """Converts the arrays and variables of a batch."""

    def convert(part: Any) -> Any:
        is_array = hasattr(part, "__array__") and not tf.is_tensor(part)
        is_variable = isinstance(part, tf.Variable | keras.Variable)
        return tf.convert_to_tensor(part) if is_array or is_variable else part

    return tf.nest.map_structure(convert, data)


def parts_of(data: Any) -> dict[str, Any]:
    """The parts of a batch that have rows, by names such as x['ids']."""

    def name(path: tuple[Any, ...]) -> str:
        root = "x"
        if isinstance(data, tuple | list) and len(data) <= 3 and isinstance(path[0], int):
            root, path = ("x", "y", "sample_weight")[path[0]], path[1:]
        return root + "".join(f"[{key!r}]" for key in path)

    return {name(path): part for path, part in keras.tree.flatten_with_path(data) if has_rows(part)}


def known_counts(data: Any) -> dict[str, int]:
    """The rows of those parts for which they are known before the graph runs."""
    shapes = {name: part.shape for name, part in parts_of(data).items()}
    return {name: shape[0] for name, shape in shapes.items() if shape.rank and shape[0] is not None}


def most_known(data: Any) -> int | None:
    """The rows of a batch's longest part, if those of all are known before the graph runs."""
    parts, known = parts_of(data), known_counts(data)
    # A value such as a graph has no rows of its own, but its parts have.
    if not any(map(has_rows, tf.nest.flatten(data, expand_composites=True))):
        raise ValueError("The batch has only scalars, and so no rows to split. Batch the data.")
    return max(known.values()) if parts and len(known) == len(parts) else None


def most_in(batch: Any) -> int:
    """Likewise, for a batch that is at hand. If no part has any rows of its own, that is 1."""
    return max((part.shape[0] for part in tf.nest.flatten(batch) if has_rows(part)), default=1)


def spec_of(part: Any, length: int | None, *, is_cut: bool = False) -> Any:
    """That of a tensor like `part`, with so many rows; if it `is_cut`, of any length."""
    shape = [length, *part.shape[1:]] if part.shape.rank else part.shape
    if is_cut:
        shape[1] = None
    if isinstance(part, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            [None, *shape[1:]], part.dtype, part.ragged_rank, part.row_splits.dtype
        )
    kind = tf.SparseTensorSpec if isinstance(part, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, part.dtype)


def specs_of(data: Any, *, any_rows: bool) -> Any:
    def spec(part: Any) -> Any:
        if any_rows and has_rows(part):
            return spec_of(part, None)
        return tf.type_spec_from_value(part) if tf.is_tensor(part) else part

    return tf.nest.map_structure(spec, data)


def common_specs(new: Any, old: Any) -> Any:
    """Leaves open each size in which they differ. If they differ in more, returns `new`."""

    def common(first: Any, second: Any) -> Any:
        is_spec = isinstance(first, tf.TypeSpec)
        return (is_spec and first.most_specific_common_supertype([second])) or first

    try:
        return tf.nest.map_structure(common, new, old)
    except (ValueError, TypeError):
        return new


def count(part: Any, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """As a scalar. An int32 stays on the host."""
    if isinstance(part, tf.RaggedTensor):
        return part.nrows(dtype)
    return devices.shape_of(part, dtype)[0]


def between(part: Any, start: Any, stop: Any) -> Any:
    if not isinstance(part, tf.SparseTensor):
        return part[start:stop]
    corner = tf.one_hot(0, part.shape.rank, dtype=tf.int64)
    size = tf.where(corner > 0, tf.cast(stop - start, tf.int64), part.dense_shape)
    rows = tf.sparse.slice(part, corner * start, size)
    rows.set_shape([None, *part.shape[1:]])
    return rows
