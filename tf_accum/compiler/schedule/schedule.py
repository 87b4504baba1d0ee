"""A schedule is plain data: the whole ops and the loops, in the order in which they run."""

import dataclasses
import itertools
from collections.abc import Sequence

from tf_accum.compiler.graph import SIZES, Graph, Node, Value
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


@dataclasses.dataclass
class Schedule:
    """`print` shows it."""

    graph: Graph
    tiling: Tiling
    steps: list[Node | Loop]

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    def __str__(self) -> str:
        lines = []
        for is_loop, steps in itertools.groupby(self.steps, lambda step: isinstance(step, Loop)):
            if is_loop:
                lines += [line for loop in steps for line in self._describe(loop)]  # type: ignore[arg-type]
            elif kinds := _kinds(list(steps)):  # type: ignore[arg-type]
                lines.append(f"whole: {kinds}")
        return "\n".join(lines)

    def _describe(self, loop: Loop) -> list[str]:
        def layout(value: Value) -> str:
            own = self.tiling.spreads[value].layout
            return "joined" if isinstance(own, int) else own.value

        length = loop.axis.length if isinstance(loop.axis.length, int) else "the"
        how = ", in one tile" * loop.is_small + ", trimmed" * loop.is_trimmed
        lines = [f"loop over {length} rows{how}: {_kinds(loop.nodes)}"]
        exits = [f"{value} ({layout(value)})" for value in loop.exits]
        for verb, listed in (("fetches", loop.fetched), ("keeps", loop.kept), ("gives", exits)):
            lines += [f"  {verb} {', '.join(map(str, listed))}"] * bool(listed)
        return lines


def _kinds(nodes: Sequence[Node]) -> str:
    return " ".join(node.kind for node in nodes if node.kind not in ("Const", SIZES))
