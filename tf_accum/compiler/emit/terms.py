"""Splits a value that is computed after a loop into one term for each tile.

A weight's gradient is as a rule the loop's sum, reshaped or cast, plus that of a regulariser. Each
tile then has a term of it: the same ops on its own part of the sum, plus its share of the rest.
"""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules import partial_sums
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.schedule import Loop, Schedule


class NotLinear(Exception):
    """The value is no sum of terms, as after clipping."""


@dataclasses.dataclass
class Terms:
    """For some values after one loop. `add` them, and then `evaluate` in each turn.

    Attributes:
        wanted: What a tile must hand over, each with its layout. None is for a whole tensor.
    """

    schedule: Schedule
    loop: Loop
    wanted: dict[Value, Layout | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        steps = self.schedule.steps
        later = steps[steps.index(self.loop) :]
        self._late = {x for s in later for x in (s.exits if isinstance(s, Loop) else s.outputs)}
        self._nodes: dict[Node, list[int]] = {}

    def is_ready(self, value: Value) -> bool:
        """Whether it is known before the loop begins."""
        return value not in self._late

    def add(self, value: Value) -> None:
        node = value.node
        if self.is_ready(value):
            self.wanted.setdefault(value, None)
        elif value in self.loop.exits and self.schedule.tiling.layout_of(value) == Combine.SUM:
            self.wanted[value] = Combine.SUM
        elif node not in self._nodes:
            places = [i for i, each in enumerate(node.inputs) if not self.is_ready(each)]
            if node in self.schedule.tiling.cuts or not (
                places and partial_sums.factor_of(node, places)
            ):
                raise NotLinear
            for each in node.inputs:
                self.add(each)
            self._nodes[node] = places

    def evaluate(self, whole: Scope, parts: Mapping[Value, tf.Tensor], share: tf.Tensor) -> Scope:
        """Returns the scope for `term_of`. `share` is the tile's part of what no tile computes."""
        scope = Scope(whole.sizes, outer=whole)
        scope.tensors.update((x, parts[x]) for x, own in self.wanted.items() if own == Combine.SUM)
        for node, places in self._nodes.items():
            added = [x for i, x in enumerate(partial_sums.addends_of(node)) if i not in places]
            scope.tensors.update({each: self.term_of(each, scope, share) for each in added})
            scope.run([node])
            for each in added:
                scope.tensors.pop(each, None)
        return scope

    def term_of(self, value: Value, scope: Scope, share: tf.Tensor) -> tf.Tensor:
        tensor = scope.whole(value)
        return tensor * tf.cast(share, tensor.dtype) if self.is_ready(value) else tensor
