"""The memory and the time of a sweep, for each grid that it could have.

Small tiles take less memory, but more of each is halo. An inner tile stands for all of them.
"""

import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.memory import buffers, liveness
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest import timing
from tf_accum.compiler.rules.window import Slide, Span, shape_in_numbers
from tf_accum.compiler.sweep.axes import Part
from tf_accum.compiler.sweep.sweep import Sweep, SweepPlan

# Each number of tiles that is tried is about so many times the last.
_STEP = 1.3
# A sweep's table of ranges has a row for each tile.
_MOST_TILES = 1 << 16
# Lines are short in a tile that is cut along a later axis, so the second costs this much time,
# and the third twice as much.
_FOR_A_LATER_AXIS = 0.15
# On a CPU, the first doubling of a tile's memory past the caches costs this much time. Later ones
# count for more, because huge tiles also leave gaps in the heap.
_FOR_A_DOUBLING = 0.05

# For each axis of the grid, and each number of tiles along it: the part that a tile has.
Shares = list[np.ndarray]


class Grids:
    """For one sweep. Its arrays have an entry for each grid.

    Attributes:
        bytes: What the work on a tile takes.
    """

    def __init__(
        self, sweep: Sweep, seconds: Mapping[Node, float], extents: Extents, setting: Setting
    ) -> None:
        self._sweep, self._extents, self._setting = sweep, extents, setting
        self._counts = list(map(_counts_up_to, sweep.units))
        tiles = map(_inner_tiles, sweep.units, self._counts)
        self._ranges = [sweep.ranges(axis, span) for axis, span in enumerate(tiles)]
        self._turns = _products([self._counts])[0]
        # The bytes, the shares, and the first and the last moment of each buffer.
        self._buffers: list[list[Any]] = []
        self._work: list[tuple[float, Shares]] = []
        self._walk(seconds)
        sizes, shares, firsts, lasts = zip(*self._buffers, strict=True)
        moments = np.arange(max(lasts) + 1)[:, None]
        alive = ((np.array(firsts) <= moments) & (moments <= np.array(lasts))) * np.array(sizes)
        self.bytes = (alive @ _products(shares)).max(0) * liveness.DRIFT

    def seconds(self, shelved: Container[Value]) -> np.ndarray:
        sweep, size_of = self._sweep, self._extents.bytes
        reads = [part for part in sweep.reads if part.value in shelved]
        written = [value for value in sweep.results if value in shelved]
        moved = sum(size_of(part.value) * self._read_shares[part] for part in reads)
        return (
            self._computing
            + timing.PIECES_SECONDS * (moved * self._turns + 2 * sum(map(size_of, written))) / 3
            + timing.TURN_SECONDS * self._turns * (len(reads) + len(written))
        )

    def best(self, room: float, shelved: frozenset[Value]) -> SweepPlan:
        """The quickest whose tiles fit. If none does, about the smallest."""
        seconds, allowed = self.seconds(shelved), self._turns <= _MOST_TILES
        least = self.bytes[allowed].min()
        fits = allowed & (self.bytes <= (room if least <= room else 1.05 * least))
        best = int(np.where(fits, seconds, np.inf).argmin())
        places = np.unravel_index(best, list(map(len, self._counts)))
        counts = tuple(int(own[place]) for own, place in zip(self._counts, places, strict=True))
        own = shelved.intersection([*self._sweep.inputs, *self._sweep.results])
        return SweepPlan(self._sweep, counts, own, float(self.bytes[best]), float(seconds[best]))

    @functools.cached_property
    def _read_shares(self) -> dict[Part, np.ndarray]:
        reads = self._sweep.reads
        return dict(zip(reads, _products(list(map(self._needed, reads))), strict=True))

    @functools.cached_property
    def _computing(self) -> np.ndarray:
        seconds, shares = zip(*self._work, strict=True)
        turn = np.array(seconds) @ _products(shares)
        turn += timing.TURN_SECONDS + timing.OP_SECONDS * len(self._work)
        later = [1 + _FOR_A_LATER_AXIS * (own > 1) * i for i, own in enumerate(self._counts)]
        doublings = (
            np.log2(np.maximum(self.bytes / timing.CACHE_BYTES, 1)) * self._setting.is_on_cpu
        )
        return turn * self._turns * _products([later])[0] * (1 + _FOR_A_DOUBLING * doublings**2)

    def _shares(self, part: Part, spans: Sequence[Any]) -> Shares:
        shape = shape_in_numbers(part.value)
        return [
            np.ones(len(counts)) if axis is None else span.length / shape[axis]
            for axis, span, counts in zip(part.axes, spans, self._counts, strict=True)
        ]

    def _needed(self, part: Part) -> Shares:
        return self._shares(part, [each.needed.get(part) for each in self._ranges])

    def _new(self, size: float, shares: Shares, now: int, *, is_copy: bool = False) -> list[Any]:
        self._buffers.append([size, shares, now, now])
        if is_copy:
            self._work.append((2 * timing.BYTE_SECONDS * size, shares))
        return self._buffers[-1]

    def _walk(self, seconds: Mapping[Node, float]) -> None:
        """As `memory.liveness` does: the ops that can run side by side share a moment."""
        sweep, size_of = self._sweep, self._extents.bytes
        held = {
            part: [self._new(size_of(part.value), self._needed(part), 0, is_copy=True)]
            for part in sweep.reads
            if not part.is_whole
        }
        for now, together in enumerate(liveness.waves(list(sweep.cuts)), 1):
            for node in together:
                for buffer in (x for part in sweep.cuts[node].ins for x in held.get(part, ())):
                    buffer[-1] = now
                held |= self._run(node, now, seconds[node], held)
        for value in sweep.results:
            part = sweep.part_of(value)
            shares = self._shares(part, [each.given.get(value) for each in self._ranges])
            for buffer in [*held[part], self._new(size_of(value), shares, now + 1, is_copy=True)]:
                buffer[-1] = now + 1

    def _run(self, node: Node, now: int, seconds: float, held: dict[Part, Any]) -> dict[Part, Any]:
        """Returns the buffers that its outputs keep alive."""
        own, size_of = self._sweep.cuts[node], self._extents.bytes
        spans = [each.of_nodes[node] for each in self._ranges]
        shares = [
            _share(window.outs, x.outs) if window.outs else _share(window.ins, x.ins)
            for window, x in zip(own.windows, spans, strict=True)
        ]
        self._work.append((max(seconds - timing.OP_SECONDS, 0), shares))
        for scratch in buffers.scratch_of(node, self._extents, self._setting):
            self._new(scratch.bytes, shares, now)
        sliced = {
            place: self._new(size_of(own.ins[place].value), each, now, is_copy=True)
            for place, each in self._slices(node)
        }
        found = {}
        for place, part in enumerate(own.outs):
            if buffers.shared_inputs(node, part.value) is not None:
                found[part] = [sliced[0]] if 0 in sliced else held.get(own.ins[0], [])
                continue
            made = [each.outs.get(place) for each in spans]
            found[part] = [self._new(size_of(part.value), self._shares(part, made), now)]
        return found

    def _slices(self, node: Node) -> Iterator[tuple[int, Shares]]:
        """For the inputs of which it takes another range than there is."""
        own = self._sweep.cuts[node]
        for place, part in enumerate(own.ins):
            spans = [each.of_nodes[node].ins.get(place) for each in self._ranges]
            made = (
                each.of_nodes[part.value.node].outs.get(part.value.index)
                if part.value.node in each.of_nodes
                else each.needed.get(part)
                for each in self._ranges
            )
            if any(a and b and not a.is_same(b) for a, b in zip(spans, made, strict=True)):
                yield place, self._shares(part, spans)


def _share(slides: Mapping[int, Slide], spans: Mapping[int, Span]) -> np.ndarray:
    place = next(iter(slides))
    return spans[place].length / slides[place].size


def _counts_up_to(units: int) -> np.ndarray:
    """No more tiles than it takes for each to be as short as it is."""
    counts = np.rint(_STEP ** np.arange(math.ceil(math.log(units, _STEP)) + 1))
    return np.unique(np.ceil(units / np.ceil(units / counts))).astype(int)


def _inner_tiles(units: int, counts: np.ndarray) -> Span:
    lengths = -(-units // counts)
    starts = (units - lengths) // 2
    return Span(starts, starts + lengths)


def _products(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """For each row and each grid, the product of its entries for that grid's axes."""
    found = np.ones([len(rows), 1])
    for column in zip(*rows, strict=True):
        found = (found[:, :, None] * np.array(column)[:, None]).reshape(len(rows), -1)
    return found
