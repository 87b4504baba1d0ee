"""A sweep is a loop over a grid of an image's tiles. This works out what each tile computes.

The tiles share out each result. From there, each op asks those before it for what its window needs.
So the halo grows towards the inputs, and the tiles compute it each for itself.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_accum.compiler.graph import Node, Value, is_on_demand
from tf_accum.compiler.rules.window import Span, Spans, hull
from tf_accum.compiler.sweep.axes import GridCut, Part


class Ranges(NamedTuple):
    """Along one axis of the grid, for some tiles.

    Attributes:
        of_nodes: What each takes and makes.
        needed: What is used of each part. That is all that is read, and may be less than is made.
        given: The tiles' own shares of the results that are joined.
    """

    of_nodes: dict[Node, Spans]
    needed: dict[Part, Span]
    given: dict[Value, Span]


@dataclasses.dataclass(eq=False)
class Sweep:
    """Its nodes have the same labels, each of which is an axis of the grid.

    Attributes:
        cuts: For each node, in the order in which they run.
        results: The values that it joins or sums.
    """

    cuts: Mapping[Node, GridCut]
    results: list[Value]

    @functools.cached_property
    def reads(self) -> list[Part]:
        """What its nodes take from outside. A shape that changes with the tile is not among it."""
        made = {part for own in self.cuts.values() for part in own.outs}
        return list(
            dict.fromkeys(
                part
                for own in self.cuts.values()
                for place, part in enumerate(own.ins)
                if part not in made and not any(place in each.sizes for each in own.windows)
            )
        )

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(x.value for x in self.reads if not is_on_demand(x.value.node)))

    @functools.cached_property
    def units(self) -> list[int]:
        """For each axis of the grid, the most tiles."""
        by_axis = zip(*(own.windows for own in self.cuts.values()), strict=True)
        return [min(window.units for window in windows) for windows in by_axis]

    def part_of(self, result: Value) -> Part:
        return self.cuts[result.node].outs[result.index]

    def ranges(self, axis: int, tiles: Span) -> Ranges:
        """For tiles that have those of the axis's `units`."""
        asked, found = collections.defaultdict[Part, list[Span]](list), Ranges({}, {}, {})

        @functools.cache
        def share_of(size: int) -> Span:
            return Span(*(edge * size // self.units[axis] for edge in tiles))

        for value in self.results:
            if slide := self.cuts[value.node].windows[axis].outs.get(value.index):
                found.given[value] = share_of(slide.size)
                asked[self.part_of(value)].append(found.given[value])
        for node, own in reversed(list(self.cuts.items())):
            window = own.windows[axis]
            wanted = {i: hull(asked.pop(x)) for i, x in enumerate(own.outs) if x in asked}
            found.needed.update((own.outs[i], span) for i, span in wanted.items())
            spans = window.spans({0: share_of(window.lead.size)} if window.lead else wanted)
            found.of_nodes[node] = spans
            for place in spans.ins:
                asked[own.ins[place]].append(counted(spans, place, window.zeroed))
        found.needed.update((part, hull(spans)) for part, spans in asked.items())
        return found


def counted(spans: Spans, place: int, zeroed: int | None) -> Any:
    """What an op needs of an input, beside the zeros that it adds itself."""
    return spans.own if place == zeroed else spans.ins[place]


def even_tiles(units: int, count: int) -> Span:
    edges = np.arange(count + 1) * units // count
    return Span(edges[:-1], edges[1:])


class SweepPlan(NamedTuple):
    """The payload of a `SWEEP` node, whose inputs and outputs stand for the sweep's own.

    Attributes:
        counts: Of tiles, along each axis of the grid.
        shelved: The inputs and results that lie on the shelf. The node has their receipts.
        bytes: What the work on a tile takes.
        seconds: The estimate for all tiles.
    """

    sweep: Sweep
    counts: tuple[int, ...]
    shelved: frozenset[Value]
    bytes: float
    seconds: float

    def __str__(self) -> str:
        kinds = " ".join(node.kind for node in self.sweep.cuts)
        lines = [f"sweep over {' by '.join(map(str, self.counts))} tiles: {kinds}"]
        cut = [part.value for part in self.sweep.reads if not part.is_whole]
        for verb, values in ("reads", cut), ("gives", self.sweep.results):
            named = [f"{x}{' (shelved)' * (x in self.shelved)}" for x in values]
            lines += [f"  {verb} {', '.join(named)}"] * bool(named)
        return "\n".join(lines)
