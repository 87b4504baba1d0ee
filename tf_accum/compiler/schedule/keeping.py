"""Decides what a loop takes from earlier ones, and what it computes again.

With two loops, each starts from the inputs, and nothing is kept. With many, as with
BatchNormalization, that would take quadratic time. So the result of a costly op is kept if many
loops need it: it is a *checkpoint*. A smaller tensor that follows from checkpoints by cheap ops
may be kept in their place.
"""

from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from tf_accum.compiler.graph import MOMENTS, Node, Value
from tf_accum.compiler.rules.contents import MEASURING_OPS
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule import lifetimes
from tf_accum.compiler.schedule.costs import is_costly, size_of
from tf_accum.compiler.schedule.extremes import Match
from tf_accum.compiler.schedule.levels import Levels
from tf_accum.compiler.schedule.lifetimes import Life
from tf_accum.compiler.schedule.schedule import Loop
from tf_accum.compiler.schedule.tiling import Tiling

# A costly op that this many loops need is a checkpoint, unless it widens its input this much.
_MANY_LOOPS, _MUCH_WIDER = 4, 8
# What passes from one loop straight to the next may be this many times the largest checkpoint.
_MOST_PASSED_ON = 3
# The most cheap ops in a row to compute again.
_MOST_REDONE = 16
_WITH_A_PRODUCT = frozenset({"AddV2", "BiasAdd", "Reshape"})


def supply(
    loops: Sequence[Loop],
    tiling: Tiling,
    levels: Levels,
    matches: Sequence[Match],
    *,
    for_xla: bool,
) -> None:
    """Fills in the loops of one axis, which have their roots and exits."""
    inputs = {
        x: tiling.flowing_into(x) for x, cut in tiling.cuts.items() if cut.axis is loops[0].axis
    }
    keeper = _Keeper(loops, tiling, levels, inputs)
    keeper.hands_out_shapes = not for_xla  # XLA knows them without computing a tensor.
    keeper.keep_bits_of(matches)
    keeper.run()
    if lives := lives_in(loops):
        alive = lifetimes.sizes_alive(lives, len(loops))
        turn = alive.index(max(alive))
        forward = lives_in(loops[: turn + 1])
        held = {life.tensor for life in lifetimes.held_for_later(forward, turn + 1)}
        held |= {life.tensor for life in lives if life.first <= turn} - {x.tensor for x in forward}
        keeper.run(turn, held)
    keeper.finish()


def lives_in(loops: Sequence[Loop]) -> list[Life]:
    lives: dict[tuple[Value, int], Life] = {}
    firsts: dict[Value, int] = {}
    for i, loop in enumerate(loops):
        for value in loop.fetched:
            lives[value, firsts[value]] = Life(value, firsts[value], i, size_of(value))
        firsts.update(dict.fromkeys(loop.kept, i))
    return list(lives.values())


class _Keeper:
    hands_out_shapes = True

    def __init__(
        self, loops: Sequence[Loop], tiling: Tiling, levels: Levels, inputs: dict[Node, list[Value]]
    ) -> None:
        self._loops, self._tiling, self._deadlines = loops, tiling, levels.deadlines
        self._inputs = inputs
        # From which loop on a value is at hand as a whole tensor.
        self._whole_from = {
            value: i + 1
            for i, loop in enumerate(loops)
            for value in loop.exits
            if isinstance(tiling.layout_of(value), int) or tiling.layout_of(value) == Combine.SAME
        }
        self._in_order = sorted(inputs, key=lambda node: node.place)
        checkpoints = self._checkpoints()
        # If one tower's embeddings are joined for a loss, the other's are as cheap to keep.
        joined = [x for loop in loops[:-2] for x in loop.exits if self._is_plain(x)]
        joined = [value for value in joined if value.dtype.is_floating]
        self._largest = max(map(size_of, [*checkpoints, *joined]), default=0)
        self._near_checkpoints = self._following_from(checkpoints)

    def keep_bits_of(self, matches: Sequence[Match]) -> None:
        """TensorFlow may fuse the same ops otherwise in another loop, which rounds otherwise."""
        self._exact, self._beside = set[Value](), set[Value]()
        for match in matches:
            if all(self._is_plain(value) for value in match.between):
                self._beside.update(match.between)  # Each tile can find its own extremes again.
            else:
                self._exact.update(x for each in match.sources for x in self._narrowest(each))

    def _narrowest(self, value: Value) -> list[Value]:
        """A wide product is one kernel, which gives the same bits again from the same inputs."""
        node = value.node
        while node.kind in _WITH_A_PRODUCT and len(given := self._inputs.get(node, [])) == 1:
            node = given[0].node
        given = self._inputs.get(node, [])
        is_wide = is_costly(node) and size_of(value) >= _MUCH_WIDER * sum(map(size_of, given))
        return [each for each in (given if is_wide else [value]) if self._is_plain(each)]

    def _checkpoints(self) -> set[Value]:
        # For each node, the loops that run it, as two bits each. A mean and a variance take both.
        runs = dict.fromkeys(self._inputs, 0)
        for i, loop in enumerate(self._loops):
            runs.update((node, (3 if node.kind == MOMENTS else 1) << 2 * i) for node in loop.roots)
        found: set[Value] = set()
        for node in reversed(self._in_order):
            used = [each for each in node.outputs if each.users]
            if is_costly(node) and runs[node].bit_count() >= _MANY_LOOPS:
                cut = [node.inputs[place] for place in self._tiling.cuts[node].factor.ins]
                is_narrow = sum(map(size_of, used)) < _MUCH_WIDER * sum(map(size_of, cut))
                if is_narrow and all(map(self._is_plain, used)):
                    found.update(used)
                    runs[node] &= -runs[node]
            for value in self._inputs[node] if node.kind not in MEASURING_OPS else ():
                before = (1 << 2 * self._whole_from.get(value, len(self._loops))) - 1
                runs[value.node] |= runs[node] & before
        return found

    def _following_from(self, checkpoints: set[Value]) -> set[Value]:
        found, beyond = set(checkpoints), set[Value]()
        for node in self._in_order:
            inputs = [x for x in self._inputs[node] if self._tiling.layout_of(x) != Combine.SAME]
            if is_costly(node) or not beyond.isdisjoint(inputs):
                beyond.update(each for each in node.outputs if each not in found)
            elif not found.isdisjoint(inputs):
                found.update(filter(self._is_plain, node.outputs))
        return found

    def _is_plain(self, value: Value) -> bool:
        is_cut = isinstance(self._tiling.layout_of(value), int)
        return is_cut and value.dtype not in (tf.variant, tf.string)

    def run(self, turn: int | None = None, held: Collection[Value] = ()) -> None:
        """Of what is computed before the loop `turn`, only `held` may be fetched after it."""
        # The latest loop to compute each value; those that it keeps; and shapes that it hands out.
        self._makers: dict[Value, int] = {}
        self._kept: set[Value] = set()
        self._shapes: dict[Value, int] = {}
        for loop in self._loops:
            loop.kept = []
        for i, loop in enumerate(self._loops):
            if turn is not None and i == turn + 1:
                for value, maker in list(self._makers.items()):
                    is_shape = self._is_shape(value)
                    if maker < turn and not (
                        value in held
                        or is_shape
                        or value in self._exact
                        or value.node in self._deadlines
                    ):
                        del self._makers[value]
                        self._kept.discard(value)
            self._now = i
            self._supply(loop)

    def _supply(self, loop: Loop) -> None:
        self._passes_on = True
        chosen = self._smallest(self._frontier(loop.roots))
        passed_on = [each for each in chosen if each not in self._near_checkpoints]
        if sum(map(size_of, passed_on)) > _MOST_PASSED_ON * self._largest:
            self._passes_on = False
            chosen = self._smallest(self._frontier(loop.roots))
        nodes, taken = self._closure(loop.roots, chosen, self._now)
        loop.fetched = [each for each in taken if not self._is_shape(each)]
        for value in taken:
            if self._is_shape(value):
                self._shapes.setdefault(value, self._makers[value])
            elif value not in self._kept:
                self._kept.add(value)
                self._loops[self._makers[value]].kept.append(value)
        made = [value for node in nodes for value in node.outputs]
        made += [x.outputs[0] for value in made for x, i in value.users if self._measures(x, i)]
        for value in made:
            if value not in self._kept and value not in self._shapes:
                self._makers[value] = self._now

    def _measures(self, node: Node, place: int) -> bool:
        return node.kind in MEASURING_OPS and self._tiling.flows(node, place)

    def _is_shape(self, value: Value) -> bool:
        return self.hands_out_shapes and value.node.kind in MEASURING_OPS

    def _must_be_taken(self, value: Value) -> bool:
        """Whether it could come out otherwise now, as after its variable has changed."""
        level = self._loops[self._now].level
        is_exact = value in self._exact and value in self._makers
        return is_exact or self._deadlines.get(value.node, level + 1) <= level

    def _can_take(self, value: Value) -> bool:
        if value not in self._makers:
            return False
        if self._is_shape(value) or self._must_be_taken(value):
            return True
        if value in self._beside or value in self._near_checkpoints:
            return value not in self._beside
        is_recent = self._makers[value] == self._now - 1 or value in self._kept
        is_small = self._is_plain(value) and size_of(value) <= self._largest
        return self._passes_on and is_recent and is_small

    def _is_whole(self, value: Value, now: int) -> bool:
        return self._whole_from.get(value, now + 1) <= now

    def _frontier(self, roots: Iterable[Node]) -> dict[Value, None]:
        """The values nearest to the roots that could be taken from earlier loops."""
        found, seen = dict[Value, None](), set[Value]()
        pending = [value for node in roots for value in self._inputs[node]]
        while pending:
            if (value := pending.pop()) not in seen and not self._is_whole(value, self._now):
                seen.add(value)
                if self._can_take(value):
                    found[value] = None
                else:
                    pending += self._inputs[value.node]
        return found

    def _smallest(self, chosen: dict[Value, None]) -> dict[Value, None]:
        """Drops each value that cheap ops give from the others and from fewer bytes."""
        for value in sorted(chosen, key=lambda each: each.node.place, reverse=True):
            del chosen[value]
            chosen |= self._cheapest(value, chosen, {}, _MOST_REDONE) or {}
        return chosen

    def _cheapest(
        self,
        value: Value,
        chosen: Collection[Value],
        found: dict[Value, dict[Value, None] | None],
        budget: int,
    ) -> dict[Value, None] | None:
        """What must be taken beside `chosen` to have `value`. None if nothing would do."""
        if value in chosen or self._is_whole(value, self._now):
            return {}
        if value not in found:
            options = [{value: None}] if self._can_take(value) else []
            is_fixed = self._must_be_taken(value) or (bool(options) and self._is_shape(value))
            if budget and not is_costly(value.node) and not is_fixed:
                parts = [
                    self._cheapest(x, chosen, found, budget - 1) for x in self._inputs[value.node]
                ]
                if None not in parts:
                    options.append({each: None for part in parts for each in part or ()})
            found[value] = min(options, key=self._cost, default=None)
        return found[value]

    def _cost(self, values: Iterable[Value]) -> float:
        """On a tie, what is kept anyway wins."""
        return sum(size_of(each) * (0.9 if each in self._kept else 1) for each in values)

    def _closure(
        self, roots: Iterable[Node], taken: Collection[Value], now: int
    ) -> tuple[list[Node], list[Value]]:
        """The nodes that lead to the roots, and those of `taken` that they use."""
        nodes, used, pending = set[Node](), dict[Value, None](), list(roots)
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                for value in self._inputs[node]:
                    if value in taken:
                        used[value] = None
                    elif not self._is_whole(value, now):
                        pending.append(value.node)
        return sorted(nodes, key=lambda each: each.place), list(used)

    def finish(self) -> None:
        """Now that it is known what each loop must leave, gives it its nodes."""
        for value, maker in self._shapes.items():
            if value not in self._loops[maker].exits:
                self._loops[maker].exits.append(value)
            self._whole_from[value] = min(self._whole_from.get(value, maker + 1), maker + 1)
        for i, loop in enumerate(self._loops):
            roots = [*loop.roots, *(value.node for value in [*loop.exits, *loop.kept])]
            loop.nodes, _ = self._closure(roots, loop.fetched, i)
        for life in lives_in(self._loops):
            self._loops[life.last].released.append(life.tensor)
