"""What sweeps mean for the person who wrote the step."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tf_accum.compiler.graph import SWEEP, Node, Value
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.sweep.sweep import SweepPlan

# Of the room. An op that gets a smaller image whole is in nobody's way.
_WORTH_NAMING = 1 / 16


class Swept(NamedTuple):
    """Some sweeps whose largest tensors have the same size in pixels.

    Attributes:
        tile: The smallest that any of them has, without its halo.
    """

    sweeps: int
    tile: tuple[int, ...]
    owners: list[str]


def note_sweep(plan: SweepPlan, found: dict[tuple[int, ...], Swept], extents: Extents) -> None:
    """`found` goes by the size of the image."""
    cut = ((node, part) for node, own in plan.sweep.cuts.items() for part in own.ins + own.outs)
    cut = (each for each in cut if None not in each[1].axes)
    node, (value, axes) = max(cut, key=lambda each: extents.bytes(each[1].value))
    image = tuple(extents.shape(value)[axis] for axis in axes if axis is not None)
    tile = tuple(math.ceil(size / count) for size, count in zip(image, plan.counts, strict=True))
    if tile != image:
        count, least, owners = found.get(image, (0, tile, []))
        least, owners = min(least, tile, key=math.prod), list(dict.fromkeys([*owners, node.owner]))
        found[image] = Swept(count + 1, least, owners)


def uncut_ops(whole: Iterable[Node], extents: Extents, room: float) -> Iterator[str]:
    """Names those of the nodes that take a large image from a sweep, or give one to a sweep."""
    for node in (each for each in whole if each.kind != SWEEP):
        images = [*filter(_is_joined, node.inputs), *filter(_is_read_in_tiles, node.outputs)]
        if any(extents.bytes(each) > room * _WORTH_NAMING for each in images):
            yield f"{node.op.type} in {node.owner}"


def _is_joined(value: Value) -> bool:
    sweep = value.node.payload.sweep if value.node and value.node.kind == SWEEP else None
    return sweep is not None and not sweep.part_of(sweep.results[value.index]).is_whole


def _is_read_in_tiles(value: Value) -> bool:
    sweeps = ((user.payload.sweep, place) for user, place in value.users if user.kind == SWEEP)
    return any(x.value is own.inputs[i] and not x.is_whole for own, i in sweeps for x in own.reads)
