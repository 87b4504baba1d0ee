"""Expansions of matrix products, which undo what was done to fit an operand to `matmul`."""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.compiler.graph import SIZES, Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim

FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
# A merged axis can be cut along its first part. That is enough if the part is longer than this.
_FEW = 64


def expansion_of(node: Node) -> Any:
    """As `rules.expansions` has them."""
    is_plain = node.outputs[0].dtype.is_floating and node.inputs[1].dims is not None
    return (_transposed(node) or _unmerged(node)) if is_plain else None


def before_reshapes(value: Value) -> Value:
    while value.node and value.node.kind == "Reshape":
        value = value.node.inputs[0]
    return value


def _transposed(node: Node) -> Any:
    """A product can read a matrix transposed, where `Transpose` would copy a table of weights."""
    flags, given = list(map(node.attr, FLAGS[node.kind])), list(node.inputs)
    for place, value in enumerate(given):
        source = before_reshapes(value)
        is_swap = source.node and source.node.kind == "Transpose" and source.dims == value.dims
        order = source.node.inputs[1].contents if is_swap else None
        if order is not None and order.tolist() == [1, 0]:
            flags[place], given[place] = not flags[place], source.node.inputs[0]
    return None if given == node.inputs else (lambda a, b: tf.matmul(a, b, *flags), given)


def _unmerged(node: Node) -> Any:
    """Grouped attention merges a group's heads with their queries, which hides the queries' axis.

    An einsum can keep the two apart.
    """
    (result,), terms = node.outputs, _labels(node)
    others = [[before_reshapes(value)] for value in node.inputs]
    others.append([user.outputs[0] for user, _ in result.users if user.kind == "Reshape"])
    parts: dict[str, Sequence[Dim]] = {}
    for term, value, alike in zip(terms, [*node.inputs, result], others, strict=True):
        for label, size in zip(term, value.dims, strict=True):
            if size != 1:
                parts.setdefault(label, [size])
        for other in alike:
            parts |= {term[axis]: own for axis, own in _merged_in(value.dims, other.dims).items()}
    sizes = [size for own in parts.values() for size in own]
    if len(sizes) == len(parts) or not all(map(dims.follows_from_inputs, [*sizes, *result.dims])):
        return None
    letters = iter(string.ascii_letters)
    spelled = {label: "".join(next(letters) for _ in own) for label, own in parts.items()}
    kept = [
        [label for label, size in zip(term, value.dims, strict=True) if size != 1]
        for term, value in zip(terms, [*node.inputs, result], strict=True)
    ]
    equation = "{},{}->{}".format(*("".join(spelled[x] for x in term) for term in kept))
    shapes = [*([size for x in term for size in parts[x]] for term in kept[:2]), result.dims]

    def product(a: tf.Tensor, b: tf.Tensor, *shapes: tf.Tensor) -> tf.Tensor:
        a, b = tf.reshape(a, shapes[0]), tf.reshape(b, shapes[1])
        return tf.reshape(tf.raw_ops.Einsum(inputs=[a, b], equation=equation), shapes[2])

    return product, [*node.inputs, *(_spelling(shape, node) for shape in shapes)]


def _labels(node: Node) -> list[str]:
    """For the two operands and the result."""
    left, right = map(node.attr, FLAGS[node.kind])
    matrices = "ji" if left else "ij", "kj" if right else "jk", "ik"
    pairs = zip([*node.inputs, *node.outputs], matrices, strict=True)
    return [string.ascii_uppercase[: len(value.dims) - 2][::-1] + own for value, own in pairs]


def _merged_in(shape: Sequence[Dim], finer: Sequence[Dim] | None) -> dict[int, list[Dim]]:
    """Its axes that are a short one and some more in another shape of the same elements."""
    found, rest = (
        dict[int, list[Dim]](),
        [size for size in finer or () if dims.unless_empty(size) != 1],
    )
    for axis, size in enumerate(map(dims.unless_empty, shape)):
        own: list[Dim] = []
        while rest and dims.unless_empty(dims.times(*own)) != size:
            own.append(rest.pop(0))
        if dims.times(*own) == shape[axis] and own[1:] and isinstance(own[0], int):
            found |= {axis: own} if own[0] <= _FEW else {}
        elif dims.unless_empty(dims.times(*own)) != size:
            return {}
    return found


def _spelling(shape: Sequence[Dim], beside: Node) -> Value:
    contents = np.array(list(shape), object)
    node = Node(SIZES, beside.op, [], beside.owner, payload=contents)
    like = beside.outputs[0].tensor, tf.TensorShape(contents.shape)
    node.outputs = [Value(*like, node, 0, contents.shape, contents, own_dtype=tf.int32)]
    return node.outputs[0]
