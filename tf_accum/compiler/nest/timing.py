"""Rough times, by which schedules are compared. They are those of one CPU core, in seconds."""

import math
import re

from tf_accum.compiler.graph import LOAD, STORE, SWEEP, WHILE, Node
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.propagation import sizes_along

# For an op, and for a loop's turn.
OP_SECONDS, TURN_SECONDS = 1e-5, 1e-4
# For a byte that an op reads or writes, and for one that goes to the shelf and back.
BYTE_SECONDS, SHELF_SECONDS = 5e-11, 4e-9
# For one that goes there in a tile, which is still in the caches.
PIECES_SECONDS = 1.5e-9
# A tensor of at least the first takes the second times as long for each byte.
CACHE_BYTES, _UNCACHED = 32 << 20, 1.6
_MULTIPLY_ADD_SECONDS, _DRAW_SECONDS = 2e-11, 3e-9
# How many times as long as reading and writing their tensors some ops take.
_SLOW, _SLOWER = 2, 4
_TRANSCENDENTAL = re.compile("Softmax|Exp$|Erf|Tanh$|Sigmoid$|Log$|Pow|Transpose")
_PRODUCT = re.compile("MatMul|Einsum")


def seconds_of(node: Node, extents: Extents, *, is_tiled: bool = False) -> float:
    """If it `is_tiled`, for all tiles together."""
    if node.kind == SWEEP:
        return node.payload.seconds
    if node.kind in (LOAD, STORE):
        return SHELF_SECONDS / 2 * sum(map(extents.bytes, [*node.inputs, *node.outputs]))
    if node.bodies:
        own = max(sum(seconds_of(x, extents) for x in body.nodes) for body in node.bodies)
        share = node.origin.share if node.origin else 1
        return own * share * (extents.turns(node) if node.kind == WHILE else 1)
    if all(buffers.shared_inputs(node, value) is not None for value in node.outputs):
        return 0
    sizes = map(extents.bytes, [*node.inputs, *node.outputs])
    moving = BYTE_SECONDS * sum(n if is_tiled or n < CACHE_BYTES else _UNCACHED * n for n in sizes)
    if "Random" in node.kind:
        return OP_SECONDS + _DRAW_SECONDS * math.prod(extents.shape(node.outputs[0]))
    if count := _multiply_adds(node, extents):
        return OP_SECONDS + moving + _MULTIPLY_ADD_SECONDS * count
    slowness = _SLOWER if is_costly(node) else _SLOW if _TRANSCENDENTAL.search(node.kind) else 1
    return OP_SECONDS + slowness * moving


def _multiply_adds(node: Node, extents: Extents) -> float:
    if _PRODUCT.search(node.kind):
        sizes = (next(iter(sizes_along(node, factor)), 1) for factor in factors_of(node))
        return math.prod(map(extents.number, sizes))
    if "Conv" in node.kind and len(node.inputs) > 1:
        kernel = extents.shape(node.outputs[0] if "Filter" in node.kind else node.inputs[1])
        images = extents.shape(node.inputs[-1] if "Backprop" in node.kind else node.outputs[0])
        return math.prod(images) * math.prod(kernel[: -2 if "Depthwise" in node.kind else -1])
    return 0
