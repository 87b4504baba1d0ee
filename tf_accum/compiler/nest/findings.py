"""What a schedule's nests mean for the person who wrote the step."""

import collections
import dataclasses
from typing import Any, NamedTuple

from tf_accum.compiler.graph import (
    LOAD,
    PACK_BITS,
    RESAMPLE,
    SHELVE,
    STORE,
    SWEEP,
    UNPACK_BITS,
    UNSHELVE,
    Node,
    is_on_demand,
)
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.liveness import BATCH
from tf_accum.compiler.nest.nesting import Nested
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.sweep.findings import Swept, note_sweep, uncut_ops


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
        swept: By the size of the image.
        uncut: The ops that get a large image whole, each with its owner.
        recomputed: The owners of what is computed more than once.
        shelved: Those of the tensors that may go to the shelf.
        shelved_bytes: Those of the tensors together, for one row.
    """

    extra_time: float
    tiled: dict[Tiled, tuple[int, list[str]]] = dataclasses.field(default_factory=dict)
    swept: dict[tuple[int, ...], Swept] = dataclasses.field(default_factory=dict)
    uncut: list[str] = dataclasses.field(default_factory=list)
    recomputed: list[str] = dataclasses.field(default_factory=list)
    shelved: list[str] = dataclasses.field(default_factory=list)
    shelved_bytes: int = 0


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
        plans = [node.payload for node in nodes if node.kind == SWEEP]
        for plan in plans:
            note_sweep(plan, found.swept, extents)
        whole = (x for x in nodes if _does_work(x) and x not in schedule.tiling.cuts)
        found.uncut += uncut_ops(whole, extents, nested.room)
        shelved = [node.inputs[0] for node in nodes if node.kind in (SHELVE, STORE)]
        shelved += [x for plan in plans for x in plan.sweep.results if x in plan.shelved]
        found.shelved += [value.node.owner if value.node else BATCH for value in shelved]
        found.shelved_bytes += sum(map(extents.bytes, shelved))
        nodes = [y for x in nodes for y in (x.payload.sweep.cuts if x.kind == SWEEP else [x])]
        runs = collections.Counter(map(_identity, filter(_does_work, nodes)))
        found.recomputed += [node.owner for node in nodes if runs[_identity(node)] > 1]
    found.recomputed, found.uncut = (
        list(dict.fromkeys(x)) for x in (found.recomputed, found.uncut)
    )
    return found


def _identity(node: Node) -> Any:
    return node.op, node.kind, node.key, node.kind == RESAMPLE and node.payload.axis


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
    is_trip = node.kind in (LOAD, PACK_BITS, SHELVE, STORE, UNPACK_BITS, UNSHELVE)
    return not (is_on_demand(node) or is_view or is_of_shapes or is_trip)
