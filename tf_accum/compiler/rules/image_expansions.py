"""Expansions of the ops that hide an image's axes. Each gives what `rules.expansions` takes."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules.networks import space_of
from tf_accum.compiler.rules.resampling import RESIZING


def _frozen_norm(node: Node) -> Any:
    """Keras 2 fuses a BatchNormalization whose statistics are given, and its gradient."""
    rank, is_first = len(node.inputs[0].dims), node.attr("data_format").startswith(b"NC")
    shape = [-1, *[1] * (rank - 2) * is_first]
    pixels = [axis for axis in range(rank) if axis != (1 if is_first else rank - 1)]

    def normalized(x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tuple[Any, Any]:
        factor = tf.reshape(tf.math.rsqrt(variance + node.attr("epsilon")), shape)
        return (tf.cast(x, mean.dtype) - tf.reshape(mean, shape)) * factor, factor

    def norm(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *moments: tf.Tensor) -> Any:
        y = normalized(x, *moments)[0] * tf.reshape(scale, shape) + tf.reshape(offset, shape)
        return tf.cast(y, x.dtype), *moments, *moments, tf.zeros([0], scale.dtype)

    def gradients(dy: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, *moments: tf.Tensor) -> Any:
        (normal, factor), dy = normalized(x, *moments), tf.cast(dy, scale.dtype)
        dx = tf.cast(dy * (factor * tf.reshape(scale, shape)), x.dtype)
        unused = tf.zeros([0], scale.dtype)
        return dx, tf.reduce_sum(dy * normal, pixels), tf.reduce_sum(dy, pixels), unused, unused

    if node.attr("is_training"):
        return None
    return norm if node.kind == "FusedBatchNormV3" else gradients, node.inputs[:5]


def _pixels(node: Node, image: Value) -> list[Any]:
    return [image.dims[axis] for axis in space_of(node)] if image.dims else [None]


def _spread(node: Node, large: Value) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """Repeats one pixel to that image's size."""
    sizes = dict(zip(space_of(node), _pixels(node, large), strict=False))
    repeats = [sizes.get(axis, 1) for axis in range(len(large.dims))]
    is_known = all(isinstance(each, int) for each in repeats)
    return (lambda x: tf.tile(tf.cast(x, large.dtype), repeats)) if is_known else None


def _global_average(node: Node) -> Any:
    """A pooling whose kernel is the whole image, and its gradient."""
    is_gradient, kernel = (
        node.kind.endswith("Grad"),
        [node.attr("ksize")[x] for x in space_of(node)],
    )
    images = node.inputs[-1], node.outputs[0]
    large, small = images[::-1] if is_gradient else images
    if _pixels(node, large) != kernel or set(_pixels(node, small)) != {1}:
        return None
    if not is_gradient:
        return lambda x: tf.reduce_mean(x, space_of(node), keepdims=True), [large]
    spread: Any = _spread(node, large)
    return lambda x: spread(x * (1 / math.prod(kernel))), [small]


def _of_one_pixel(node: Node) -> Any:
    """A resize of a single pixel, as after a global pooling, and its gradient."""
    given, result = node.inputs[0], node.outputs[0]
    if not node.kind.endswith("Grad"):
        spread = set(_pixels(node, given)) == {1} and _spread(node, result)
        return (spread, [given]) if spread else None
    if set(_pixels(node, result)) != {1}:
        return None
    return lambda x: tf.cast(tf.reduce_sum(x, [1, 2], keepdims=True), result.dtype), [given]


EXPANSIONS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("FusedBatchNormV3", "FusedBatchNormGradV3"), _frozen_norm),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "AvgPool3DGrad", "AvgPoolGrad"), _global_average),
    **dict.fromkeys(RESIZING, _of_one_pixel),
}
