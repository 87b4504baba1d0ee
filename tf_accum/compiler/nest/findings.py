"""What a schedule's nests mean for the person who wrote the step."""

import collections
import dataclasses
from typing import NamedTuple

from tf_accum.compiler.graph import PACK_BITS, SHELVE, UNPACK_BITS, Node, is_on_demand
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest.nesting import Nested
from tf_accum.compiler.schedule.schedule import Loop, Schedule


class Tiled(NamedTuple):
    """The shape of a loop's largest tensor, for one row; and the axis that is cut."""

    shape: tuple[int, ...]
    axis: int


@dataclasses.dataclass
class NestFindings:
    """Owners are listed in the order in which they run.

    Attributes:
        extra_time: See `Nested`.
        tiled: For each such tensor, the most of that axis in a tile, and whose code makes it.
        recomputed: The owners of what is computed more than once.
        shelved: Those of the tensors that may go to the shelf.
    """

    extra_time: float
    tiled: dict[Tiled, tuple[int, list[str]]] = dataclasses.field(default_factory=dict)
    recomputed: list[str] = dataclasses.field(default_factory=list)
    shelved: list[str] = dataclasses.field(default_factory=list)


def findings_of_nests(nested: Nested, extents: Extents) -> NestFindings:
    found = NestFindings(nested.extra_time)
    for schedule in (nest.schedule for nest in nested.schedule.all_nests):
        for loop in schedule.loops:
            tiled, size, owner = _largest_in(loop, schedule, extents)
            if size >= tiled.shape[tiled.axis]:
                continue
            most, owners = found.tiled.get(tiled, (0, []))
            found.tiled[tiled] = max(most, size), list(dict.fromkeys([*owners, owner]))
        nodes = schedule.graph.nodes
        runs = collections.Counter((x.op, x.kind, x.key) for x in nodes if _does_work(x))
        found.recomputed += [x.owner for x in nodes if runs[x.op, x.kind, x.key] > 1]
        found.shelved += [node.owner for node in nodes if node.kind == SHELVE]
    found.recomputed = list(dict.fromkeys(found.recomputed))
    return found


def _largest_in(loop: Loop, schedule: Schedule, extents: Extents) -> tuple[Tiled, int, str]:
    cut = [
        (values[place], axis, node.owner)
        for node in loop.nodes
        for factor in [schedule.tiling.cuts[node].factor]
        for values, layouts in ((node.inputs, factor.ins), (node.outputs, factor.outs))
        for place, axis in layouts.items()
        if isinstance(axis, int)
    ]
    value, axis, owner = max(cut, key=lambda each: extents.bytes(each[0]))
    shape = extents.shape(value)
    size = shape[axis] * loop.axis.size // extents.number(loop.axis.length)
    return Tiled(tuple(shape), axis), size, owner


def _does_work(node: Node) -> bool:
    is_view = all(buffers.shared_inputs(node, value) is not None for value in node.outputs)
    is_of_shapes = all(value.contents is not None for value in node.outputs)
    is_trip = node.kind in (PACK_BITS, UNPACK_BITS)
    return not (is_on_demand(node) or is_view or is_of_shapes or is_trip)
