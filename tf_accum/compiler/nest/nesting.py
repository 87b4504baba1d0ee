"""Gives a nest to each part of a schedule that does not fit even with tiles of one row."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.compiler.graph import SWEEP, Node, Value, ancestors, is_on_demand
from tf_accum.compiler.memory import buffers, liveness
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.profile import Profile
from tf_accum.compiler.nest import extract, timing
from tf_accum.compiler.nest.search import Search
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.findings import Findings
from tf_accum.compiler.schedule.schedule import Loop, Nest, Schedule, inputs_of
from tf_accum.compiler.sweep.planner import works_on_images

# A search goes by estimates. If its schedule takes more, it is asked again, for so much less.
_MOST_ROUNDS = 4
# Of the room. A larger tensor that is the same for all rows, such as a causal mask, is made anew
# for each, where it can be cut or dropped.
_WORTH_SINKING = 1 / 128
# Likewise. A kept tensor with a larger row is passed on in pieces.
_WORTH_PIECES = 1 / 32


class Nested(NamedTuple):
    """A schedule that fits, or that comes nearest.

    Attributes:
        by_rows: The same without its nests.
        extra_time: What its nests are estimated to add, as a part of the step's time without them.
        room: The bytes that it was to fit in.
        peak: Those that it takes, with tiles of one row.
    """

    schedule: Schedule
    by_rows: Schedule
    profile: Profile
    extra_time: float
    room: float
    peak: int

    @property
    def has_sweeps(self) -> bool:
        nodes = (node for nest in self.schedule.all_nests for node in nest.schedule.graph.nodes)
        return any(node.kind == SWEEP for node in nodes)

    def findings(self, first: Schedule, found: Findings) -> Findings:
        """Given those of the `first` schedule of rows, in whose place another may have come."""
        return found if self.by_rows is first else dataclasses.replace(found, held=[], kept=[])


@dataclasses.dataclass
class Nesting:
    """For a schedule of rows, to whose graph `extents` is bound.

    Attributes:
        merged: As `profile_of` takes it.
        shelves: Whether what is kept goes to the shelf.
    """

    schedule: Schedule
    extents: Extents
    setting: Setting
    merged: Mapping[Value, int] | None = None
    shelves: bool = False

    def within(self, room: float) -> Nested:
        self._room = room
        plain = dataclasses.replace(self.schedule, shared_tables=self._shared_tables())
        profile, self._tables = self._profile(plain), plain.shared_tables
        plain.in_pieces = self._in_pieces = self._to_pass_in_pieces()
        runs = list(liveness.runs_in(plain))
        during = [profile.during(run[0], shelves=self.shelves) for run in runs]
        loops = [
            x[0]
            for x, (peak, _) in zip(runs, during, strict=True)
            if self._is_cut(x[0])
            and (peak > room or not plain.in_pieces.isdisjoint([*x[0].kept, *x[0].fetched]))
        ]
        if sunk := self._sunk(loops):
            plain.steps = [step for step in plain.steps if step not in sunk]
            profile, runs = self._profile(plain), list(liveness.runs_in(plain))
        parts: dict[Any, tuple[Nest, Search]] = {}
        for i, run in enumerate(runs):
            peak, lasting = profile.during(run[0], shelves=self.shelves)
            if run[0] in loops:
                parts[run[0]] = self._of_loop(run[0], sunk, room - lasting)
            elif peak > room and not liveness.is_tiled(run[0]):
                parts[run[0]] = self._of_run(run, runs[i + 1 :], sunk, room - lasting)
        return self._searched(plain, runs, parts)

    def _searched(
        self, plain: Schedule, runs: list[Any], parts: dict[Any, tuple[Nest, Search]]
    ) -> Nested:
        rooms = {first: search.room for first, (_, search) in parts.items()}
        nests, extra, due = dict[Any, Nest](), dict[Any, float](), list(parts)
        for _ in range(_MOST_ROUNDS):
            used = {}  # By the nests that are estimated to fit.
            for first in due:
                nest, search = parts[first]
                best = search.best(rooms[first])
                nests[first] = dataclasses.replace(nest, schedule=search.schedule_of(best))
                extra[first] = (best.estimate.seconds - search.plain_seconds) / self._share(first)
                if best.estimate.peak <= rooms[first]:
                    used[first] = best.estimate.used
            schedule = dataclasses.replace(plain, steps=[], nests={})
            for run in runs:
                if liveness.is_tiled(run[0]) and run[0] in nests:
                    schedule.nests[run[0]] = nests[run[0]]
                schedule.steps += (
                    [nests[run[0]]] if run[0] in nests and not liveness.is_tiled(run[0]) else run
                )
            profile, due = self._profile(schedule), []
            for first, taken in used.items():
                step = first if first in schedule.nests else nests[first]
                excess = profile.during(step, shelves=self.shelves)[0] - self._room
                if 0 < excess < rooms[first] / 2:
                    # Less than it has taken, or the search could find the same again.
                    rooms[first] = min(rooms[first], taken) - 1.25 * excess - taken / 64
                    due.append(first)
            if not due:
                break
        seconds = sum(timing.seconds_of(x, self.extents) for x in self.schedule.graph.nodes)
        extra_time = max(sum(extra.values()) / max(seconds, timing.OP_SECONDS), 0)
        peak = profile.peak(shelves=self.shelves).total
        return Nested(schedule, self.schedule, profile, extra_time, self._room, peak)

    def _profile(self, schedule: Schedule) -> Profile:
        return liveness.profile_of(schedule, self.extents, self.setting, self.merged)

    def _share(self, step: Any) -> float:
        if not liveness.is_tiled(step):
            return 1
        return liveness.share_of(step.axis, self.schedule.tiling, self.extents, self.setting)

    def _is_cut(self, step: Any) -> bool:
        """Whether it is a loop whose guards hold for this batch."""
        tiling = self.schedule.tiling
        return liveness.is_tiled(step) and liveness.guards_hold(step.axis, tiling, self.extents)

    def _shared_tables(self) -> frozenset[Any]:
        """An embedding that is also a head's kernel, which TensorFlow would copy for that."""
        handles = (x for x in self.schedule.graph.inputs if x.dtype == tf.resource)
        tables = (x for x in filter(buffers.is_table, handles))
        read = (x for x in tables if any(user.kind == "ReadVariableOp" for user, _ in x.users))
        return frozenset(handle.tensor.ref() for handle in read)

    def _to_pass_in_pieces(self) -> frozenset[Value]:
        """What loops keep for each other, where one row of it would be in a sweep's way."""
        loops, nodes = self.schedule.loops, self.schedule.graph.nodes
        if not (self.shelves and self.setting.may_sweep and any(map(works_on_images, nodes))):
            return frozenset()
        others = {x for loop in loops for x in loop.exits}
        others.update(x for loop in loops if not self._is_cut(loop) for x in loop.kept)
        return frozenset(
            value
            for loop in loops
            for value in loop.kept
            if self.extents.bytes(value) * self._share(loop) > self._room * _WORTH_PIECES
            and all(isinstance(size, int) for size in value.dims[1:])
            and self.schedule.tiling.layout_of(value) == 0
            and dims.follows_from_inputs(value.dims[0])
            and value.dtype not in (tf.string, tf.variant)
            and value not in others
        )

    def _sunk(self, loops: list[Loop]) -> set[Node]:
        """The whole nodes with large results that only those loops need, and need whole."""
        tiling, outputs = self.schedule.tiling, set(self.schedule.graph.outputs)
        others = {x for loop in self.schedule.loops if loop not in loops for x in loop.nodes}
        within, sunk = {node for loop in loops for node in loop.nodes} - others, set[Node]()

        def takes_whole(user: Node, place: int) -> bool:
            cut = tiling.cuts.get(user)
            return user in sunk or (user in within and not (cut and place in cut.factor.ins))

        for node in reversed(self.schedule.graph.nodes):
            is_plain = not (node in tiling.cuts or node.effect or node.bodies or is_on_demand(node))
            is_large = sum(map(self.extents.bytes, node.outputs)) > self._room * _WORTH_SINKING
            is_own = all(takes_whole(*user) for value in node.outputs for user in value.users)
            if (
                is_plain
                and is_large
                and is_own
                and outputs.isdisjoint(node.outputs)
                and node not in within
            ):
                sunk.add(node)
        return sunk

    def _of_loop(self, loop: Loop, sunk: set[Node], room: float) -> tuple[Nest, Search]:
        tiling = self.schedule.tiling
        given = (value.node for node in loop.nodes for value in node.inputs)
        needed = ancestors(given, [node for node in self.schedule.graph.nodes if node in sunk])
        nest = extract.of_loop(loop, tiling, self.extents, self._share(loop), needed)
        extract.pass_in_pieces(nest, self._in_pieces)
        sums = [i for i, x in enumerate(nest.outputs) if tiling.layout_of(x) == Combine.SUM]
        # A row of the batch may be a copy, and the backward pass still needs it at its end.
        pairs = zip(nest.schedule.graph.inputs, nest.inputs, strict=True)
        rows = (own for own, (value, layout) in pairs if isinstance(layout, int) and not value.node)
        return nest, self._search(nest, sums, room - sum(map(self.extents.bytes, rows)))

    def _of_run(
        self, run: list[Any], later: list[Any], sunk: set[Node], room: float
    ) -> tuple[Nest, Search]:
        taken = {*self.schedule.graph.outputs, *(x for node in sunk for x in node.inputs)}
        for step in (step for steps in later for step in steps):
            taken.update(inputs_of(step))
            taken.update(
                self.schedule.tiling.measured_by(step.axis) if isinstance(step, Loop) else ()
            )
        nodes = liveness.nodes_in(run)
        outputs = [
            x for node in nodes if not is_on_demand(node) for x in node.outputs if x in taken
        ]
        nest = extract.of_whole_nodes(nodes, outputs, self.extents)
        return nest, self._search(nest, (), room)

    @functools.cached_property
    def _matches(self) -> list[extremes.Match]:
        """Those whose extremes may come from another part of the step."""
        schedule = self.schedule
        passed = {value for loop in schedule.loops for value in [*loop.exits, *loop.kept]}

        def is_within_a_loop(match: extremes.Match) -> bool:
            nodes = [match.node, *(value.node for value in match.between)]
            return passed.isdisjoint(match.between) and all(
                x in schedule.tiling.cuts for x in nodes
            )

        return [each for each in extremes.matches_in(schedule.graph) if not is_within_a_loop(each)]

    def _search(self, nest: Nest, sums: Any, room: float) -> Search:
        graph, least = nest.schedule.graph, self._room / 64
        own = {each.node.key for each in extremes.matches_in(graph)}
        others = (each for each in self._matches if each.node.key not in own)
        exact = {value.key for each in others for value in each.sources if value.key}
        given = self.extents, self.setting, sums, max(room, least), self.shelves, self._tables
        return Search(graph, *given, exact)
