"""A sliding window is a factor along which a tile may need a *halo*: elements of its neighbours.

One fact covers convolutions, poolings, paddings, crops and their gradients. Take some units off
each end of all the op's tensors, and the same op runs on the rest, with the same results except
within a *margin* of a new edge. For a kernel of 3, a stride of 1 and zero padding:

    x      0 1 [2 3 4 5 6] 7      the tile, with a halo of one
    y      0 1 [? 3 4 5 ?] 7      the margins have seen padding in place of 1 and 7, and are dropped

So an op keeps its own padding, which counts only at the real edges. A plain factor is a window with
no margins.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.contents import Unknown
from tf_accum.compiler.rules.factor import REDUCED, Combine, Factor


class Span(NamedTuple):
    """A range of an axis for each of some tiles, as two arrays."""

    start: Any
    stop: Any

    @property
    def length(self) -> Any:
        return self.stop - self.start

    def is_same(self, other: "Span") -> bool:
        return self is other or all(map(np.array_equal, self, other))


def hull(spans: Iterable[Span]) -> Span:
    def around(a: Span, b: Span) -> Span:
        return a if a is b else Span(np.minimum(a.start, b.start), np.maximum(a.stop, b.stop))

    return functools.reduce(around, spans)


class Slide(NamedTuple):
    """A window runs along that `axis` of a tensor, which has `stride` elements for each unit."""

    axis: int
    size: int
    stride: int = 1


class Spans(NamedTuple):
    """What an op takes and makes on some tiles, by the places of its inputs and outputs.

    Attributes:
        sizes: For each input that spells a shape, the number in its entry.
        own: For a sum: the part of the window's `lead` that counts.
    """

    ins: Mapping[int, Span]
    outs: Mapping[int, Span]
    sizes: Mapping[int, Any]
    own: Span | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class SlidingWindow:
    """Inputs and outputs go by their places.

    Attributes:
        sizes: For the inputs that spell shapes. A slide's axis is then an entry.
        margins: The elements of a result that are wrong after a new first edge, and before a new
            last one.
        least: The fewest elements that a tensor may be left with.
        combine: How the tiles' results make the whole one, if there are no `outs` to join.
        lead: For such a window: that of which each element counts in just one tile.
        zeroed: The input that is the `lead`, if a tile needs more of it than counts. The rest is
            then filled with zeros.
    """

    ins: Mapping[int, Slide]
    outs: Mapping[int, Slide]
    sizes: Mapping[int, Slide] = dataclasses.field(default_factory=dict)
    margins: tuple[int, int] = (0, 0)
    least: int = 1
    combine: Combine | None = None
    lead: Slide | None = None
    zeroed: int | None = None

    @functools.cached_property
    def units(self) -> int:
        """The most tiles that there can be."""
        slides = [*self.ins.values(), *self.outs.values()]
        return max(min((each.size - self.least) // each.stride for each in slides), 0) + 1

    @functools.cached_property
    def has_halo(self) -> bool:
        slides = [*self.ins.values(), *self.outs.values()]
        return any(self.margins) or len({x.size // x.stride for x in slides}) > 1

    def spans(self, wanted: Mapping[int, Span]) -> Spans:
        """Given what is wanted of each output; or for a sum, of the `lead` in their place."""
        if self._is_plain:
            span = hull(wanted.values())
            ins, outs = dict.fromkeys(self.ins, span), dict.fromkeys(self.outs, span)
            sizes = dict.fromkeys(self.sizes, span.length) if self.sizes else {}
            return Spans(ins, outs, sizes, span if self.lead else None)
        pairs = [(self.lead or self.outs[place], span) for place, span in wanted.items()]
        (before, after), spare = self.margins, self.units - 1
        # The units that are taken off each end.
        first = np.min([(span.start - before) // x.stride for x, span in pairs], 0)
        last = np.min([(x.size - span.stop - after) // x.stride for x, span in pairs], 0)
        first = np.minimum(np.maximum(first, 0), spare)
        last = np.minimum(np.maximum(last, 0), spare - first)

        def left(slides: Mapping[int, Slide]) -> dict[int, Span]:
            return {i: Span(first * x.stride, x.size - last * x.stride) for i, x in slides.items()}

        sizes = {place: span.length for place, span in left(self.sizes).items()}
        return Spans(left(self.ins), left(self.outs), sizes, pairs[0][1] if self.lead else None)

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Whether it takes just the range that it makes, as most do."""
        slides = [*self.ins.values(), *self.outs.values(), *self.sizes.values()]
        return not any(self.margins) and {x[1:] for x in slides} == {(self.units, 1)}


def window_along(node: Node, factor: Factor) -> SlidingWindow | None:
    """None unless it joins all its results, or reduces all of them."""
    ins: Any = factor.ins
    outs: Any = factor.outs
    combine = next((each for each in outs.values() if each in REDUCED), None)
    joined = {} if set(outs.values()) == {combine} else outs
    if not all(isinstance(axis, int) for axis in [*ins.values(), *joined.values()]):
        return None
    found = [
        {i: (axis, shape_in_numbers(node.inputs[i])[axis]) for i, axis in ins.items()},
        {i: (axis, shape_in_numbers(node.outputs[i])[axis]) for i, axis in joined.items()},
        {i: (entry, entries_of(node.inputs[i])[entry]) for i, entry in factor.sizes.items()},
    ]
    found[2] = {i: (entry, size) for i, (entry, size) in found[2].items() if size != -1}
    units = math.gcd(*(size for side in found for _, size in side.values()))
    if units < 2:
        return None
    slides = [{i: Slide(axis, n, n // units) for i, (axis, n) in x.items()} for x in found]
    lead = Slide(0, units) if combine else None
    return SlidingWindow(slides[0], slides[1], slides[2], combine=combine, lead=lead)


def shape_in_numbers(value: Value) -> list[int]:
    """The rows of a tile of one row count as 1. Any other symbol is `Unknown`."""
    if value.dims is None:
        raise Unknown
    return _numbers(value.dims)


def entries_of(value: Value) -> list[int]:
    """Likewise, for its contents."""
    if value.contents is None:
        raise Unknown
    return _numbers(value.contents.flat)


def _numbers(sizes: Iterable[Any]) -> list[int]:
    found: list[Any] = [size and dims.unless_empty(size) for size in sizes]
    if not all(isinstance(each, int) for each in found):
        raise Unknown
    return found
