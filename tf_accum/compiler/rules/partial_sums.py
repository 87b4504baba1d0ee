"""The linear ops, which give the whole's result as the sum of what they give for each term."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_accum.compiler.graph import SIZES, SUM_TO, Node, Value
from tf_accum.compiler.rules.factor import Combine, Factor

# Those that are linear in one input, by its place.
_IN_ONE = {
    **dict.fromkeys(("Cast", "ExpandDims", "Identity", "Neg", "Pad", "Reshape", "Slice"), 0),
    **dict.fromkeys(("Squeeze", "StridedSlice", "Sum", SUM_TO, "Transpose", "Unpack"), 0),
    **dict.fromkeys(("DivNoNan", "RealDiv"), 0),
    "StridedSliceGrad": 4,
}
# Those that are linear in all their inputs together, and in either of two.
_IN_ALL = frozenset({"Add", "AddN", "AddV2", "ConcatV2", "Pack", "Sub"})
_IN_EITHER = frozenset({"MatMul", "Mul"})


def factor_of(node: Node, places: Sequence[int]) -> Factor | None:
    """For a node whose inputs at `places` are terms of sums. See also `counts_once`."""
    is_linear = node.kind in _IN_ALL or list(places) == [_IN_ONE.get(node.kind)]
    is_linear |= node.kind in _IN_EITHER and len(places) == 1
    if not is_linear or not all(x.dtype.is_floating or x.dtype.is_complex for x in node.outputs):
        return None
    outs = dict.fromkeys(range(len(node.outputs)), Combine.SUM)
    return Factor(dict.fromkeys(places, Combine.SUM), outs)


def counts_once(node: Node, factor: Factor) -> bool:
    """Whether such a factor adds in no whole tensor, which would count once for each tile."""
    if Combine.SUM not in factor.ins.values():
        return True
    return all(i in factor.ins or is_zero(value) for i, value in enumerate(addends_of(node)))


def addends_of(node: Node) -> list[Value]:
    """The first inputs of an op that is linear in all of them together."""
    if node.kind not in _IN_ALL:
        return []
    return node.inputs[:-1] if node.kind == "ConcatV2" else node.inputs


def is_zero(value: Value) -> bool:
    node = value.node
    if node is None or node.kind == "ZerosLike":
        return node is not None
    if node.kind == "Fill":
        return is_zero(node.inputs[1])
    if node.kind == SIZES:
        return all(each == 0 for each in node.payload.flat)
    return node.kind == "Const" and not np.any(tf.make_ndarray(node.attr("value")))
