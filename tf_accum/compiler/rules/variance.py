"""Lets a variance over tiles share the loop of its mean, which saves one loop for each norm.

As traced, it is `mean((x - m)**2)`, and so has to wait for `m = mean(x)`. But a tile can give its
own mean `u` and variance `v`, and the whole's is then the average of `v + (u - m)**2`. Multiplied
out, that needs only the averages of `v + u**2` and of `u`. They nearly cancel, and so are float64.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_accum.compiler.graph import MOMENTS, VARIANCE, Node, Value
from tf_accum.compiler.rules.contents import is_constant
from tf_accum.compiler.rules.factor import Factor, axes_in, labelled, rank_of, rule


def split_variance(
    node: Node, halves: dict[Value, Node], is_over: Callable[[list[int], int], bool]
) -> Node | None:
    """If the node is such a variance, or `mean(x - m)`: makes it the second half of that.

    Args:
        is_over: Given the axes of a mean and its input's rank, whether to split it.

    Returns:
        The first half, unless `halves` had one for that `m` already.
    """
    source = node.inputs[0].node if _is_mean(node, is_over) else None
    kinds = [source.kind] if source else []
    if source and source.kind == "Square" and (source := source.inputs[0].node):
        kinds.append(source.kind)
    if not source or kinds not in (["Sub"], ["Square", "Sub"], ["SquaredDifference"]):
        return None
    (x, mean), axes = source.inputs, node.inputs[1]
    if not (mean.node and _is_mean(mean.node, is_over) and mean.node.inputs[0] is x):
        return None
    if mean.node.inputs[1].contents.tolist() != axes.contents.tolist():
        return None
    if is_new := mean not in halves:
        first = halves[mean] = Node(MOMENTS, node.op, [x, axes], node.owner, after=node.after)
        like = dataclasses.replace(mean, node=first, users=[], key=None, own_dtype=tf.float64)
        first.outputs = [dataclasses.replace(like, index=i) for i in range(2)]
    node.kind, node.inputs, node.payload = VARIANCE, [*halves[mean].outputs, mean], kinds != ["Sub"]
    node.origin = None
    return halves[mean] if is_new else None


def _is_mean(node: Node, is_over: Callable[[list[int], int], bool]) -> bool:
    if node.kind != "Mean" or not node.attr("keep_dims") or not node.inputs[0].dims:
        return False
    x, axes = node.inputs
    is_narrow = x.dtype.is_floating and x.dtype != tf.float64
    rank = len(x.dims)
    return is_narrow and is_constant(axes.contents) and is_over(axes_in(axes, rank), rank)


@rule(MOMENTS)
def _moments(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    gone = axes_in(node.inputs[1], len(axes))
    return labelled([axes], [[None if axis in gone else axis for axis in axes]] * 2)


def moments(_: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    x, axes = inputs
    mean = tf.raw_ops.Mean(input=x, axis=axes, keep_dims=True)
    squares = tf.raw_ops.SquaredDifference(x=x, y=mean)
    variance = tf.raw_ops.Mean(input=squares, axis=axes, keep_dims=True)
    mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
    return [variance + tf.square(mean), mean]


def variance(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The node's payload says whether the differences are squared."""
    squares, means, mean = inputs
    wide = tf.cast(mean, tf.float64)
    result = tf.abs(squares - wide * (means + means - wide)) if node.payload else means - wide
    return [tf.cast(result, mean.dtype)]
