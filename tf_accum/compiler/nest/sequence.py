"""Makes a schedule of some actions, in which they run one after another.

TensorFlow runs an op as soon as its inputs exist. So it would recompute everything at once, and
draw every layer's dropout before the first layer. Here each large op waits for the last.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_accum.compiler.graph import MARKER, Graph, Node, Value, is_on_demand
from tf_accum.compiler.nest.tasks import Action, Again, Tasks
from tf_accum.compiler.schedule import legality
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.schedule.tiling import Tiling

# oneDNN makes one op of some pairs, whatever waits for them. An op that had to run between the two
# would then close a cycle, so none waits for the first.
_MERGED_WITH_A_SIBLING = frozenset({"BiasAddGrad"})
_MERGED_WITH_THE_USER = frozenset({("Conv2D", "BiasAdd"), ("Pad", "Conv2D")})


def in_sequence(
    tasks: Tasks, actions: Sequence[Action], sizes: Sequence[int], small: float
) -> Schedule:
    """`sizes` are those of the loops' tiles. An op on no more than `small` bytes may run early."""
    return _Sequence(tasks, small).build(actions, sizes)


class _Sequence:
    def __init__(self, tasks: Tasks, small: float) -> None:
        self._tasks, self._small, self._old = tasks, small, tasks.schedule
        self._tiling, self._steps = Tiling(), list[Any]()
        self._made: dict[Any, Value] = {}
        self._twins: dict[Node, Node] = {}
        self._users = collections.defaultdict[Value, list[str]](list)
        for node in self._old.graph.nodes:
            for value in node.inputs:
                self._users[value].append(node.kind)
        # The latest step that had to wait, and the values that show that it has run.
        self._latest: list[Node] = []
        self._signs: set[Value] = set()

    def build(self, actions: Sequence[Action], sizes: Sequence[int]) -> Schedule:
        inputs = [dataclasses.replace(value, users=[]) for value in self._old.graph.inputs]
        self._made.update(zip(self._old.graph.inputs, inputs, strict=True))
        for node in self._old.steps:
            if isinstance(node, Node) and is_on_demand(node):
                self._steps.append(node.copy([]))
                self._made[node.outputs[0]] = self._steps[-1].outputs[0]
        for action, size in zip(actions, sizes, strict=True):
            self._add(action, size)
        nodes = [node for step in self._steps for node in getattr(step, "nodes", [step])]
        graph = Graph(inputs, nodes, [self._made[value] for value in self._old.graph.outputs])
        graph.prune()
        return Schedule(graph, self._tiling, self._left_in(graph))

    def _left_in(self, graph: Graph) -> list[Any]:
        """The steps, once each loop gives only what is used."""
        nodes = set(graph.nodes)
        for loop in (step for step in self._steps if isinstance(step, Loop)):
            for node in set(loop.nodes) - nodes:
                self._tiling.remove(node)
            loop.nodes = loop.roots = [node for node in loop.nodes if node in nodes]
        for loop in (step for step in self._steps if isinstance(step, Loop)):
            exits = (value for value in loop.exits if value.node in nodes)
            loop.exits = [x for x in exits if legality.is_needed_whole(x, graph, self._tiling)]
        return [x for x in self._steps if (x.exits if isinstance(x, Loop) else x in nodes)]

    def _add(self, action: Action, size: int) -> None:
        task, step = action.task, action.task.step
        given = dict(zip(task.inputs, map(self._made.__getitem__, action.inputs), strict=True))
        new: Any
        if isinstance(step, Loop):
            new, outputs = self._loop(step, given, size)
        else:
            new = self._trip(action, given) if isinstance(step, str) else self._node(step, given)
            outputs = new.outputs
        self._steps.append(new)
        self._made.update(zip(action.outputs, outputs, strict=False))
        follows = not self._signs.isdisjoint(given.values())
        if not self._must_wait(action) or getattr(step, "kind", None) in _MERGED_WITH_A_SIBLING:
            self._signs.update(outputs if follows else ())
            return
        if isinstance(new, Loop):
            for node in new.nodes:
                node.after += self._latest
        elif not follows:
            new.after += self._latest
        if not isinstance(new, Loop) and self._is_merged_with_its_user(step):
            self._signs.update(outputs)
            return
        self._latest = [x.node for x in outputs] if isinstance(new, Loop) else [new]
        self._signs = set(outputs)

    def _is_merged_with_its_user(self, step: Any) -> bool:
        users = self._users[step.outputs[0]] if isinstance(step, Node) and step.outputs else []
        return len(users) == 1 and (step.kind, users[0]) in _MERGED_WITH_THE_USER

    def _must_wait(self, action: Action) -> bool:
        task = action.task
        if not isinstance(task.step, Node) or task.step.bodies:
            return True
        if task.step.kind == MARKER or (task.views and len(task.views) == len(task.outputs)):
            return False
        is_again = any(isinstance(each, Again) for each in action.outputs)
        sizes = (self._tasks.bytes[each] for each in [*task.inputs, *task.outputs])
        return is_again or max(sizes, default=0) > self._small

    def _copy(self, node: Node, given: dict[Value, Value]) -> Node:
        inputs = [given.get(value) or self._made[value] for value in node.inputs]
        return node.copy(inputs, [self._twins[x] for x in node.after if x in self._twins])

    def _node(self, node: Node, given: dict[Value, Value]) -> Node:
        twin = self._copy(node, given)
        self._twins.setdefault(node, twin)
        return twin

    def _loop(self, old: Loop, given: dict[Value, Value], size: int) -> tuple[Loop, list[Value]]:
        loop = Loop(dataclasses.replace(old.axis, size=size), 0)
        for node in old.nodes:
            loop.nodes.append(twin := self._copy(node, given))
            self._tiling.add(twin, self._old.tiling.cuts[node]._replace(axis=loop.axis))
            given.update(zip(node.outputs, twin.outputs, strict=True))
        homes = old.axis.homes.items()
        loop.axis.homes = {n: (given.get(x) or self._made[x], axis) for n, (x, axis) in homes}
        loop.exits = [given[value] for value in old.exits]
        return loop, loop.exits

    def _trip(self, action: Action, given: dict[Value, Value]) -> Node:
        outputs = action.task.outputs
        maker = outputs[0].node
        node = Node(action.task.step, maker.op, list(given.values()), maker.owner)
        node.outputs = [
            dataclasses.replace(value, node=node, index=i, users=[])
            for i, value in enumerate(outputs)
        ]
        return node
