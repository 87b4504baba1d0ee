"""Spells out resizing, so that it can be cut at any ratio of sizes.

Along each axis, an element of the result is a weighted sum of a few neighbouring ones. So is one of
the gradient. Which those are depends on the place in the whole image, which a smaller resize would
not know. So a table lists them, and TensorFlow's own kernel is asked for its entries.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.graph import RESAMPLE, Node, Value
from tf_accum.compiler.rules.window import SlidingWindow, Span, Spans, shape_in_numbers

_METHODS = "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"
RESIZING = frozenset([*_METHODS, *(f"{each}Grad" for each in _METHODS)])
# Bicubic interpolation has the most.
_MOST_TAPS = 4


class Taps(NamedTuple):
    """`result[i] = sum(x[ids[i, k]] * weights[i, k] for k ...)` along an axis."""

    axis: int
    ids: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Band(SlidingWindow):
    """The window along the axis of some taps."""

    taps: Any = None

    @property
    def units(self) -> int:
        return min(self.ins[0].size, self.outs[0].size)

    @property
    def has_halo(self) -> bool:
        return True

    def spans(self, wanted: Mapping[int, Span]) -> Spans:
        ids, span = self.taps.ids, wanted[0]
        firsts = np.minimum.accumulate(ids.min(1)[::-1])[::-1]
        lasts = np.maximum.accumulate(ids.max(1))
        return Spans({0: Span(firsts[span.start], lasts[span.stop - 1] + 1)}, wanted, {})


def spelled_out(node: Node) -> list[Node]:
    """One node for each axis of a resize. The last gives its result."""
    source, (result,) = node.inputs[0], node.outputs
    sizes, found = [shape_in_numbers(each) for each in (source, result)], list[Node]()
    for axis in 1, 2:
        taps = _taps(node, axis, sizes[0][axis], sizes[1][axis])
        found.append(Node(RESAMPLE, node.op, [source], node.owner, after=node.after, payload=taps))
        shape = (*result.dims[: axis + 1], *source.dims[axis + 1 :])
        source = Value(result.tensor, tf.TensorShape(None), found[-1], dims=shape)
        found[-1].outputs = [source]
    return found


def _taps(node: Node, axis: int, given: int, made: int) -> Taps:
    """Resizes some combs, whose teeth are so far apart that an element meets one at most."""
    is_gradient = node.kind.endswith("Grad")
    combs = _MOST_TAPS * (math.ceil(given / max(made - 1, 1)) + 1 if is_gradient else 1)
    places = np.arange(given)
    teeth = places[:, None] % combs == np.arange(combs)
    # Teeth as high as their number show which one that is.
    line = np.concatenate([teeth, teeth * (places // combs)[:, None]], 1).astype(np.float32)
    takes_image = is_gradient and "Nearest" not in node.kind
    like = np.zeros([1, made, 1, 2 * combs], np.float32) if takes_image else [made, 1]
    names = (each.name for each in node.op.op_def.input_arg)
    arguments = dict(zip(names, (line[None, :, None], like), strict=True))
    options = {name: node.attr(name) for name in ("align_corners", "half_pixel_centers")}
    with tf.init_scope(), tf.device(devices.HOST):
        resized = getattr(tf.raw_ops, node.kind)(**arguments, **options).numpy()
    weights, scaled = np.split(resized[0, :, 0], 2, 1)
    is_used = weights != 0
    ids = np.rint(scaled / np.where(is_used, weights, 1)).astype(int) * combs + np.arange(combs)
    order = np.argsort(~is_used, 1, "stable")[:, : max(is_used.sum(1).max(), 1)]
    ids, weights = (np.take_along_axis(each, order, 1) for each in (ids, weights))
    nearby = np.where(weights[:, 0] != 0, ids[:, 0], np.arange(made) * given // made)
    return Taps(axis, np.where(weights != 0, ids, nearby[:, None]).astype(np.int32), weights)


def resample(node: Node, x: tf.Tensor, given: Any = 0, made: slice = slice(None)) -> tf.Tensor:
    """The elements `made` of the result, from an `x` that lacks the first `given` of the input."""
    (axis, ids, weights), dtype = node.payload, node.outputs[0].dtype
    own = tf.constant(ids)[made] - given
    if ids.shape[1] == 1 and np.all(weights == 1):
        return tf.cast(tf.gather(x, own[:, 0], axis=axis), dtype)
    x = tf.cast(x, tf.float64 if dtype == tf.float64 else tf.float32)
    scales = tf.constant(weights.reshape(*weights.shape, *[1] * (3 - axis)), x.dtype)[made]
    terms = [tf.gather(x, own[:, k], axis=axis) * scales[:, k] for k in range(ids.shape[1])]
    return tf.cast(tf.add_n(terms), dtype)
