"""What TensorFlow's kernels allocate: which outputs share an input's buffer, and what scratch."""

import dataclasses
import math
import re
from collections.abc import Container
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.compiler import graph as ir
from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.rules import arithmetic, dims
from tf_accum.compiler.rules.contents import is_constant

_VIEWS = frozenset(
    [
        *(ir.AFTER, ir.SAVED),
        *("Bitcast", "CheckNumerics", "CheckNumericsV2", "EnsureShape", "ExpandDims", "Identity"),
        *("OptionalFromValue", "OptionalGetValue", "Reshape", "Squeeze", "TensorListGetItem"),
    ]
)
# These are views where they leave the shape and the dtype as they are.
_IDLE = frozenset([ir.SUM_TO, "BroadcastTo", "Cast", "Pad", "Slice", "StridedSlice", "Sum", "Tile"])
_ELEMENTWISE = frozenset([*arithmetic.UNARY, *arithmetic.BROADCASTING, "AddN", "BiasAdd"])
_IN_PLACE = _ELEMENTWISE - {"Cast"} | {"LogSoftmax", "Softmax", "TensorScatterAdd"}
_IN_PLACE |= {"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}
# XLA computes these again within whichever op uses them.
_FUSED = _ELEMENTWISE | {"BroadcastTo", "Fill", "OneHot", "Pad", "Slice", "StridedSlice", "Tile"}
_FUSING = _FUSED | {ir.MOMENTS, ir.SUM_TO, "Mean", "Sum"}
_CONVOLUTION = re.compile(r"Conv(\dD\w*)?")
# Without oneDNN, a convolution's gradient unfolds as many images as fit in this, or one.
_UNFOLDED_BYTES = 30 << 20
# The copies of a mask that packing it makes on the way. Unpacking makes no more.
COPIES_TO_PACK_BITS = 2
STORING = "TensorListPushBack", "TensorListSetItem"


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a step's memory depends on beside its graph.

    Attributes:
        rows: Those of the batch, which the size of a tile counts.
        compiles: Whether XLA compiles the work.
        unfolds: Whether convolutions run on TensorFlow's own CPU kernels.
        copied_parts: How many of the graph's first inputs have to be copied to the device.
        update_bytes: What the optimizer's marker takes beside its inputs.
        is_on_cpu: Whether small tiles are as fast as large ones.
        may_sweep: Whether images may be cut into tiles with halos.
    """

    rows: int
    compiles: bool = False
    unfolds: bool = False
    copied_parts: int = 0
    update_bytes: int = 0
    is_on_cpu: bool = True
    may_sweep: bool = False


class Scratch(NamedTuple):
    """A buffer that lasts for one op.

    Attributes:
        like: The input or output that it is a copy of, if it is one.
        most: The bytes that it never passes.
    """

    like: Value | None
    bytes: float
    most: float = math.inf


def shared_inputs(node: Node, value: Value, tables: Container[Any] = ()) -> list[Value] | None:
    """The inputs whose buffers an output holds on to, if it needs none of its own.

    `tables` are a schedule's `shared_tables`.
    """
    if node.kind == "ReadVariableOp":
        # Once a variable has been looked up in, TensorFlow copies it for every plain read.
        (handle,) = node.inputs
        return None if is_table(handle) and handle.tensor.ref() not in tables else []
    if node.kind in ("Const", "FakeParam", ir.SIZES):
        return []
    if node.kind in STORING:
        return [node.inputs[0], node.inputs[-1]]
    if value.dtype == tf.variant and node.kind != "TensorListFromTensor":
        return [each for each in node.inputs if each.dtype == tf.variant or node.kind in _VIEWS]
    source = node.inputs[0] if node.inputs else value
    if node.kind == "Transpose" and _only_moves_ones(node):
        return [source]
    is_idle = node.kind in _IDLE and (source.dims, source.dtype) == (value.dims, value.dtype)
    return [source] if is_idle or node.kind in _VIEWS or node.kind == "TensorListPopBack" else None


def is_table(handle: Value) -> bool:
    return any(user.kind == "ResourceGather" for user, _ in handle.users)


def may_overwrite(node: Node, source: Value, value: Value) -> bool:
    """Whether the output can take that input's buffer, if nothing else needs it any more."""
    return node.kind in _IN_PLACE and (source.dims, source.dtype) == (value.dims, value.dtype)


def _only_moves_ones(transpose: Node) -> bool:
    source, order = transpose.inputs
    if source.dims is None or not is_constant(order.contents):
        return False
    moved = [axis for axis in order.contents if dims.unless_empty(source.dims[axis]) != 1]
    return moved == sorted(moved)


def is_fused_by_xla(node: Node) -> bool:
    """Whether its result is never stored, because only element-wise ops use it."""
    users = [user for value in node.outputs for user, _ in value.users]
    return node.kind in _FUSED and bool(users) and all(user.kind in _FUSING for user in users)


def scratch_of(node: Node, extents: Extents, setting: Setting) -> list[Scratch]:
    """What the kernel takes while it runs."""
    is_gradient = _CONVOLUTION.fullmatch(node.kind) and "Backprop" in node.kind
    # oneDNN has no kernels for float64.
    if is_gradient and (
        setting.unfolds or (setting.is_on_cpu and node.outputs[0].dtype == tf.float64)
    ):
        (kernel,) = node.outputs if "Filter" in node.kind else node.inputs[1:2]
        *patch, channels = extents.shape(kernel) or [1]
        size = extents.bytes(node.inputs[2]) / max(channels, 1) * math.prod(patch)
        images = max([1, *extents.shape(node.inputs[2])[:1]])
        return [Scratch(None, size, max(_UNFOLDED_BYTES, size / images))]
    if _CONVOLUTION.fullmatch(node.kind):  # oneDNN and cuDNN want the images in another layout.
        return [Scratch(None, max(map(extents.bytes, [*node.inputs, *node.outputs])))]
    if node.kind == "Einsum":
        return [Scratch(each, extents.bytes(each)) for each in _transposed_by_einsum(node)]
    if node.kind in (ir.PACK_BITS, ir.UNPACK_BITS):
        mask = max(map(extents.bytes, [*node.inputs, *node.outputs]))
        return [Scratch(None, COPIES_TO_PACK_BITS * mask)]
    if node.kind in (ir.LOAD, ir.STORE, ir.UNSHELVE):  # It passes through NumPy.
        return [Scratch(None, max(map(extents.bytes, [*node.inputs, *node.outputs])))]
    if node.kind == ir.MAX_POOL_GRADIENT:  # The maxima, and oneDNN's note of their places.
        return [Scratch(None, 2 * extents.bytes(node.inputs[1]))]
    if node.kind == ir.RESAMPLE:  # A term for each tap.
        return [Scratch(None, node.payload.ids.shape[1] * extents.bytes(node.outputs[0]))]
    return [Scratch(None, node.payload.bytes)] if node.kind == ir.SWEEP else []


def _transposed_by_einsum(node: Node) -> list[Value]:
    """It is a batched matrix product, whose operands have the batch's axes first."""
    given, result = node.attr("equation").decode().replace("...", ".").split("->")
    terms = given.split(",")
    if len(terms) != 2:
        return []
    shared = [x for x in terms[0] if x in terms[1]]
    batch, summed = ([x for x in shared if (x in result) == wanted] for wanted in (True, False))
    free = [[x for x in term if x not in shared] for term in terms]
    copied = [
        value
        for term, own, value in zip(terms, free, node.inputs, strict=True)
        if list(term) not in (batch + own + summed, batch + summed + own)
    ]
    return copied + node.outputs * (list(result) != batch + free[0] + free[1])
