"""Spells out resizing, so that it can be cut at any ratio of sizes.

Along each axis, an element of the result is a weighted sum of a few neighbouring ones. So is one of
the gradient. Which those are depends on the place in the whole image, which a smaller resize would
not know. So a table lists them, and TensorFlow's own kernel is asked for its entries.

A wide crop or padding gets such a table too.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse

from tf_accum import devices
from tf_accum.compiler.graph import RESAMPLE, Node, Value
from tf_accum.compiler.rules.contents import index_of
from tf_accum.compiler.rules.factor import Factor, labelled, rank_of, rule
from tf_accum.compiler.rules.window import SlidingWindow, Span, Spans, entries_of, shape_in_numbers

_METHODS = "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"
RESIZING = frozenset([*_METHODS, *(f"{each}Grad" for each in _METHODS)])
# Bicubic interpolation has the most.
_MOST_TAPS = 4
SHIFTING = frozenset({"Pad", "Slice", "StridedSlice", "StridedSliceGrad"})
# The most elements along an axis that one of those may add or drop, and still keep its own op.
_NARROW = 8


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
        return self.outs[0].size

    @property
    def has_halo(self) -> bool:
        return True

    def spans(self, wanted: Mapping[int, Span]) -> Spans:
        ids, span = self.taps.ids, wanted[0]
        firsts = np.minimum.accumulate(ids.min(1)[::-1])[::-1]
        lasts = np.maximum.accumulate(ids.max(1))
        return Spans({0: Span(firsts[span.start], lasts[span.stop - 1] + 1)}, wanted, {})


@rule(RESAMPLE)
def _along_other_axes(node: Node) -> list[Factor]:
    axes = [None if axis == node.payload.axis else axis for axis in range(rank_of(node.inputs[0]))]
    return labelled([axes], [axes])


def spelled_out(node: Node) -> list[Node]:
    """A node for each axis that it works along, if that is worth it. The last gives its result."""
    source, (result,) = node.inputs[4 * (node.kind == "StridedSliceGrad")], node.outputs
    sizes, found = [shape_in_numbers(each) for each in (source, result)], list[Node]()
    if node.kind in RESIZING:
        all_taps = [_of_resizing(node, axis, sizes[0][axis], sizes[1][axis]) for axis in (1, 2)]
    else:
        all_taps = _of_shifting(node, *sizes)
    for taps in all_taps:
        found.append(Node(RESAMPLE, node.op, [source], node.owner, after=node.after, payload=taps))
        shape = (*result.dims[: taps.axis + 1], *source.dims[taps.axis + 1 :])
        source = Value(result.tensor, tf.TensorShape(None), found[-1], dims=shape)
        found[-1].outputs = [source]
    return found


def _of_shifting(node: Node, given: list[int], made: list[int]) -> list[Taps]:
    """For a wide crop or padding. Its sliding window would make all of that width a halo."""
    if len(given) != len(made) or given[0] != made[0] or given[-1] != made[-1]:
        return []
    if max(abs(old - new) for old, new in zip(given, made, strict=True)) <= _NARROW:
        return []
    if node.kind.startswith("Strided"):
        index = [*index_of(node), *[slice(0, None, 1)] * len(given)][: len(given)]
        if not all(
            isinstance(x, slice) and x.step == 1 and isinstance(x.start, int | None) for x in index
        ):
            return []
        wide = map(max, given, made)
        starts = [slice(x.start, None).indices(n)[0] for x, n in zip(index, wide, strict=True)]
    else:
        starts = entries_of(node.inputs[1])[:: 2 if node.kind == "Pad" else 1]
    found = []
    for axis in (i for i in range(len(given)) if given[i] != made[i]):
        ids = np.arange(made[axis])[:, None] + starts[axis] * (
            1 if made[axis] < given[axis] else -1
        )
        inside = np.clip(ids, 0, given[axis] - 1).astype(np.int32)
        found.append(Taps(axis, inside, (ids == inside).astype(np.float32)))
    return found


def _of_resizing(node: Node, axis: int, given: int, made: int) -> Taps:
    """A gradient's are those of the resize, the other way round."""
    is_gradient = node.kind.endswith("Grad")
    ids, weights = _measured(node, *((made, given) if is_gradient else (given, made)))
    rows, columns = np.broadcast_to(np.arange(len(ids))[:, None], ids.shape), ids
    rows, columns = (columns, rows) if is_gradient else (rows, columns)
    is_used = weights != 0
    matrix = sparse.csr_matrix((weights[is_used], (rows[is_used], columns[is_used])), [made, given])
    counts = np.diff(matrix.indptr)
    places = np.arange(max(counts.max(), 1))
    # A row with fewer taps is filled up with a nearby one of weight 0.
    entries = np.minimum(
        matrix.indptr[:-1, None] + np.minimum(places, counts[:, None] - 1).clip(0), matrix.nnz - 1
    )
    return Taps(axis, matrix.indices[entries], matrix.data[entries] * (places < counts[:, None]))


def _measured(node: Node, given: int, made: int) -> tuple[np.ndarray, np.ndarray]:
    """Resizes some combs, whose teeth are so far apart that no element meets two of one."""
    places, combs = np.arange(given), np.arange(_MOST_TAPS)
    teeth = places[:, None] % _MOST_TAPS == combs
    # Teeth as high as their number show which one that is.
    line = np.concatenate([teeth, teeth * (places // _MOST_TAPS)[:, None]], 1).astype(np.float32)
    resize = getattr(tf.raw_ops, node.kind.removesuffix("Grad"))
    options = {name: node.attr(name) for name in ("align_corners", "half_pixel_centers")}
    with tf.init_scope(), tf.device(devices.HOST):
        resized = resize(images=line[None, :, None], size=[made, 1], **options).numpy()
    weights, scaled = np.split(resized[0, :, 0], 2, 1)
    numbers = np.rint(scaled / np.where(weights != 0, weights, 1)).astype(np.int32)
    return numbers * _MOST_TAPS + combs, weights


def resample(node: Node, x: tf.Tensor, given: Any = 0, made: slice = slice(None)) -> tf.Tensor:
    """The elements `made` of the result, from an `x` that lacks the first `given` of the input."""
    (axis, ids, weights), dtype = node.payload, node.outputs[0].dtype
    own, taps = tf.constant(ids, tf.int32)[made] - given, ids.shape[1]
    weights = weights.reshape(*weights.shape, *[1] * (len(node.outputs[0].dims) - axis - 1))
    if taps == 1 and np.isin(weights, (0, 1)).all():
        taken = tf.cast(tf.gather(x, own[:, 0], axis=axis), dtype)
        is_used = tf.constant(weights[:, 0] == 1)[made]
        return taken if weights.all() else tf.where(is_used, taken, tf.zeros([], dtype))
    x = tf.cast(x, tf.float64 if dtype == tf.float64 else tf.float32)
    scales = tf.constant(weights, x.dtype)[made]
    if taps > _MOST_TAPS:
        return tf.cast(tf.reduce_sum(tf.gather(x, own, axis=axis) * scales, axis + 1), dtype)
    terms = [tf.gather(x, own[:, k], axis=axis) * scales[:, k] for k in range(taps)]
    return tf.cast(tf.add_n(terms), dtype)
