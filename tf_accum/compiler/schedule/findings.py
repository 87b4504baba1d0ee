"""What a schedule means for the person who wrote the step: its passes, and what caused them."""

import collections
import dataclasses
import math
from collections.abc import Iterator

import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.graph import MARKER, Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.factor import REDUCED, Combine
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule import keeping, lifetimes
from tf_accum.compiler.schedule.costs import size_of
from tf_accum.compiler.schedule.mixing import cause_of_joining, cause_of_reducing
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.trace.owners import STEP


@dataclasses.dataclass(frozen=True)
class Findings:
    """It holds nothing of the graph.

    Attributes:
        passes: The most loops along one axis that do real work.
        causes: Why there are several.
        held: The ops that get a tensor of the whole batch.
        is_futile: Whether one of those tensors is as large as any that is cut.
        stages: The number of loops.
        kept: The owners of the tensors that are kept between them.
        bytes_for_a_row: The most that those take at once, if that is known before a run.
    """

    passes: int
    causes: list[Cause]
    held: list[Cause]
    is_futile: bool
    stages: int
    kept: list[str]
    bytes_for_a_row: float | None


def findings_of(schedule: Schedule, parts: int) -> Findings:
    """The graph's first `parts` inputs are the batch."""
    loops = [loop for loop in schedule.loops if not loop.is_small]
    counts = collections.Counter(loop.axis for loop in loops if loop.is_a_pass)
    passes, held = max(counts.values(), default=0), list(_held(schedule, loops, parts))
    causes = list(dict.fromkeys(_waited_for(schedule, loops))) if passes > 1 else []
    if passes > 1 and not causes:
        causes = [Cause(STEP, "uses a variable after it has changed it")]
    made = (value for loop in loops for node in loop.nodes for value in node.outputs)
    largest = max(map(size_of, made), default=0)
    return Findings(
        passes,
        causes,
        list(dict.fromkeys(cause for cause, _ in held)),
        any(size >= largest for _, size in held),
        len(loops),
        [value.node.owner for value in dict.fromkeys(x for loop in loops for x in loop.kept)],
        _bytes_for_a_row(loops),
    )


def _waited_for(schedule: Schedule, loops: list[Loop]) -> Iterator[Cause]:
    """For each result of a pass that a later loop needs."""
    tiling, feeding, read = schedule.tiling, set[Node](), set[Value]()
    for node in reversed(schedule.graph.nodes):
        users = (user for value in node.outputs for user, _ in value.users)
        if node in tiling.cuts or not (feeding.isdisjoint(users) and read.isdisjoint(node.inputs)):
            feeding.add(node)
            read.update(each for each in node.inputs if each.dtype == tf.resource)
    first = next(i for i, loop in enumerate(loops) if loop.is_a_pass)
    for value in sorted(
        (x for loop in loops[first:] for x in loop.exits), key=lambda x: x.node.place
    ):
        layout = tiling.layout_of(value)
        for user, place in value.users:
            if user not in feeding or tiling.flows(user, place) or layout == Combine.SAME:
                continue
            if layout in REDUCED:
                yield cause_of_reducing(value.node, layout)
            else:
                yield cause_of_joining(user, place, layout, tiling)


def joined_pairs(schedule: Schedule) -> Iterator[Value]:
    """The tensors that have the rows along two axes, and that a loop gives or takes whole."""
    for loop in (each for each in schedule.loops if not each.is_small):
        for value in [*loop.exits, *(x for x, _ in schedule.tiling.taken_by(loop.nodes))]:
            if sum(dims.are_expected_equal(x, loop.axis.length) for x in value.dims or ()) > 1:
                yield value


def only_for_the_update(schedule: Schedule) -> set[Node]:
    """The markers, and the whole nodes that lead to nothing else."""
    found = set[Node]()
    for node in reversed(schedule.graph.nodes):
        users = [user for value in node.outputs for user, _ in value.users]
        is_whole = node not in schedule.tiling.cuts
        if node.kind == MARKER or (users and found.issuperset(users) and is_whole):
            found.add(node)
    return found


def _held(schedule: Schedule, loops: list[Loop], parts: int) -> Iterator[tuple[Cause, float]]:
    """For each op that takes rows and cannot be cut: why, and the size of its largest tensor."""
    tiling, graph = schedule.tiling, schedule.graph
    layouts = {value: tiling.layout_of(value) for loop in loops for value in loop.exits}
    layouts |= {value: 0 for value in graph.inputs[:parts] if value.dims}
    # A sparse gradient has rows too, which the optimizer is meant to get.
    for_update = only_for_the_update(schedule)
    for node in graph.nodes:
        if node in tiling.cuts or node in for_update or not node.outputs:
            continue
        for place, value in enumerate(node.inputs):
            if isinstance(layout := layouts.get(value), int):
                along = [x for x in factors_of(node) if x.ins.get(place) == layout]
                if idle := [each for each in along if each.is_separable]:
                    layouts |= {node.outputs[i]: own for i, own in idle[0].outs.items()}
                else:
                    cause = cause_of_joining(node, place, layout, tiling)
                    reason = cause.reason + f" in {node.op.type}" * cause.is_certain
                    yield cause._replace(reason=reason), max(map(size_of, [value, *node.outputs]))


def _bytes_for_a_row(loops: list[Loop]) -> float | None:
    lives = keeping.lives_in(loops)
    sizes = [_for_a_row(life.tensor, loops[life.first]) for life in lives]
    if None in sizes:
        return None
    sized = [life._replace(size=size or 0) for life, size in zip(lives, sizes, strict=True)]
    return max(lifetimes.sizes_alive(sized, len(loops)), default=0)


def _for_a_row(value: Value, loop: Loop) -> float | None:
    shape = list(value.dims or [None])
    rows = [i for i, size in enumerate(shape) if dims.are_expected_equal(size, loop.axis.length)]
    if rows:
        del shape[rows[0]]
    elif None not in shape:
        shape = [dims.over(dims.times(*shape), loop.axis.length)]
    is_known = all(isinstance(size, int) for size in shape)
    return math.prod(shape) * value.dtype.size if is_known else None
