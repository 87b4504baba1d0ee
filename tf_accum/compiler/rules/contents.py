"""Follows the arithmetic that a graph does on shapes. See `Value.contents`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.compiler.graph import SIZES, Node, Value
from tf_accum.compiler.rules import dims

MEASURING_OPS = frozenset({"Rank", "Shape", "Size"})
_MOST_ELEMENTS = 32


class Unknown(Exception):
    """A rule needs something that only a run can tell."""


def evaluate(node: Node, broadcast: Callable[[Any, Any], Any]) -> list[Any]:
    """The contents of the node's outputs, each None if nothing is known."""
    blanks = list(map(_blank, node.outputs))
    if any(each.dtype not in (tf.int32, tf.int64) for each in node.outputs):
        return blanks
    try:
        found = _evaluate(node, broadcast)
    except (Unknown, IndexError, ValueError, ZeroDivisionError):
        return blanks
    arrays = [np.array(each, object) for each in found]
    return [x if _is_small(x) else blank for x, blank in zip(arrays, blanks, strict=True)]


def is_constant(contents: Any) -> bool:
    return contents is not None and all(isinstance(each, int) for each in contents.flat)


def numbers_in(value: Value) -> Any:
    """As an int or nested lists of ints."""
    if not is_constant(value.contents):
        raise Unknown
    return value.contents.tolist()


def index_of(node: Node, first: int = 1) -> list[Any]:
    """The Python index that a `StridedSlice` applies, whose `begin` is the input at `first`.

    A number that only a run can tell is `Unknown`.
    """
    operands = [each.contents for each in node.inputs[first : first + 3]]
    if any(each is None for each in operands):
        raise Unknown
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks, index = [node.attr(f"{name}_mask") for name in names], list[Any]()
    for i, numbers in enumerate(zip(*operands, strict=True)):
        start, stop, step = (Unknown if each is None else each for each in numbers)
        no_start, no_stop, is_ellipsis, is_new, shrinks = (mask >> i & 1 for mask in masks)
        if is_ellipsis or is_new:
            index.append(... if is_ellipsis else None)
        else:
            span = slice(None if no_start else start, None if no_stop else stop, step)
            index.append(start if shrinks else span)
    return index


def _blank(value: Value) -> np.ndarray | None:
    shape = value.shape
    if value.dtype not in (tf.int32, tf.int64) or not shape.is_fully_defined():
        return None
    return np.full(shape, None, object) if shape.num_elements() <= _MOST_ELEMENTS else None


def _is_small(array: np.ndarray) -> bool:
    """Larger numbers, such as seeds, may overflow where Python's do not."""
    is_safe = all(abs(each) < 2**31 for each in array.flat if isinstance(each, int))
    return is_safe and array.size <= _MOST_ELEMENTS


def _evaluate(node: Node, broadcast: Callable[[Any, Any], Any]) -> list[Any]:
    kind = node.kind
    if kind in MEASURING_OPS:
        return [_measured(kind, each) for each in node.inputs]
    if kind == SIZES:
        return [node.payload]
    if kind == "Const":
        if _blank(node.outputs[0]) is None:
            raise Unknown
        return [tf.make_ndarray(node.attr("value")).tolist()]
    if kind == "VariableShape" and (found := tf.get_static_value(node.op.outputs[0])) is not None:
        return [found.tolist()]
    given = [each.contents for each in node.inputs]
    if any(each is None for each in given):
        raise Unknown
    if kind == "BroadcastArgs":
        rank = max(map(len, given))
        padded = [np.array([1] * (rank - len(each)) + list(each), object) for each in given]
        return [_each(broadcast)(node, *padded)]
    if kind not in _RULES:
        raise Unknown
    result = _RULES[kind](node, *given)
    return result if kind in ("ConcatOffset", "Unpack") else [result]


def _measured(kind: str, value: Value) -> Any:
    if value.dims is None or value.dtype == tf.variant:
        raise Unknown
    if kind == "Size":
        return dims.times(*value.dims)
    return len(value.dims) if kind == "Rank" else list(value.dims)


def _ints(*arrays: np.ndarray) -> list[Any]:
    if not all(map(is_constant, arrays)):
        raise Unknown
    return [array.astype(np.int64) for array in arrays]


def _each(fn: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(a: Any, b: Any) -> Any:
        return None if a is None or b is None else fn(a, b)

    return lambda _, a, b: np.frompyfunc(apply, 2, 1)(a, b)


def _on_numbers(fn: Callable[[int, int], int], neutral: int | None = None) -> Callable[..., Any]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return fn(a, b)
        return a if b == neutral or (a == b and fn is min) else None

    return _each(apply)


def _floor_quotient(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    return quotient if dims.is_whole(quotient := dims.over(a, b)) else None


def _product(node: Node, x: np.ndarray, axes: np.ndarray) -> Any:
    if x.ndim != 1 or axes.size != 1:
        raise Unknown
    product = None if None in x.tolist() else dims.times(*x)
    return [product] if node.attr("keep_dims") else product


def _strided_slice(node: Node, x: np.ndarray, *rest: np.ndarray) -> Any:
    _ints(*rest)
    return x[tuple(index_of(node))]


def _slice(_: Node, x: np.ndarray, *rest: np.ndarray) -> Any:
    spans = zip(*_ints(*rest), strict=True)
    return x[tuple(slice(start, None if size < 0 else start + size) for start, size in spans)]


def _gather(node: Node, x: np.ndarray, *rest: np.ndarray) -> Any:
    ids, axis = _ints(*rest)
    if node.attr("batch_dims") or np.any(ids < 0):
        raise Unknown
    return np.take(x, ids, axis)


def _range(_: Node, *limits: np.ndarray) -> Any:
    numbers = range(*_ints(*limits))
    if len(numbers) > _MOST_ELEMENTS:
        raise Unknown
    return list(numbers)


def _small(shape: Any) -> Any:
    if np.prod(shape) > _MOST_ELEMENTS:
        raise Unknown
    return shape


def _tile(_: Node, x: np.ndarray, multiples: np.ndarray) -> Any:
    return np.tile(x, _small(*_ints(multiples)))


def _stitch(_: Node, *given: np.ndarray) -> Any:
    count, found = len(given) // 2, dict[int, Any]()
    for places, values in zip(_ints(*given[:count]), given[count:], strict=True):
        found.update(zip(places.ravel().tolist(), values.ravel(), strict=True))
    return [found.get(i) for i in range(max(found, default=-1) + 1)]


def _offsets(_: Node, axis: np.ndarray, *shapes: np.ndarray) -> Any:
    (axis,), starts = _ints(axis), [np.zeros_like(each) for each in shapes]
    for before, start, shape in zip(starts, starts[1:], shapes, strict=False):
        start[axis] = _RULES["AddV2"](None, before[axis], shape[axis])
    return starts


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "EnsureShape", "Identity"), lambda _, x: x),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, _ints(axis)[0].item()),
    "Squeeze": lambda node, x: np.squeeze(x, tuple(node.attr("squeeze_dims")) or None),
    "Reshape": lambda _, x, shape: x.reshape(*_ints(shape)),
    "Transpose": lambda _, x, order: x.transpose(*_ints(order)),
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis")),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attr("axis"), 0)),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], *_ints(parts[-1])),
    "ConcatOffset": _offsets,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "InvertPermutation": lambda _, x: np.argsort(*_ints(x)).tolist(),
    "Range": _range,
    "Tile": _tile,
    "Fill": lambda _, shape, value: np.full(_small(*_ints(shape)), value.item(), object),
    "ZerosLike": lambda _, x: np.zeros_like(x),
    "Prod": _product,
    "Neg": lambda node, x: _on_numbers(operator.sub)(node, 0, x),
    "Mul": _each(dims.times),
    "FloorDiv": _each(_floor_quotient),
    "Maximum": _each(dims.maximum),
    "Minimum": _on_numbers(min),
    "AddV2": _on_numbers(operator.add, 0),
    "Sub": _on_numbers(operator.sub, 0),
    "FloorMod": _on_numbers(operator.mod),
}
