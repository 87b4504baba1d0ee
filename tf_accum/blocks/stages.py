"""Cuts a block into stages, at the places where its micro-batches must wait for each other.

A stage computes only what leaves it. What it needs of an earlier stage is kept, or worked out
again from something smaller.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_accum.blocks.borders import Borders, undoes_broadcast
from tf_accum.blocks.replay import Replay
from tf_accum.rowwise import rules, sizes
from tf_accum.rowwise.analysis import Analysis

# Their time is that of reading their inputs.
_CHEAP = frozenset(
    [
        *rules.ELEMENTWISE,
        *rules.BROADCASTING,
        *sizes.MEASURING_OPS,
        *("BiasAdd", "BroadcastTo", "ConcatV2", "ExpandDims", "Fill", "IdentityN", "Pack", "Pad"),
        *("Reshape", "Select", "Slice", "Squeeze", "StridedSlice", "Tile", "Transpose"),
    ]
)
_VIEWS = frozenset({"Identity", "Reshape"})
_MOST_REDONE = 16
# Stands for a size that only a run can tell, where tensors are compared.
_GUESSED_SIZE = 32


@dataclasses.dataclass
class Stage:
    """One loop over the micro-batches.

    Attributes:
        exits: The marks through which its results leave.
        fetched: The tensors that it takes from earlier stages.
        kept: Those that it leaves for later ones.
    """

    exits: list[tf.Tensor] = dataclasses.field(default_factory=list)
    effects: list[tf.Operation] = dataclasses.field(default_factory=list)
    fetched: list[tf.Tensor] = dataclasses.field(default_factory=list)
    kept: list[tf.Tensor] = dataclasses.field(default_factory=list)

    @property
    def results(self) -> list[tf.Tensor]:
        return [*(each.op.inputs[0] for each in self.exits), *self.kept]


def row_bytes(analysis: Analysis, tensor: tf.Tensor) -> int:
    """What a tensor takes for each row. That is a guess unless `is_sized`."""
    if tensor.shape.rank is None:
        return _GUESSED_SIZE**4
    rows, known = analysis.rows.get(tensor.name), [n for n in tensor.shape if n is not None]
    guessed = _GUESSED_SIZE ** max(tensor.shape.rank - len(known) - 1, 0)
    return math.prod(known) * guessed * (rows.length.factor if rows else 1) * tensor.dtype.size


def is_sized(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is not None and tensor.shape.as_list().count(None) == 1


def stages_of(
    borders: Borders,
    outputs: Sequence[tf.Tensor],
    effects: Sequence[tf.Operation],
    wholes: Collection[str],
    kept: Collection[str],
) -> list[Stage]:
    """`wholes` and `kept` name the values that there are: of the batch, and of its parts."""
    analysis = borders.analysis
    stages: dict[int, Stage] = collections.defaultdict(Stage)
    depths = collections.Counter[str]()
    for op in Replay(analysis, outputs, effects, {*wholes, *kept, *borders.shapes}).ops:
        earlier = [each.op for each in op.inputs if each.name not in wholes]
        if op in effects:
            earlier += [step.op for step in analysis.steps[op.name].after]
        depths[op.name] = depth = max((depths[each.name] for each in earlier), default=0)
        if op in effects:
            stages[depth].effects.append(op)
        elif op.outputs and op.outputs[0].name in borders.exits:
            stages[depth].exits.append(op.outputs[0])
            depths[op.name] += 1
    keeper, ordered = _Keeper(borders, kept), [stages[depth] for depth in sorted(stages)]
    for stage in ordered:
        keeper.supply(stage)
    return ordered


class _Keeper:
    """Chooses what each stage fetches, in turn."""

    def __init__(self, borders: Borders, kept: Collection[str]) -> None:
        self._borders, self._analysis, self._kept = borders, borders.analysis, set(kept)
        # For each tensor that could be kept, the latest stage to compute it.
        self._makers: dict[str, Stage] = {}
        self._at_hand = {*borders.outside, *kept}
        self._order: dict[str, int] = dict.fromkeys(kept, -1)

    def supply(self, stage: Stage) -> None:
        outside = self._borders.outside
        needed = Replay(self._analysis, stage.results, stage.effects, self._at_hand).inputs
        chosen = self._smallest({x.name: x for x in needed if x.name not in outside})
        replay = Replay(self._analysis, stage.results, stage.effects, {*outside, *chosen})
        stage.fetched = [each for each in replay.inputs if each.name in chosen]
        for tensor in stage.fetched:
            if tensor.name not in self._kept:
                self._kept.add(tensor.name)
                self._makers[tensor.name].kept.append(tensor)
        for tensor in (each for op in replay.ops for each in op.outputs):
            if tensor.name in self._borders.own and self._can_be_kept(tensor):
                self._makers[tensor.name] = stage
                self._at_hand.add(tensor.name)
                self._order.setdefault(tensor.name, len(self._order))

    def _can_be_kept(self, tensor: tf.Tensor) -> bool:
        if tensor.dtype in (tf.resource, tf.string, tf.variant) or undoes_broadcast(tensor.op):
            return False
        # XLA must be able to work out a shape as it compiles.
        may_be_shape = tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank in (0, 1)
        return tensor.name in self._analysis.rows or not may_be_shape

    def _smallest(self, chosen: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Drops each tensor that cheap ops give from the others and from fewer bytes."""
        for name in sorted(chosen, key=self._order.__getitem__, reverse=True):
            tensor = chosen.pop(name)
            chosen |= self._cheapest(tensor, chosen, {}, _MOST_REDONE) or {}
        return chosen

    def _cheapest(
        self,
        tensor: tf.Tensor,
        chosen: Collection[str],
        found: dict[str, dict[str, tf.Tensor] | None],
        budget: int,
    ) -> dict[str, tf.Tensor] | None:
        """What must be fetched beside `chosen` to have `tensor`. None if nothing would do."""
        name, borders = tensor.name, self._borders
        if name in chosen or name in borders.outside or name not in borders.own:
            return {}
        if name not in found:
            options = [{name: tensor}] if name in self._at_hand else []
            if budget and tensor.op.type in _CHEAP:
                inputs = [x for x in tensor.op.inputs if not self._analysis.is_static(x)]
                parts = [self._cheapest(each, chosen, found, budget - 1) for each in inputs]
                if None not in parts:
                    # On a tie, the views of one tensor all take that.
                    place = 0 if tensor.op.type in _VIEWS else len(options)
                    options.insert(place, {k: x for part in parts if part for k, x in part.items()})
            found[name] = min(options, key=self._bytes, default=None)
        return found[name]

    def _bytes(self, tensors: dict[str, tf.Tensor]) -> int:
        return sum(row_bytes(self._analysis, each) for each in tensors.values())
