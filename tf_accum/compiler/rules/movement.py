"""The factors of the ops that make, move and index tensors."""

from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import Node
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.contents import Unknown, index_of, numbers_in
from tf_accum.compiler.rules.factor import (
    Combine,
    Factor,
    axes_in,
    labelled,
    rank_of,
    rule,
    without_broadcasts,
)

DRAWS = frozenset(
    {
        "StatelessRandomNormalV2",
        "StatelessRandomUniformFullIntV2",
        "StatelessRandomUniformIntV2",
        "StatelessRandomUniformV2",
        "StatelessTruncatedNormalV2",
    }
)
_THREEFRY = tf.random.Algorithm.THREEFRY.value
# Each tile gives a term as large as the whole result.
SCATTERING = frozenset({"Bincount", "DenseBincount", "ScatterNd", "UnsortedSegmentSum"})


def _entries(node: Node, place: int) -> list[Any]:
    if (contents := node.inputs[place].contents) is None:
        raise Unknown
    return contents.tolist()


def _apart_from(rank: int, axes: Any) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(rank)]


@rule("Reshape")
def _reshape(node: Node) -> list[Factor]:
    """Two axes that have equally many elements before them run over the same stretch of memory."""

    def starts(shape: Any) -> dict[dims.Dim, int]:
        shape = list(map(dims.unless_empty, shape))
        return {dims.times(*shape[:axis]): axis for axis, size in enumerate(shape) if size != 1}

    before, after = node.inputs[0], node.outputs[0]
    if before.dims is None or after.dims is None:
        raise Unknown
    old, new = starts(before.dims), starts(after.dims)
    return [Factor({0: old[n]}, {0: new[n]}, {1: new[n]}) for n in old if n in new]


@rule("Transpose ConjugateTranspose")
def _transpose(node: Node) -> list[Factor]:
    rank = rank_of(node.inputs[0])
    return labelled([range(rank)], [axes_in(node.inputs[1], rank)])


@rule("ExpandDims OneHot Pack")
def _new_axis(node: Node) -> list[Factor]:
    axes: list[Any] = list(range(rank_of(node.inputs[0])))
    place = axes_in(node.inputs[1], len(axes) + 1)[0] if node.kind == "ExpandDims" else None
    place = node.attr("axis") % (len(axes) + 1) if place is None else place
    count = len(node.inputs) if node.kind == "Pack" else 1
    return labelled([axes] * count, [[*axes[:place], None, *axes[place:]]])


def squeezed_axes(node: Node) -> list[int]:
    """Where none are given, those of the whole tensor: a tile may have more axes of size 1."""
    node = node.origin.node if node.origin else node
    shape, rank = node.inputs[0].dims, rank_of(node.inputs[0])
    if axes := node.attr("squeeze_dims"):
        return [axis % rank for axis in axes]
    if not all(isinstance(size, int) for size in shape):
        raise Unknown
    return [axis for axis, size in enumerate(shape) if size == 1]


@rule("Squeeze Unpack")
def _lost_axes(node: Node) -> list[Factor]:
    rank = rank_of(node.inputs[0])
    gone = squeezed_axes(node) if node.kind == "Squeeze" else [node.attr("axis") % rank]
    kept = [axis for axis in range(rank) if axis not in gone]
    return labelled([_apart_from(rank, gone)], [kept] * len(node.outputs))


@rule("ConcatV2")
def _concat(node: Node) -> list[Factor]:
    rank = rank_of(node.inputs[0])
    axes = _apart_from(rank, axes_in(node.inputs[-1], rank))
    return labelled([axes] * (len(node.inputs) - 1), [axes])


@rule("Split", value=1, axis=0)
@rule("SplitV", value=0, axis=2)
def _split(node: Node, value: int, axis: int) -> list[Factor]:
    rank = rank_of(node.inputs[value])
    axes = _apart_from(rank, axes_in(node.inputs[axis], rank))
    return labelled([None] * value + [axes], [axes] * len(node.outputs))


@rule("StridedSlice StridedSliceGrad")
def _strided_slice(node: Node) -> list[Factor]:
    """An axis that is taken whole. Its `end` may stay as it is, since that is clipped."""
    is_gradient = node.kind == "StridedSliceGrad"
    source, index = node.outputs[0] if is_gradient else node.inputs[0], index_of(node)
    spare = rank_of(source) - sum(entry is not None and entry is not ... for entry in index)
    at = next((i for i, entry in enumerate(index) if entry is ...), len(index))
    index[at : at + 1] = [slice(None, None, 1)] * spare
    wide: list[Any] = []
    narrow: list[Any] = []
    reversed_axes = []
    for entry in index:
        label = None
        if isinstance(entry, slice):
            axis, size, stop = len(wide), source.dims[len(wide)], entry.stop
            is_past = isinstance(stop, int) and isinstance(size, int) and stop >= size
            reaches = stop is None or is_past or stop == size
            if entry == slice(None, None, -1):
                reversed_axes.append(label := axis)
            elif entry.start in (None, 0) and entry.step == 1 and reaches:
                label = axis
        wide += [label] * (entry is not None)
        narrow += [label] * (entry is None or isinstance(entry, slice))
    if is_gradient:
        return labelled([None] * 4 + [narrow], [wide], {0: wide}, coupled=reversed_axes)
    return labelled([wide], [narrow], coupled=reversed_axes)


@rule("Slice")
def _slice(node: Node) -> list[Factor]:
    rank_of(node.inputs[0])
    spans = zip(_entries(node, 1), _entries(node, 2), node.inputs[0].dims, strict=True)
    axes = [
        axis if start == 0 and (count == -1 or dims.are_expected_equal(count, size)) else None
        for axis, (start, count, size) in enumerate(spans)
    ]
    return labelled([axes], [axes], {2: axes})


@rule("MirrorPad MirrorPadGrad Pad PadV2")
def _pad(node: Node) -> list[Factor]:
    axes = [axis if ends == [0, 0] else None for axis, ends in enumerate(_entries(node, 1))]
    return labelled([axes], [axes])


@rule("Fill")
def _fill(node: Node) -> list[Factor]:
    axes = range(rank_of(node.outputs[0]))
    return labelled([], [axes], {0: axes})


@rule(DRAWS)
def _draw(node: Node) -> list[Factor]:
    """Philox can start anywhere. See also `runs_before`."""
    return [] if numbers_in(node.inputs[3]) == _THREEFRY else _fill(node)


def runs_before(draw: Node, axis: Any) -> dims.Dim:
    """Philox gives only neighbouring elements, so a tile along that axis takes so many draws."""
    return dims.unless_empty(dims.times(*draw.outputs[0].dims[:axis]))


@rule("Tile")
def _tile(node: Node) -> list[Factor]:
    """An axis that is not repeated is cut. One that is gets fewer repeats."""
    return [
        Factor({0: axis}, {0: axis}) if count == 1 else Factor({}, {0: axis}, {1: axis})
        for axis, count in enumerate(_entries(node, 1))
    ]


@rule("BroadcastTo")
def _broadcast_to(node: Node) -> list[Factor]:
    axes = range(rank_of(node.outputs[0]))
    own = axes[len(axes) - rank_of(node.inputs[0]) :]
    return labelled(without_broadcasts(node, [own]), [axes], {1: axes})


@rule("GatherV2 ResourceGather")
def _gather(node: Node) -> list[Factor]:
    ids: list[Any] = [("id", i) for i in range(rank_of(node.inputs[1]))]
    paired = node.attr("batch_dims")
    paired += len(ids) if paired < 0 else 0
    if node.kind == "ResourceGather":
        return [] if paired else labelled([None, ids], [ids])
    table: list[Any] = [*ids[:paired], *range(paired, rank_of(node.inputs[0]))]
    (axis,) = axes_in(node.inputs[2], len(table))
    result = [*table[:axis], *ids[paired:], *table[axis + 1 :]]
    return labelled([table, ids], [result], coupled=[axis])


@rule("GatherNd")
def _gather_nd(node: Node) -> list[Factor]:
    ids = range(rank_of(node.inputs[1]) - 1)
    return labelled([None, ids], [ids])


@rule("ScatterNd")
def _scatter_nd(node: Node) -> list[Factor]:
    ids = range(rank_of(node.inputs[0]) - 1)
    return labelled([ids, ids], [""]) if node.outputs[0].dtype.is_numeric else []


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> list[Factor]:
    axes, count = range(rank_of(node.inputs[0])), rank_of(node.inputs[1])
    found = labelled([axes, axes[:count]], [[None, *axes[count:]]])
    if _batched_gather_undone_by(node):
        return [Factor({0: 0, 1: 0}, {0: 0}, {2: 0}), *found[1:]]
    return found


def has_a_range_for_each_id(segment_sum: Node) -> bool:
    """Whether its tiles may end anywhere, and not only between the rows."""
    gather = _batched_gather_undone_by(segment_sum)
    return gather is not None and all(
        n == 1 for n in gather.inputs[1].dims[gather.attr("batch_dims") :]
    )


def _batched_gather_undone_by(node: Node) -> Node | None:
    """If there is one, each row's ids lie in a range of segments that is the row's own.

    The gradient of a gather with `batch_dims` flattens the table, and adds `row * stride` to the
    ids that the gather has checked.
    """

    def input_of(value: Any, kind: str) -> Any:
        return value.node.inputs if value.node and value.node.kind == kind else None

    node = node.origin.node if node.origin else node
    if not ((flat := input_of(node.inputs[1], "Reshape")) and "gradient" in node.op.name):
        return None
    ids, offsets = flat[0], 0
    while True:
        users = [user for user, place in ids.users if user.kind == "GatherV2" and place == 1]
        if offsets and (found := [x for x in users if x.attr("batch_dims") == offsets]):
            return found[0]
        terms = input_of(ids, "AddV2")
        if not (terms and terms[1].node and terms[1].node.op.type == "Reshape"):
            return None
        ids, offsets = terms[0], offsets + 1


@rule("Bincount DenseBincount")
def _bincount(node: Node) -> list[Factor]:
    values, _, weights = node.inputs
    has_weights = weights.dims != (0,)
    if node.kind == "DenseBincount" and rank_of(values) == 2:
        return labelled(["n", None, "n" * has_weights], ["n"])
    axes = range(rank_of(values))
    combine = Combine.MAX if node.attr("binary_output") else Combine.SUM
    return labelled([axes, None, axes if has_weights else None], [""], combine=combine)


@rule("ReverseSequence")
def _reverse_sequence(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    return labelled([axes, [node.attr("batch_dim")]], [axes], coupled=[node.attr("seq_dim")])


@rule("SpaceToBatchND BatchToSpaceND")
def _space_to_batch(node: Node) -> list[Factor]:
    """Between the two, tiles do not lie side by side in the whole. `schedule.legality` checks."""
    numbers_in(node.inputs[1])
    return labelled(["n"], ["n"])
