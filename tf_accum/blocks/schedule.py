"""Groups a graph's row-wise ops, and the sums over rows among them, into the fewest blocks."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_accum.compiler.effects import Effect
from tf_accum.internals import copies
from tf_accum.rowwise import exchanges
from tf_accum.rowwise.analysis import Analysis, Role, Step
from tf_accum.rowwise.trace import Span


@dataclasses.dataclass
class Task:
    """One op for the whole batch, or a block of ops that need no tensor of all its rows.

    Attributes:
        outputs: Those of a block's tensors that anything else uses.
        roots: The names of the tensors whose rows a block takes.
    """

    steps: list[Step]
    is_block: bool
    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    roots: set[str] = dataclasses.field(default_factory=set)

    @property
    def effects(self) -> list[tf.Operation]:
        return [step.op for step in self.steps if step.effect > Effect.READS]


def schedule(analysis: Analysis, exposed: Sequence[tf.Tensor]) -> list[Task]:
    """The tasks that give the `exposed` tensors and the graph's effects, in order."""
    return _Scheduler(analysis, exposed).tasks()


class _Scheduler:
    """Each op gets the earliest level that it can. In a level, the blocks come last."""

    def __init__(self, analysis: Analysis, exposed: Sequence[tf.Tensor]) -> None:
        self._analysis, self._exposed = analysis, exposed
        effects = [step.op for step in analysis.steps.values() if step.effect > Effect.READS]
        needed = analysis.needed_by([*effects, *(each.op for each in exposed)])
        self._steps = [step for step in needed if step.role is not Role.FREE]
        # A tape may be asked for the gradient of an exposed tensor, so its users must see it.
        self._watchable = {each.name for each in exposed if each.dtype.is_floating}
        # For each op, the tensors of tasks that it needs, directly or through free ops.
        self._needs: dict[str, dict[str, tf.Tensor]] = {}
        for step in needed:
            self._needs[step.op.name] = self._sources(step.op.inputs)
        self._roots = {
            step.op.name: {count.root for count in analysis.counts_of(step.op.inputs)}
            for step in self._steps
            if step.role is Role.ROWS or step.pooling
        }
        # For each op of a block, the family of its rows.
        self._families: dict[str, str] = {}
        for step in self._steps:
            if (family := self._family(step)) is not None:
                self._families[step.op.name] = family

    def tasks(self) -> list[Task]:
        levels = self._levels()
        tasks: dict[tuple[int, bool, str], Task] = {}
        homes: dict[str, Task] = {}
        for step in self._steps:
            name, is_block = step.op.name, step.op.name in self._families
            key = levels[name], is_block, self._families.get(name, name)
            homes[name] = task = tasks.setdefault(key, Task([], is_block))
            task.steps.append(step)
            task.roots |= self._roots.get(name, set())
        crossing = self._sources(self._exposed)
        for step in self._steps:
            needs = self._needs[step.op.name].items()
            crossing |= {k: x for k, x in needs if homes[x.op.name] is not homes[step.op.name]}
        for tensor in crossing.values():
            homes[tensor.op.name].outputs.append(tensor)
        return [tasks[key] for key in sorted(tasks, key=lambda key: key[:2])]

    def _sources(self, tensors: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        found: dict[str, tf.Tensor] = {}
        for tensor in tensors:
            if not self._analysis.is_static(tensor):
                is_free = self._analysis.steps[tensor.op.name].role is Role.FREE
                found |= self._needs[tensor.op.name] if is_free else {tensor.name: tensor}
        return found

    def _family(self, step: Step) -> str | None:
        """A block also has the plain ops that only work on its sums, between its stages."""
        op, analysis = step.op, self._analysis
        if op.name in self._roots:
            return analysis.family(next(iter(self._roots[op.name])))
        is_special = copies.has_custom_gradient(op) and not exchanges.exchange_of(op)
        has_rows = any(each.name in analysis.rows for each in [*op.inputs, *op.outputs])
        if step.effect or is_special or has_rows or copies.inner_graphs(op):
            return None
        found = {self._families.get(each.op.name) for each in self._needs[op.name].values()}
        found -= {None}
        counted = {analysis.family(count.root) for count in analysis.counts_of(op.inputs)}
        return found.pop() if len(found) == 1 and counted <= found else None

    def _levels(self) -> dict[str, int]:
        """A trusted region stays in one block, because the rows within it are not known."""
        floors: dict[Span | None, int] = {}
        while True:
            levels: dict[str, int] = {}
            tops: dict[Span | None, int] = {}
            for step in self._steps:
                region = step.region if step.role is Role.ROWS else None
                levels[step.op.name] = level = max(floors.get(region, 0), self._level(step, levels))
                if region is not None:
                    tops[region] = max(level, tops.get(region, 0))
            if all(levels[s.op.name] == tops.get(s.region) for s in self._steps if self._held(s)):
                return levels
            floors = tops

    def _held(self, step: Step) -> bool:
        return step.region is not None and step.role is Role.ROWS

    def _level(self, step: Step, levels: dict[str, int]) -> int:
        steps = self._analysis.steps
        earlier = [(each, False) for each in step.after if each.op.name in levels]
        earlier += [
            (steps[tensor.op.name], name in self._watchable)
            for name, tensor in self._needs[step.op.name].items()
        ]
        return max(
            (levels[each.op.name] + self._ends(each, step, seen) for each, seen in earlier),
            default=0,
        )

    def _ends(self, earlier: Step, step: Step, is_watchable: bool) -> bool:
        """Whether `earlier` is in a block that must be over before `step` begins."""
        if (family := self._families.get(earlier.op.name)) is None:
            return False
        if self._held(step) and step.region is earlier.region:
            return False
        return is_watchable or family != self._families.get(step.op.name)
