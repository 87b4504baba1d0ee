"""Finds the cuts that cannot stand together, though each is right by itself."""

from collections.abc import Iterator, Mapping

import tensorflow as tf

from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.rules import partial_sums
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.tiling import Tiling


def runs_on_a_tile(
    body: Graph, tiling: Tiling, ins: Mapping[int, Layout], outs: Mapping[int, Layout]
) -> bool:
    """Whether a body can run from its inputs to its outputs with no other tile's help."""
    for node in body.nodes:
        cut = tiling.cuts.get(node)
        if node.effect > Effect.CHECKS or (cut and not partial_sums.counts_once(node, cut.factor)):
            return False
        for place, value in enumerate(node.inputs):
            if tiling.layout_of(value) not in (None, Combine.SAME) and not tiling.flows(
                node, place
            ):
                return False
    for place, value in enumerate(body.outputs):
        own, wanted = tiling.layout_of(value), outs.get(place)
        if own != wanted and own not in (None, Combine.SAME):
            return False
        is_zero = wanted == Combine.SUM and partial_sums.is_zero(value)
        if wanted not in (own, None) and not (is_zero or _can_be_cut(value, wanted)):
            return False
    is_as_given = all(tiling.layout_of(body.inputs[place]) == x for place, x in ins.items())
    woven = interleaved(body, tiling)
    is_apart = woven.isdisjoint(body.outputs) and not any(_misusing(woven, tiling))
    return is_as_given and is_apart and not any(_cutting_in_vain(tiling))


def offenders(graph: Graph, tiling: Tiling) -> set[Node]:
    """The nodes of the outermost graph that must run whole after all."""
    found, woven = set(_cutting_in_vain(tiling)), interleaved(graph, tiling)
    for value, (_, layout) in tiling.spreads.items():
        is_opaque = value.dtype in (tf.variant, tf.resource) or layout == Combine.PRIVATE
        is_opaque |= isinstance(layout, int) and (value.dims is None or value in woven)
        if is_opaque and is_needed_whole(value, graph, tiling):
            found.add(value.node)
    return found.union(_misusing(woven, tiling))


def is_needed_whole(value: Value, graph: Graph, tiling: Tiling) -> bool:
    return not all(tiling.flows(*user) for user in value.users) or value in graph.outputs


def interleaved(graph: Graph, tiling: Tiling) -> set[Value]:
    """The values whose tiles do not lie side by side in the whole: those within a dilation."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node not in tiling.cuts or node.kind == "BatchToSpaceND":
            continue
        if node.kind == "SpaceToBatchND" or not found.isdisjoint(tiling.flowing_into(node)):
            found.update(x for x in node.outputs if isinstance(tiling.layout_of(x), int))
    return found


def _misusing(woven: set[Value], tiling: Tiling) -> Iterator[Node]:
    """Only a convolution may come between a dilation's two ops, and pair such tiles."""
    for node, cut in tiling.cuts.items():
        given = [node.inputs[i] in woven and tiling.flows(node, i) for i in cut.factor.ins]
        if node.kind == "BatchToSpaceND":
            is_right = (
                all(given) and _blocks_of(node.inputs[0], woven) == node.inputs[1].contents.tolist()
            )
        else:
            is_alike = "Conv" in node.kind or node.kind in (
                "ExpandDims",
                "Reshape",
                "Shape",
                "Squeeze",
            )
            is_right = not any(given) or (all(given) and is_alike)
        if not is_right:
            yield node


def _blocks_of(value: Value, woven: set[Value]) -> list[int]:
    while value.node.kind != "SpaceToBatchND":
        value = next(each for each in value.node.inputs if each in woven)
    return value.node.inputs[1].contents.tolist()


def _can_be_cut(value: Value, layout: Layout | None) -> bool:
    return isinstance(layout, int) and value.dtype != tf.variant and value.dims is not None


def _cutting_in_vain(tiling: Tiling) -> Iterator[Node]:
    """Those that want tiles of an input that comes whole, and is no plain tensor."""
    for node, cut in tiling.cuts.items():
        for place, layout in cut.factor.ins.items():
            value = node.inputs[place]
            if tiling.spreads.get(value) != (cut.axis, layout) and not _can_be_cut(value, layout):
                yield node
