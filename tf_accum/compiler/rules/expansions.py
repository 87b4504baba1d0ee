"""Spells out some ops in simpler ones, which can be cut along the axes that those cannot.

A softmax needs its whole last axis. But it is a maximum, a sum and some element-wise ops, and each
of those can take that axis tile by tile. That costs further loops, so it is done only where needed.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import SIZES, Graph, Node, Value
from tf_accum.compiler.rules import dims, image_expansions, products
from tf_accum.compiler.rules.contents import is_constant
from tf_accum.compiler.rules.inference import infer, is_square_of_diagonal
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.trace.importer import Importer
from tf_accum.compiler.trace.markers import Markers
from tf_accum.compiler.trace.owners import Owners
from tf_accum.internals import graphs

# A function that gives a node's outputs, and the values that it takes.
Expansion = tuple[Callable[..., Any], Sequence[Value]]
# Those whose expansions take clearly longer.
SLOWER = frozenset(
    {
        "LogSoftmax",
        "OneHot",
        "Softmax",
        "SoftmaxCrossEntropyWithLogits",
        "SparseSoftmaxCrossEntropyWithLogits",
    }
)


def expand(graph: Graph, nodes: Collection[Node]) -> bool:
    """Replaces those that have an expansion, in a simplified graph. Returns whether any had."""
    replacements, ordered = dict[Value, Value](), list[Node]()
    for node in graph.nodes:
        if node in nodes and (found := expansion_of(node)):
            part = _traced(node, *found)
            replacements.update(zip(node.outputs, part.outputs, strict=True))
            ordered += part.nodes
        else:
            ordered.append(node)
    graph.nodes = ordered
    graph.replace(replacements)
    for node in ordered if replacements else ():
        if node.kind == "Reshape":
            node.inputs[0] = products.before_reshapes(node.inputs[0])
    graph.prune()
    return bool(replacements)


def expansion_of(node: Node) -> Expansion | None:
    is_known = all(value.dims is not None for value in [*node.inputs[:1], *node.outputs[:1]])
    if node.kind not in _EXPANSIONS or node.origin or not is_known:
        return None
    return _EXPANSIONS[node.kind](node)


def _traced(node: Node, fn: Callable[..., Any], given: Sequence[Value]) -> Graph:
    """Its nodes take the given values, and its outputs have the node's shapes."""
    results: list[tf.Tensor] = []
    shapes = (x.dims and dims.static_shape(x.dims) for x in given)
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, given, strict=True)]
    with tf.device(None):
        traced = graphs.traced_graph(lambda *x: results.extend(tf.nest.flatten(fn(*x))), specs)
    part = Importer(Markers(), Owners()).read(traced, results, node.owner)
    part.replace(dict(zip(part.inputs, given, strict=True)))
    part.inputs = []
    part.nodes[:0] = [x.node for x in given if x.node and x.node.kind == SIZES and not x.users]
    infer(part)
    simplify(part)
    for each in part.nodes:
        each.after, each.key = list(node.after), None
        for value in each.outputs:
            value.key = None
    for own, value in zip(part.outputs, node.outputs, strict=True):
        own.dims = value.dims
    return part


def _shifted(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Less their maximum, in 32 bits at least; and the sum of the exponentials of that."""
    logits = tf.cast(logits, tf.float32) if logits.dtype.size < 4 else logits
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    return shifted, tf.reduce_sum(tf.exp(shifted), -1, keepdims=True)


def _softmax(node: Node) -> Expansion:
    def softmax(logits: tf.Tensor) -> tf.Tensor:
        shifted, total = _shifted(logits)
        result = tf.exp(shifted) / total if node.kind == "Softmax" else shifted - tf.math.log(total)
        return tf.cast(result, logits.dtype)

    return softmax, node.inputs


def _entropy(node: Node) -> Expansion:
    """The op gives the loss, and its gradient."""

    def entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        shifted, total = _shifted(logits)
        surprise = tf.math.log(total) - shifted
        if labels.dtype.is_floating:
            labels = tf.cast(labels, shifted.dtype)
            terms = labels * surprise
        else:
            # For a label that is no class, the op fails on a CPU, and gives NaN on a GPU.
            classes = tf.range(tf.shape(logits)[1], dtype=labels.dtype)
            is_class = tf.equal(
                tf.gather(tf.cast(classes, tf.int64), labels), tf.cast(labels, tf.int64)
            )
            total *= tf.where(is_class, tf.ones([], total.dtype), float("nan"))[:, None]
            is_label = tf.equal(labels[:, None], classes)
            terms = tf.where(is_label, tf.math.log(total) - shifted, 0)
            labels = tf.cast(is_label, shifted.dtype)
        results = tf.reduce_sum(terms, -1), tf.exp(shifted) / total - labels
        return [tf.cast(each, logits.dtype) for each in results]

    return entropy, node.inputs


def _offsets(rows: Any, columns: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Each place's row and column, to be broadcast."""
    return tf.range(rows)[:, None], tf.range(columns)


def _band(node: Node) -> Expansion:
    def band(x: tf.Tensor, below: tf.Tensor, above: tf.Tensor) -> tf.Tensor:
        row, column = _offsets(tf.shape(x)[-2], tf.shape(x)[-1])
        below, above = tf.cast(below, tf.int32), tf.cast(above, tf.int32)
        first, last = tf.where(below < 0, 0, row - below), row + above
        is_within = (column >= first) & (column <= tf.where(above < 0, tf.int32.max, last))
        return tf.where(is_within, x, tf.zeros([], x.dtype))

    return band, node.inputs


def _diagonal_matrix(node: Node) -> Expansion | None:
    def matrix(diagonal: tf.Tensor, filler: tf.Tensor) -> tf.Tensor:
        size = tf.shape(diagonal)[-1]
        return tf.where(tf.equal(*_offsets(size, size)), diagonal[..., None], filler)

    return (matrix, [node.inputs[0], node.inputs[-1]]) if is_square_of_diagonal(node) else None


def _of_a_diagonal(node: Node) -> Expansion | None:
    """Reads or replaces the main one. In a tall matrix it is shorter than the rows."""
    matrix, reads = node.inputs[0], node.kind == "MatrixDiagPartV3"
    offset = node.inputs[1 if reads else 2].contents
    if not (is_constant(offset) and offset.tolist() == 0 and matrix.dtype.is_numeric):
        return None
    is_square = matrix.dims[-1] == matrix.dims[-2]

    def of_diagonal(x: tf.Tensor, *new: tf.Tensor) -> tf.Tensor:
        *outer, rows, columns = tf.unstack(tf.shape(x))
        is_on, length = tf.equal(*_offsets(rows, columns)), tf.minimum(rows, columns)
        if reads:
            sums = tf.reduce_sum(tf.where(is_on, x, tf.zeros([], x.dtype)), -1)
            return sums if is_square else sums[..., :length]
        line = tf.reshape(new[0], [*outer, length])
        if not is_square:
            line = tf.pad(line, [*[[0, 0]] * len(outer), [0, rows - length]])
        return tf.where(is_on, tf.reshape(line, [*outer, rows, 1]), x)

    return of_diagonal, node.inputs[: 1 if reads else 2]


def _filled(node: Node) -> Expansion | None:
    """Only the shape of its input matters."""
    fill = tf.zeros if node.kind == "ZerosLike" else tf.ones
    is_shaped = all(map(dims.follows_from_inputs, node.inputs[0].dims))
    is_plain = is_shaped and node.inputs[0].dtype.is_numeric
    return (lambda x: fill(tf.shape(x), x.dtype), node.inputs) if is_plain else None


def _one_hot(node: Node) -> Expansion | None:
    def one_hot(ids: tf.Tensor, depth: tf.Tensor, on: tf.Tensor, off: tf.Tensor) -> tf.Tensor:
        classes = tf.cast(tf.range(depth), tf.int64)
        return tf.where(tf.equal(tf.cast(ids, tf.int64)[..., None], classes), on, off)

    return (one_hot, node.inputs) if node.attr("axis") == -1 else None


def _ramp(node: Node) -> Expansion | None:
    """Keras makes a causal mask from the running sums of a square of ones."""
    source, axis = node.inputs
    if not (source.node and source.node.kind == "Fill" and is_constant(axis.contents)):
        return None
    along, rank = axis.contents.item() % len(source.dims), len(source.dims)

    def ramp(like: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        line = tf.fill([tf.shape(like)[along]], value)
        sums = tf.cumsum(line, 0, node.attr("exclusive"), node.attr("reverse"))
        index = tuple(slice(None) if i == along else None for i in range(rank))
        return tf.broadcast_to(sums[index], tf.shape(like))

    return ramp, [source, source.node.inputs[1]]


_EXPANSIONS: dict[str, Callable[[Node], Expansion | None]] = {
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "SoftmaxCrossEntropyWithLogits": _entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _entropy,
    "Cumsum": _ramp,
    **dict.fromkeys(products.FLAGS, products.expansion_of),
    **image_expansions.EXPANSIONS,
    "MatrixBandPart": _band,
    **dict.fromkeys(("MatrixDiagPartV3", "MatrixSetDiagV3"), _of_a_diagonal),
    **dict.fromkeys(("OnesLike", "ZerosLike"), _filled),
    "MatrixDiagV3": _diagonal_matrix,
    "OneHot": _one_hot,
}
