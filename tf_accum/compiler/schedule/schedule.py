"""A schedule is plain data: the whole ops and the loops, in the order in which they run."""

import dataclasses
import itertools
import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from tf_accum.compiler.graph import MARKER, SIZES, SWEEP, Graph, Node, Value, has_effect
from tf_accum.compiler.rules.dims import Symbol
from tf_accum.compiler.rules.factor import Layout
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.tiling import Axis, Tiling


@dataclasses.dataclass(eq=False)
class Loop:
    """Runs some nodes on each tile of an axis in turn.

    Attributes:
        level: The number of loops that it must wait for, one after another.
        roots: The nodes that must run here. `nodes` adds those that they need.
        exits: The values that it sums or joins, for use outside.
        fetched: Those whose tiles it takes from an earlier loop.
        kept: Those whose tiles it leaves for a later one.
        released: Those of `fetched` that no later loop needs.
        is_small: Whether its tensors are so small that it may as well have one tile.
        is_trimmed: Whether its tiles are of sorted rows, without their padding.
    """

    axis: Axis
    level: int
    roots: list[Node] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    exits: list[Value] = dataclasses.field(default_factory=list)
    fetched: list[Value] = dataclasses.field(default_factory=list)
    kept: list[Value] = dataclasses.field(default_factory=list)
    released: list[Value] = dataclasses.field(default_factory=list)
    is_small: bool = False
    is_trimmed: bool = False

    @property
    def is_a_pass(self) -> bool:
        """Whether it does real work, and does not just count a mask or the like."""
        costly = (value for node in self.nodes if is_costly(node) for value in node.outputs)
        return any(not (value.dtype.is_integer or value.dtype.is_bool) for value in costly)


@dataclasses.dataclass(eq=False)
class Nest:
    """A schedule of its own for a part of another: a loop's work on one tile, or some whole nodes.

    Attributes:
        schedule: Its graph is a copy of that part, with the shapes of a tile.
        nodes: Those that it stands for.
        inputs: For each input of that graph, the value and the layout in which to take it.
        outputs: For each of its outputs, the value that it is.
        rows: In its shapes, what stands for the rows of a tile, if that is no number.
    """

    schedule: "Schedule"
    nodes: list[Node]
    inputs: list[tuple[Value, Layout | None]]
    outputs: list[Value]
    rows: Symbol | None = None


@dataclasses.dataclass
class Schedule:
    """`print` shows it.

    Attributes:
        steps: Each is a node, a loop or a nest.
        nests: For the loops whose tile of one row is cut further.
        shared_tables: The traced handles of the variables that are looked up in a plain read.
        in_pieces: The kept values of which nests pass on only receipts. See `graph.STORE`.
    """

    graph: Graph
    tiling: Tiling
    steps: list[Any]
    nests: dict[Loop, Nest] = dataclasses.field(default_factory=dict)
    shared_tables: frozenset[Any] = frozenset()
    in_pieces: frozenset[Value] = frozenset()

    @property
    def all_nests(self) -> list[Nest]:
        return [*self.nests.values(), *(step for step in self.steps if isinstance(step, Nest))]

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    def needed(
        self, unused: Container[tuple[Any, int]], wanted: Mapping[Loop, Iterable[Value]]
    ) -> tuple[list[Any], set[Value]]:
        """The steps less the whole nodes that lead to nothing, and the values that they take.

        Args:
            unused: Inputs of markers that do not count, by each marker and their places.
            wanted: What is asked of some loops beside their exits.
        """
        needed, steps = set(self.graph.outputs), []
        for step in reversed(self.steps):
            if nest := step if isinstance(step, Nest) else self.nests.get(step):
                _, inner = nest.schedule.needed(unused, {})
                pairs = zip(nest.schedule.graph.inputs, nest.inputs, strict=True)
                taken = {value for own, (value, _) in pairs if own in inner}
            elif isinstance(step, Loop):
                taken = set(inputs_of(step))
            elif has_effect(step) or not needed.isdisjoint(step.outputs):
                marker = step.payload if step.kind == MARKER else None
                taken = {x for i, x in enumerate(step.inputs) if (marker, i) not in unused}
            else:
                continue
            if isinstance(step, Loop):
                taken = taken.union(wanted.get(step, ())) - set(step.exits)
                taken.update(self.tiling.measured_by(step.axis))
            needed |= taken
            steps.append(step)
        return steps[::-1], needed

    def __str__(self) -> str:
        lines = []
        for kind, steps in itertools.groupby(self.steps, _kind_of_step):
            if kind == SWEEP:
                lines += [str(node.payload) for node in steps]
            elif kind is Loop:
                lines += [line for loop in steps for line in self._describe(loop)]
            elif kind is Nest:
                lines += [str(nest.schedule) for nest in steps]
            elif kinds := _kinds(list(steps)):
                lines.append(f"whole: {kinds}")
        return "\n".join(lines)

    def _describe(self, loop: Loop) -> list[str]:
        def layout(value: Value) -> str:
            own = self.tiling.spreads[value].layout
            return "joined" if isinstance(own, int) else own.value

        length = loop.axis.length if isinstance(loop.axis.length, int) else "the"
        how = ", in one tile" * loop.is_small + ", trimmed" * loop.is_trimmed
        over = f"{length} in tiles of {loop.axis.size}" if loop.axis.size else f"{length} rows{how}"
        lines = [f"loop over {over}: {_kinds(loop.nodes)}"]
        if nest := self.nests.get(loop):
            lines = [f"loop over {over}, each in", textwrap.indent(str(nest.schedule), "    ")]
        exits = [f"{value} ({layout(value)})" for value in loop.exits]
        for verb, listed in (("fetches", loop.fetched), ("keeps", loop.kept), ("gives", exits)):
            lines += [f"  {verb} {', '.join(map(str, listed))}"] * bool(listed)
        return lines


def inputs_of(step: Node | Loop) -> list[Value]:
    """A loop's include those that pass between its own nodes."""
    return (
        [x for node in step.nodes for x in node.inputs] if isinstance(step, Loop) else step.inputs
    )


def _kind_of_step(step: Any) -> Any:
    return SWEEP if isinstance(step, Node) and step.kind == SWEEP else type(step)


def _kinds(nodes: Sequence[Node]) -> str:
    return " ".join(node.kind for node in nodes if node.kind not in ("Const", SIZES))
