"""Follows an image's axes from its convolutions through the rest of the graph.

An axis goes by a *label*: 0 for the first of an image's, such as its height. Each op that works on
a large tensor gets a window for each label along which it can be cut.
"""

import collections
import dataclasses
from collections.abc import Container, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_accum.compiler.emit.ops import ON_TILES
from tf_accum.compiler.graph import LOAD, MOMENTS, STORE, Graph, Node, Value
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.rules import movement, sliding
from tf_accum.compiler.rules.contents import Unknown
from tf_accum.compiler.rules.window import (
    Slide,
    SlidingWindow,
    entries_of,
    shape_in_numbers,
    window_along,
)
from tf_accum.compiler.schedule.propagation import PossibleCuts

# Those that need more than smaller inputs, and get that in a sweep.
_PROVIDED_FOR = frozenset({"Mean", MOMENTS, "Squeeze", *movement.DRAWS})
_MOST_AXES = 3


class Part(NamedTuple):
    """A value as tiles have it: with the axis that is cut for each label of theirs, or None."""

    value: Value
    axes: tuple[int | None, ...]

    @property
    def is_whole(self) -> bool:
        return all(axis is None for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class GridCut:
    """How one node is cut. It has a window for each of its labels."""

    labels: tuple[int, ...]
    windows: tuple[SlidingWindow, ...]
    ins: list[Part]
    outs: list[Part]

    @classmethod
    def of(cls, node: Node, by_label: dict[int, SlidingWindow]) -> "GridCut":
        labels = tuple(sorted(by_label))
        windows = tuple(by_label[each] for each in labels)

        def parts(values: list[Value], sides: list) -> list[Part]:
            return [
                Part(value, tuple(side[i].axis if i in side else None for side in sides))
                for i, value in enumerate(values)
            ]

        ins, outs = [x.ins for x in windows], [x.outs for x in windows]
        return cls(labels, windows, parts(node.inputs, ins), parts(node.outputs, outs))

    @property
    def reduces(self) -> bool:
        return self.windows[0].combine is not None


def follow_axes(
    graph: Graph, extents: Extents, possible: PossibleCuts, small: float, pinned: Container[Node]
) -> dict[Node, GridCut]:
    """For the nodes that can be cut, in their order.

    Args:
        small: A node is not worth cutting if none of its tensors has more bytes than this.
        pinned: The nodes that must run whole.
    """
    options = {
        node: _windows_for(node, possible)
        for node in graph.nodes
        if node not in pinned and any(extents.bytes(x) > small for x in node.inputs + node.outputs)
    }
    chosen = collections.defaultdict[Node, dict[int, SlidingWindow]](dict)
    for seed, window in _seeds(graph, options):
        if _is_apart(window, own := chosen[seed]) and len(own) < _MOST_AXES:
            _spread(min(set(range(len(own) + 1)) - set(own)), seed, window, options, chosen)
    found: dict[Node, GridCut] = {}
    for node in filter(chosen.get, graph.nodes):
        found[node] = GridCut.of(node, _together(node, chosen[node], found))
    return found


def _seeds(
    graph: Graph, options: dict[Node, list[SlidingWindow]]
) -> Iterator[tuple[Node, SlidingWindow]]:
    """A loop between two norms may have no convolution. Its images then come or go in pieces."""
    for node in (each for each in options if sliding.is_of_images(each)):
        yield from ((node, window) for window in options[node][: len(sliding.windows_of(node))])
    for node in (each for each in graph.nodes if each.kind in (LOAD, STORE)):
        (image,) = node.outputs if node.kind == LOAD else node.inputs
        for other, side, place in _ends_of(image):
            for window in options.get(other, ()):
                slide = getattr(window, side).get(place)
                if slide and slide.axis in range(1, len(image.dims) - 1)[:_MOST_AXES]:
                    yield other, window


def _windows_for(node: Node, possible: PossibleCuts) -> list[SlidingWindow]:
    """Those that slide come first."""
    is_special = node.kind in ON_TILES or node.origin
    if node.effect or node.bodies or (is_special and node.kind not in _PROVIDED_FOR):
        return []
    if any(x.dtype in (tf.resource, tf.string, tf.variant) for x in node.inputs + node.outputs):
        return []
    # Between these two, the tiles of the first axis would be interleaved.
    factors = [] if node.kind in ("BatchToSpaceND", "SpaceToBatchND") else possible.factors(node)
    try:
        if any(0 in shape_in_numbers(value) for value in node.inputs + node.outputs):
            return []
        plain = [window_along(node, each) for each in factors if possible.allows(node, each)]
        found = [*sliding.windows_of(node), *filter(None, plain)]
        for place in {place for window in found for place in window.sizes}:
            entries_of(node.inputs[place])
    except Unknown:
        return []
    return found


def _spread(
    label: int,
    seed: Node,
    window: SlidingWindow,
    options: dict[Node, list[SlidingWindow]],
    chosen: dict[Node, dict[int, SlidingWindow]],
) -> None:
    """Each node that is reached takes the window that runs along the same axis of a tensor."""
    chosen[seed][label], pending = window, collections.deque([seed])
    while pending:
        for other, side, place, slide in _neighbours(
            node := pending.popleft(), chosen[node][label]
        ):
            if other not in options or label in chosen[other]:
                continue
            for each in options[other]:
                own = getattr(each, side).get(place)
                if own and own.axis == slide.axis and _is_apart(each, chosen[other]):
                    chosen[other][label] = each
                    pending.append(other)
                    break


def _neighbours(node: Node, window: SlidingWindow) -> Iterator[tuple[Node, str, int, Slide]]:
    """The nodes that make or take a tensor which is cut, with its side and its place there."""
    for values, slides in (node.inputs, window.ins), (node.outputs, window.outs):
        for place, slide in slides.items():
            yield from ((*end, slide) for end in _ends_of(values[place]))


def _ends_of(value: Value) -> list[tuple[Node, str, int]]:
    return [(value.node, "outs", value.index), *((user, "ins", i) for user, i in value.users)]


def _is_apart(window: SlidingWindow, others: dict[int, SlidingWindow]) -> bool:
    def axes(own: SlidingWindow) -> set[tuple[bool, int, int]]:
        sides = (True, own.ins), (False, own.outs)
        return {(is_in, place, x.axis) for is_in, slides in sides for place, x in slides.items()}

    return all(axes(window).isdisjoint(axes(each)) for each in others.values())


def _together(
    node: Node, windows: dict[int, SlidingWindow], found: dict[Node, GridCut]
) -> dict[int, SlidingWindow]:
    """Those of a node's windows along which it is to be cut at once."""
    if node.kind in movement.DRAWS:  # Philox gives only neighbouring elements.
        return dict([min(windows.items(), key=lambda each: each[1].outs[0].axis)])
    if joining := {label: x for label, x in windows.items() if not x.combine}:
        windows = joining
    # Cheap ops stay with the few labels of those before them. So a mask is held, and not its draw.
    cut = [node.inputs[place].node for window in windows.values() for place in window.ins]
    if sliding.is_of_images(node) or not cut or not all(x in found for x in cut):
        return windows
    given = {label for each in cut for label in found[each].labels}
    return {label: x for label, x in windows.items() if label in given} or windows
