"""Follows the arithmetic that a graph does on shapes.

The value of a small integer tensor is an array of objects. Each is an int; a `Count`; or None, for
a number that only a run can tell, but that is the same in every micro-batch.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.rowwise.marks import Count, NotShown, Rows

MEASURING_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size"})
_MOST_ELEMENTS = 32


def unknown(tensor: tf.Tensor) -> np.ndarray | None:
    """None, if the tensor is not of the kind that holds sizes."""
    shape = tensor.shape
    if tensor.dtype not in (tf.int32, tf.int64) or not shape.is_fully_defined():
        return None
    return np.full(shape, None, object) if shape.num_elements() <= _MOST_ELEMENTS else None


def counts_in(sizes: Any) -> list[Count]:
    return [] if sizes is None else [each for each in sizes.flat if isinstance(each, Count)]


def is_static(sizes: Any) -> bool:
    return sizes is not None and all(isinstance(each, int) for each in sizes.flat)


def measured(op: str, tensor: tf.Tensor, rows: Rows | None) -> np.ndarray:
    """The result of one of `MEASURING_OPS`."""
    if tensor.shape.rank is None or (rows is not None and rows.axis is None):
        raise NotShown
    shape: list[Any] = tensor.shape.as_list()
    if rows is not None:
        shape[rows.axis] = rows.length
    return _array({"Rank": len(shape), "Size": functools.reduce(_times, shape, 1)}.get(op, shape))


def evaluate(op: tf.Operation, inputs: Sequence[Any]) -> list[np.ndarray]:
    """The values of the op's outputs, given those of its inputs."""
    rule = _RULES.get(op.type)
    if rule is None or any(each is None for each in inputs):
        raise NotShown
    try:
        result = rule(op, *inputs)
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise NotShown from error
    return [_array(each) for each in (result if op.type == "Unpack" else [result])]


def index_of(op: tf.Operation, begin: Any, end: Any, strides: Any) -> list[Any]:
    """The index that a `StridedSlice` applies. Its numbers may be Counts, or `slice` if unknown."""

    def flagged(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    def entry(i: int, *numbers: Any) -> Any:
        start, stop, step = (slice if each is None else each for each in numbers)
        if flagged("ellipsis", i) or flagged("new_axis", i):
            return ... if flagged("ellipsis", i) else None
        if flagged("shrink_axis", i):
            return start
        return slice(
            None if flagged("begin", i) else start, None if flagged("end", i) else stop, step
        )

    return [entry(i, *each) for i, each in enumerate(zip(begin, end, strides, strict=True))]


def _array(value: Any) -> np.ndarray:
    return np.array(value, object)


def _ints(*arrays: np.ndarray) -> list[Any]:
    if not all(map(is_static, arrays)):
        raise NotShown
    return [array.astype(np.int64) for array in arrays]


def _times(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(b, Count) else (a, b)
    if isinstance(b, Count):
        raise NotShown
    return a.times([b]) if isinstance(a, Count) else _plain(operator.mul)(a, b)


def _over(a: Any, b: Any) -> Any:
    if isinstance(a, Count) and isinstance(b, int) and b > 0 and a.factor % b == 0:
        return a.over([b])
    return _plain(operator.floordiv)(a, b)


def _larger(a: Any, b: Any) -> Any:
    return a if isinstance(a, Count) and a == b else _plain(max)(a, b)


def _broadcast(a: Any, b: Any) -> Any:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if isinstance(a, Count) and isinstance(b, Count) and a == b:
        return a
    return _plain(max)(a, b)


def _plain(fn: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Count) or isinstance(b, Count):
            raise NotShown
        return None if a is None or b is None else fn(a, b)

    return apply


def _each(fn: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda _, a, b: np.frompyfunc(fn, 2, 1)(a, b)


def _broadcast_shapes(op: tf.Operation, *shapes: np.ndarray) -> Any:
    rank = max(map(len, shapes))
    return _each(_broadcast)(op, *(_array([1] * (rank - len(s)) + list(s)) for s in shapes))


def _product(op: tf.Operation, x: np.ndarray, axes: np.ndarray) -> Any:
    if x.ndim != 1 or axes.size != 1:
        raise NotShown
    return _array(functools.reduce(_times, x, 1)).reshape(op.outputs[0].shape)


def _gather(op: tf.Operation, x: np.ndarray, *rest: np.ndarray) -> Any:
    if op.get_attr("batch_dims"):
        raise NotShown
    return np.take(x, *_ints(*rest))


def _slice(_: tf.Operation, x: np.ndarray, *rest: np.ndarray) -> Any:
    spans = zip(*_ints(*rest), strict=True)
    return x[tuple(slice(start, None if size < 0 else start + size) for start, size in spans)]


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("Cast", "ExpandDims", "Identity", "Squeeze", "StopGradient"),
        lambda op, x, *_: x.reshape(op.outputs[0].shape),
    ),
    "Reshape": lambda op, x, shape: x.reshape(*_ints(shape)),
    "Const": lambda op: tf.make_ndarray(op.get_attr("value")).tolist(),
    "Pack": lambda op, *parts: np.stack(parts, op.get_attr("axis")),
    "Unpack": lambda op, x: list(np.moveaxis(x, op.get_attr("axis"), 0)),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], *_ints(parts[-1])),
    "StridedSlice": lambda op, x, *rest: x[tuple(index_of(op, *_ints(*rest)))],
    "Slice": _slice,
    "GatherV2": _gather,
    "Range": lambda _, *limits: np.arange(*_ints(*limits)).tolist(),
    "Fill": lambda op, _, value: np.full(op.outputs[0].shape, value.item(), object),
    "BroadcastArgs": _broadcast_shapes,
    "Prod": _product,
    "Mul": _each(_times),
    "FloorDiv": _each(_over),
    "Maximum": _each(_larger),
    "Minimum": _each(_plain(min)),
    "AddV2": _each(_plain(operator.add)),
    "Sub": _each(_plain(operator.sub)),
    "FloorMod": _each(_plain(operator.mod)),
}
