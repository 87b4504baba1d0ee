"""Where an op puts the axis that counts a tensor's rows, or what else it does with them."""

import enum
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.internals import graphs


class Fate(enum.Enum):
    LOST = "The output has the rows, but on no known axis."
    POOLED = "The output is a sum or another summary of the rows."
    MIXED = "A row of the output depends on other rows."


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_REDUCING = _ops("All Any ArgMax ArgMin EuclideanNorm L2Loss Max Mean Min Prod Sum")
_BROADCASTING = _ops(
    "Add AddV2 Atan2 BroadcastTo Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less "
    "LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv SelectV2 "
    "SquaredDifference Sub Xdivy Xlogy"
)
# Their last input is the axis along which they work.
_ALONG_AN_AXIS = _ops("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
_ALONG_THE_LAST = _ops("LogSoftmax Softmax SoftmaxCrossEntropyWithLogits TopKV2")
# On integers, these find the offsets and widths of ragged rows.
_BOOKKEEPING = _ops("Cumsum Max Min")
_PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}


def follow(
    op: str, inputs: Sequence[Any], axes: dict[int, int], attr: Callable[[str], Any], output: Any
) -> int | Fate:
    """`axes` gives the axis of the rows in each input that has one, by the input's place."""
    place, axis = next(iter(axes.items()))
    before, after = inputs[place].shape, output.shape
    if before.rank is None or after.rank is None:
        return Fate.LOST
    if op in _BOOKKEEPING and output.dtype.is_integer:
        return Fate.LOST
    if op in _BROADCASTING:
        aligned = {after.rank - inputs[i].shape.rank + own for i, own in axes.items()}
        return aligned.pop() if len(aligned) == 1 else Fate.MIXED
    if op in _PRODUCTS:
        left, right = (attr(name) for name in _PRODUCTS[op])
        equation = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"
        return _through_einsum(equation, inputs, axes, after.rank)
    if op == "Einsum":
        return _through_einsum(tf.compat.as_str(attr("equation")), inputs, axes, after.rank)
    if op in _REDUCING:
        reduced = axes_in(inputs[-1], before.rank) if after.rank else [axis]
        if reduced is None or axis in reduced:
            return Fate.LOST if reduced is None else Fate.POOLED
        return axis if after.rank == before.rank else axis - sum(each < axis for each in reduced)
    if (
        (op in _ALONG_AN_AXIS and axis in (axes_in(inputs[-1], before.rank) or ()))
        or (op in _ALONG_THE_LAST and axis == before.rank - 1)
        or (op in ("RandomShuffle", "StatelessShuffle") and axis == 0)
    ):
        return Fate.MIXED
    if op == "Transpose":
        order = axes_in(inputs[1], before.rank)
        return Fate.LOST if order is None else order.index(axis)
    if op in ("ExpandDims", "Pack"):
        new = axes_in(inputs[1] if op == "ExpandDims" else attr("axis") or 0, after.rank)
        return Fate.LOST if new is None else axis + (new[0] <= axis)
    if op == "StridedSlice":
        return _through_slice(inputs, axis, attr, after)
    if axis < after.rank and (axis == 0 or after.rank == before.rank):
        return axis if _holds(after[axis], before[axis]) else Fate.LOST
    return Fate.LOST


def _holds(size: int | None, rows: int | None) -> bool:
    """Whether an axis of that size may run over the rows, perhaps several times each."""
    return size is None or (bool(rows) and size % (rows or 1) == 0)


def axes_in(given: Any, rank: int) -> list[int] | None:
    value = graphs.constant_value(given) if tf.is_tensor(given) else given
    return None if value is None else [int(axis) % rank for axis in np.ravel(value)]


def _through_slice(
    inputs: Sequence[Any], axis: int, attr: Callable[[str], Any], after: tf.TensorShape
) -> int | Fate:
    before, strides = inputs[0].shape, tf.get_static_value(tf.convert_to_tensor(inputs[3]))
    if strides is None:
        return Fate.LOST

    def flagged(mask: str) -> list[bool]:
        return [bool((attr(f"{mask}_mask") or 0) >> i & 1) for i in range(len(strides))]

    new, dropped, ellipsis = map(flagged, ("new_axis", "shrink_axis", "ellipsis"))
    read = written = 0
    for i, stride in enumerate(strides):
        span = before.rank - len(strides) + sum(new) + 1 if ellipsis[i] else int(not new[i])
        if axis < read + span:
            if ellipsis[i]:
                break
            if stride < 0:
                return Fate.MIXED
            if dropped[i] or (after[written] == 1 and before[axis] != 1):
                return Fate.LOST if inputs[0].dtype.is_integer else Fate.POOLED
            # Rows that were joined for two towers may be taken apart again, but not shifted.
            if after[written] and not _holds(before[axis], after[written]):
                return Fate.LOST if inputs[0].dtype.is_integer else Fate.MIXED
            break
        read, written = read + span, written + (span if ellipsis[i] else int(not dropped[i]))
    return written + axis - read


def _through_einsum(
    equation: str, inputs: Sequence[Any], axes: dict[int, int], rank: int
) -> int | Fate:
    def spelled(term: str, length: int) -> str:
        spare = [letter for letter in string.ascii_letters if letter not in equation]
        return term.replace("...", "".join(spare[: length - len(term) + 3][::-1]))

    terms, result = equation.split("->")
    letters = {spelled(terms.split(",")[i], inputs[i].shape.rank)[own] for i, own in axes.items()}
    if len(letters) > 1:
        return Fate.MIXED
    place = spelled(result, rank).find(letters.pop())
    return Fate.POOLED if place < 0 else place
