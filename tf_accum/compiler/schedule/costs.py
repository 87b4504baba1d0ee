"""Rough sizes and times, by which choices are compared. None of them affects a result."""

import math
import re

import tensorflow as tf

from tf_accum.compiler.graph import ROW_WISE, SWEEP, Node, Value
from tf_accum.compiler.rules import dims

_COSTLY = re.compile(
    "MatMul|Einsum|Conv|Pool|Dilation|Cudnn|FFT|LRN|Resize|Resample|Cholesky|Matrix(?!Band|Diag)|Qr|Image"
)
_ITEMS_IN_A_LIST = 32
# An unknown number of rows may be large, and a tensor of all their pairs then outgrows any other.
_MORE_FOR_PAIRS = 1 << 16
_SMALL_MATRIX_BYTES = 64 << 10


def is_costly(node: Node) -> bool:
    """Whether it takes much longer than reading its inputs."""
    if node.bodies:
        return node.kind == "While" or any(is_costly(x) for body in node.bodies for x in body.nodes)
    is_listed = bool(_COSTLY.search(node.kind)) and "List" not in node.kind
    return is_listed or node.kind in (ROW_WISE, SWEEP)


def needs_tuned_kernel(node: Node) -> bool:
    """Whether oneDNN is worth its overhead. For a product of small matrices it is not."""
    if node.kind == "MatMul":
        return max(map(size_of, (*node.inputs, *node.outputs))) > _SMALL_MATRIX_BYTES
    return is_costly(node)


def size_of(value: Value) -> float:
    """In bytes, for the whole batch."""
    if value.dims is None:
        return 0 if value.dtype in (tf.variant, tf.resource) else 2.0**30
    if value.dtype == tf.variant:
        return 4 * _ITEMS_IN_A_LIST * math.prod(map(dims.estimate, value.dims[1:]))
    pairs = _MORE_FOR_PAIRS ** max(sum(map(dims.may_count_rows, value.dims)) - 1, 0)
    return math.prod(map(dims.estimate, value.dims)) * (value.dtype.size or 8) * pairs
