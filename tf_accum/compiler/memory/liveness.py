"""Walks through a schedule, and notes when each buffer is made and when it is last needed.

A loop over tiles is walked once, since every turn is like the first. So is the body of an RNN,
whose lists then count once for each of its turns.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.compiler.graph import MARKER, ROW_WISE, SAVED, SHELVE, WHILE, Graph, Node, Value
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.profile import Buffer, Profile
from tf_accum.compiler.rules.contents import MEASURING_OPS
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.schedule import Loop, Nest, Schedule, inputs_of
from tf_accum.compiler.schedule.tiling import Axis, Cut, Tiling
from tf_accum.compiler.trace.importer import body_of
from tf_accum.compiler.trace.owners import STEP

BATCH, UPDATE = "the batch", "the update"
# The branches of a tile's work do not keep in step. That matters where tiles fill all the room.
DRIFT = 1.25


def profile_of(
    plan: Schedule | Graph,
    extents: Extents,
    setting: Setting,
    merged: Mapping[Value, int] | None = None,
) -> Profile:
    """A bare graph runs whole.

    Args:
        merged: The slices of sparse gradients that go to a window tile by tile, and so are never
            joined. Each has the most bytes that the window can then hold.
    """
    schedule = plan if isinstance(plan, Schedule) else Schedule(plan, Tiling(), list(plan.nodes))
    return _Walk(schedule, extents, setting, dict(merged or {})).run()


@dataclasses.dataclass
class _Frame:
    """A graph, or one tile's run through a loop.

    Attributes:
        held: The buffers that each value keeps alive. A view has another's, and a list has many.
        share: The part of a cut tensor that a tile has: one of one row, if it is of rows.
        compiles: Whether XLA compiles it.
    """

    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    share: float = 1
    compiles: bool = False
    held: dict[Value, list[Buffer]] = dataclasses.field(default_factory=dict)

    def held_by(self, values: Iterable[Value]) -> list[Buffer]:
        return _distinct(self.held.get(each, ()) for each in values)

    def share_of(self, value: Value) -> float:
        layout = self.tiling.layout_of(value)
        return self.share if isinstance(layout, int) or layout == Combine.PRIVATE else 1


class _Walk:
    def __init__(
        self, schedule: Schedule, extents: Extents, setting: Setting, merged: dict[Value, int]
    ) -> None:
        self._merged = merged
        self._schedule, self._extents, self._setting = schedule, extents, setting
        self._buffers: list[Buffer] = []
        self._now = 0
        # Each output that may take an input's buffer, with those of the inputs that suit.
        # It can only if no other op reads that buffer at the same moment.
        self._overwriting: list[tuple[Buffer, list[Buffer], Mapping[Buffer, int]]] = []
        self._readers = collections.Counter[Buffer]()
        self._costly: set[Buffer] = set()
        self._whole = _Frame(compiles=setting.compiles and not schedule.all_nests)
        self._spans: dict[Any, range] = {}
        self._tables = schedule.shared_tables
        self._copied = set(schedule.graph.inputs[: setting.copied_parts])
        self._kept: dict[Value, Buffer] = {}

    def run(self) -> Profile:
        self._steps(self._schedule, self._whole)
        self._now += 1
        self._use(self._schedule.graph.outputs, self._whole)
        for buffer, sources, readers in self._overwriting:
            if any(each.last == buffer.first and readers[each] == 1 for each in sources):
                buffer.first += 1
        alive = [each for each in self._buffers if each.bytes and each.first <= each.last]
        return Profile(alive, self._spans)

    def _steps(self, schedule: Schedule, whole: _Frame) -> None:
        for steps in runs_in(schedule):
            start = self._now + 1
            if isinstance(steps[0], Nest):
                self._nest(steps[0], whole)
            elif is_tiled(steps[0]):
                self._loop(steps[0], schedule, whole)
            else:
                self._nodes(nodes_in(steps), whole)
            self._spans.update(dict.fromkeys(steps, range(start, self._now + 1)))

    def _nest(self, nest: Nest, around: _Frame) -> None:
        """Its shapes are a tile's already, so nothing in it depends on the size of that."""
        graph, inner, count = nest.schedule.graph, _Frame(), len(self._buffers)
        self._now += 1
        for own, (value, layout) in zip(graph.inputs, nest.inputs, strict=True):
            if isinstance(layout, int) and value not in around.held:
                inner.held[own] = [self._new(BATCH, self._extents.bytes(own))]
            else:
                self._use([value], around)
                inner.held[own] = around.held.get(value, [])
        self._steps(nest.schedule, inner)
        for value, own in zip(nest.outputs, graph.outputs, strict=True):
            around.held[value] = inner.held.get(own, [])
        for buffer in self._buffers[count:]:
            buffer.bytes, buffer.share = buffer.bytes * min(buffer.share, 1), 1
            buffer.is_of_row = around is not self._whole

    def _new(self, owner: str, size: float, share: float = 1) -> Buffer:
        self._buffers.append(Buffer(owner, size, self._now, self._now, share))
        return self._buffers[-1]

    def _use(self, values: Iterable[Value], frame: _Frame) -> None:
        for value in values:
            if value in self._copied and value not in frame.held:
                frame.held[value] = [self._new(BATCH, self._extents.bytes(value), frame.share)]
            for buffer in frame.held.get(value, ()):
                buffer.last = self._now

    def _nodes(self, nodes: Sequence[Node], frame: _Frame) -> None:
        """The ops that can run side by side share a moment."""
        for together in waves(nodes):
            self._now += 1
            self._readers = collections.Counter[Buffer]()
            for node in sorted(together, key=lambda each: bool(each.bodies)):
                if node.kind not in MEASURING_OPS:
                    self._use(node.inputs, frame)
                    self._readers.update(frame.held_by(node.inputs))
                if node.bodies:
                    self._function(node, frame)
                else:
                    self._op(node, frame)

    def _op(self, node: Node, frame: _Frame) -> None:
        for value in node.outputs:
            frame.held[value] = self._buffers_of(node, value, frame)
            self._costly.update(frame.held[value] if is_costly(node) else ())
        cut = frame.tiling.cuts.get(node)
        share = frame.share if cut and cut.factor.ins else 1
        for like, size, most in buffers.scratch_of(node, self._extents, self._setting):
            own = share if like is None or not cut or _is_cut(like, node, cut) else 1
            self._new(node.owner, min(size, most), own * max(size / most, 1))
        if node.kind == ROW_WISE:
            self._declared(node, frame)
        elif node.kind == MARKER and node.payload.uses_variables and node.inputs:
            self._new(UPDATE, self._setting.update_bytes)
            for buffer in frame.held_by(node.inputs):
                buffer.is_sum = True
        elif node.kind == SAVED:  # Only its hook knows what it is packed to.
            self._extents.is_guessed = True

    def _buffers_of(self, node: Node, value: Value, frame: _Frame) -> list[Buffer]:
        held_by, compiles = frame.held_by, frame.compiles
        if node.kind == SHELVE:
            kept = self._new(node.owner, self._extents.bytes(node.inputs[0]))
            kept.is_kept = True
            return [kept]
        if frame is self._whole and not self._merged.keys().isdisjoint(node.inputs):
            self._merged[value] = 0  # The ops between those slices and the update are left out.
            return held_by(node.inputs)
        if compiles and buffers.is_fused_by_xla(node):
            return held_by(node.inputs)
        if (shared := buffers.shared_inputs(node, value, self._tables)) is not None:
            if not (compiles and value.dtype == tf.variant and node.kind in buffers.STORING):
                return held_by(shared)
            item = node.inputs[-1]  # XLA's lists are arrays, into which it copies.
            copy = self._new(node.owner, self._extents.bytes(item), frame.share_of(item))
            return [*held_by(node.inputs[:1]), copy]
        size = self._extents.bytes(node.inputs[0] if value.dtype == tf.variant else value)
        owner, given = node.owner, held_by(node.inputs)
        if owner == STEP and given:  # The ops of a custom gradient have no layer's name.
            owner = max(given, key=lambda each: each.bytes).owner
        own = self._new(owner, size, frame.share_of(value))
        sources = held_by(x for x in node.inputs if buffers.may_overwrite(node, x, value))
        if compiles:  # It may compute the value again from those, for a later op.
            return [own, *(x for x in sources if x in self._costly)]
        alike = [each for each in sources if each.share == own.share]
        self._overwriting.append((own, alike, self._readers))
        return [own]

    def _declared(self, node: Node, frame: _Frame) -> None:
        """In a tile its gradient runs it again. A whole batch keeps its activations until then."""
        inner = Extents(body_of(node.op), list(map(self._extents.shape, node.inputs)))
        peak = (
            profile_of(inner.graph, inner, dataclasses.replace(self._setting, copied_parts=0))
            .peak()
            .total
        )
        results = sum(map(self._extents.bytes, node.outputs))
        own = self._new(node.owner, max(peak - results, 0), frame.share)
        if not self._schedule.tiling.cuts:
            for value in node.inputs[:1]:
                frame.held[value] = [*frame.held.get(value, ()), own]

    def _function(self, node: Node, frame: _Frame) -> None:
        """Only one of a branch's bodies runs, so they share their moments' worst."""
        cut, share = node.origin[1:] if node.origin else (frame.tiling.cuts.get(node), frame.share)
        tilings = cut.bodies if cut and cut.bodies else [Tiling()] * len(node.bodies)
        results: list[list[list[Buffer]]] = []
        for body, tiling in list(zip(node.bodies, tilings, strict=True))[node.kind == WHILE :]:
            given = (frame.held.get(each, []) for each in node.arguments)
            held = dict(zip(body.inputs, given, strict=False))
            inner = _Frame(tiling, share, frame.compiles, held)
            count, start = len(self._buffers), self._now
            self._nodes(body.nodes, inner)
            self._now += 1
            self._use(body.outputs, inner)
            if node.kind == WHILE:
                self._use(node.inputs, frame)
                self._fill_lists(node, inner, set(self._buffers[count:]), start)
            results.append([inner.held.get(each, []) for each in body.outputs])
        for value, options in zip(node.outputs, zip(*results, strict=True), strict=False):
            frame.held[value] = max(options, key=lambda own: sum(x.bytes * x.copies for x in own))

    def _fill_lists(self, loop: Node, inner: _Frame, made: set[Buffer], start: int) -> None:
        """What one turn has left in a list is there once for each turn."""
        body = loop.bodies[1]
        lists = [each for each in body.outputs if each.dtype == tf.variant]
        # A carried tensor that a turn stores is the one that the turn before has made.
        pairs = zip(body.inputs, body.outputs, strict=True)
        carried = {old: new for old, new in pairs if old.dtype != tf.variant}
        for items in lists:
            if items.node and items.node.kind in buffers.STORING and not inner.compiles:
                more = inner.held.get(carried.get(items.node.inputs[-1]), [])  # type: ignore[arg-type]
                inner.held[items] = _distinct([inner.held[items], more])
        stored = made.intersection(inner.held_by(lists))
        turns = self._extents.turns(loop) if made else 0
        for buffer in made:
            buffer.times *= turns
            if buffer in stored:
                buffer.copies, buffer.first = buffer.copies * turns, start
            elif buffer in self._costly:  # The next turn begins before this one ends.
                buffer.copies *= 2

    def _loop(self, loop: Loop, schedule: Schedule, whole: _Frame) -> None:
        tiling, size_of, start = schedule.tiling, self._extents.bytes, self._now + 1
        nest = schedule.nests.get(loop)
        share = share_of(loop.axis, tiling, self._extents, self._setting)
        share *= DRIFT if loop.axis.size else 1
        frame = _Frame(tiling, share, self._setting.compiles and not nest)
        for value in (each for each in loop.fetched if each not in schedule.in_pieces):
            frame.held[value] = [self._new(value.node.owner, size_of(value), frame.share)]
        if nest:
            self._nest(nest, frame)
        else:
            if loop.axis.size:
                self._slices(loop, frame)
            self._nodes(loop.nodes, frame)
        self._now += 1
        # XLA returns all of a tile's terms together. Otherwise each is added as soon as it is made.
        sums = [x for x in loop.exits if tiling.layout_of(x) == Combine.SUM]
        self._use({*loop.exits, *loop.kept} - set(() if frame.compiles else sums), frame)
        taken = {value for value, _ in nest.inputs} if nest else set(inputs_of(loop))
        self._use(taken - self._copied, whole)
        for value in loop.fetched:
            self._kept[value].last = self._now
        for value in loop.kept:
            self._kept[value] = own = self._new(value.node.owner, size_of(value))
            own.first, own.is_kept = start, True
        self._now += 1
        for value in loop.exits:
            own = self._new(value.node.owner, size_of(value))
            whole.held[value] = [own]
            if value in sums:
                wide = gradients.sum_dtype(value.dtype) if value.dtype.is_floating else value.dtype
                own.first, own.is_sum = start, not loop.axis.size
                own.bytes *= wide.size / value.dtype.size
            elif isinstance(tiling.layout_of(value), int):  # Its tiles, until they are joined.
                own.bytes = min(own.bytes, self._merged.get(value, own.bytes))
                self._new(own.owner, own.bytes).first = start

    def _slices(self, loop: Loop, frame: _Frame) -> None:
        """A tile of rows shares its tensor's buffer as a rule. One along another axis is a copy."""
        for value, layout in frame.tiling.taken_by(loop.nodes):
            if isinstance(layout, int) and value not in frame.held:
                owner = value.node.owner if value.node else BATCH
                frame.held[value] = [self._new(owner, self._extents.bytes(value), frame.share)]


def guards_hold(axis: Axis, tiling: Tiling, extents: Extents) -> bool:
    """If they do not for this batch, the axis has one tile."""
    length = extents.number(axis.length)
    return all(extents.number(each) == length for each in tiling.guards_of(axis))


def share_of(axis: Axis, tiling: Tiling, extents: Extents, setting: Setting) -> float:
    """As the emitter divides it: a longer axis of rows has as many tiles as the batch has."""
    length = extents.number(axis.length)
    if not length or not guards_hold(axis, tiling, extents):
        return 1
    return min(axis.size or max(length // max(setting.rows, 1), 1), length) / length


def runs_in(schedule: Schedule) -> Iterator[list[Any]]:
    """Each loop over tiles and each nest by itself, and the steps between them together."""
    for is_apart, steps in itertools.groupby(
        schedule.steps, lambda step: isinstance(step, Nest) or is_tiled(step)
    ):
        run = list(steps)
        yield from [[step] for step in run] if is_apart else [run]


def nodes_in(steps: Sequence[Any]) -> list[Node]:
    return list(dict.fromkeys(x for step in steps for x in getattr(step, "nodes", [step])))


def is_tiled(step: Any) -> bool:
    return isinstance(step, Loop) and not step.is_small


def _is_cut(value: Value, node: Node, cut: Cut) -> bool:
    sides = (node.inputs, cut.factor.ins), (node.outputs, cut.factor.outs)
    return any(own[i] is value and isinstance(x, int) for own, of in sides for i, x in of.items())


def _distinct(groups: Iterable[Iterable[Buffer]]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for group in groups for buffer in group))


def waves(nodes: Sequence[Node]) -> list[list[Node]]:
    """TensorFlow runs an op once its inputs exist, however much later it was traced."""
    depths: dict[Node, int] = {}
    for node in nodes:
        earlier = [*(value.node for value in node.inputs), *node.after]
        depths[node] = 1 + max((depths.get(each, 0) for each in earlier), default=0)
    in_order = sorted(nodes, key=depths.__getitem__)
    return [list(wave) for _, wave in itertools.groupby(in_order, depths.__getitem__)]
