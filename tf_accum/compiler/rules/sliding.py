"""The windows of convolutions, poolings, paddings, crops and resizing, and of their gradients."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tf_accum.compiler.graph import MAX_POOL_GRADIENT, RESAMPLE, Node
from tf_accum.compiler.rules.contents import Unknown, index_of
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.rules.networks import CONVOLUTIONS, space_of
from tf_accum.compiler.rules.resampling import RESIZING, Band
from tf_accum.compiler.rules.window import Slide, SlidingWindow, entries_of, shape_in_numbers

WINDOWS: dict[str, Callable[[Node], Iterable[SlidingWindow]]] = {}
_OF_IMAGES: set[str] = set()
# With their inputs and outputs, named as a convolution's are.
_WITH_A_KERNEL = CONVOLUTIONS | {
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"), "x>y"),
    **dict.fromkeys(("AvgPool3DGrad", "AvgPoolGrad"), "_y>x"),
    MAX_POOL_GRADIENT: "xy>x",
}


def windows_of(node: Node) -> list[SlidingWindow]:
    """Those along the axes for which it has no plain factor, in their order."""
    try:
        found = list(WINDOWS[node.kind](node)) if node.kind in WINDOWS else []
    except Unknown:
        return []
    return [each for each in found if each.units > 1]


def is_of_images(node: Node) -> bool:
    """Whether it shows which axes are an image's. A crop or a padding may be of any."""
    return node.kind in _OF_IMAGES or node.op.type in RESIZING


def _rule(names: str, *, shows_images: bool = False) -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        WINDOWS.update(dict.fromkeys(names.split(), fn))
        _OF_IMAGES.update(names.split() if shows_images else ())
        return fn

    return register


_of_images = functools.partial(_rule, shows_images=True)


@_of_images(" ".join(_WITH_A_KERNEL))
def _kernel(node: Node) -> Iterator[SlidingWindow]:
    given, result = _WITH_A_KERNEL[node.kind].split(">")
    values = zip(given + result, node.inputs + node.outputs, strict=True)
    shapes = {name: shape_in_numbers(value) for name, value in values}
    for i, axis in enumerate(space_of(node)):
        stride, sizes = node.attr("strides")[axis], (shapes["x"][axis], shapes["y"][axis])
        taps = shapes["f"][i] if "f" in shapes else node.attr("ksize")[axis]
        reach = (taps - 1) * (node.attr("dilations") or [1] * 5)[axis] + 1
        slides = {"x": Slide(axis, sizes[0], stride), "y": Slide(axis, sizes[1])}
        ins = {place: slides[name] for place, name in enumerate(given) if name in slides}
        covered = (sizes[1] - 1) * stride + reach
        before = _padding_before(node, axis, covered - sizes[0])
        # The elements of `y` at each end whose kernel lies on padding.
        padded = math.ceil(before / stride), math.ceil(max(covered - before - sizes[0], 0) / stride)
        if result == "y":
            yield SlidingWindow(ins, {0: slides["y"]}, margins=padded)
        elif result == "f":
            yield SlidingWindow(
                ins, {}, margins=padded, combine=Combine.SUM, lead=slides["y"], zeroed=2
            )
        else:
            # An element of `x` is wrong if one of `y` that it goes into has been cut off. A pooling
            # also misjudges those that seem to lie on padding.
            first, last = (0, 0) if "f" in shapes else padded
            front = (first - 1) * stride + reach - before
            back = sizes[0] - ((sizes[1] - last) * stride - before)
            spelled = _spelling(node, 0, slides["x"]) if "_" in given else {}
            yield SlidingWindow(ins, {0: slides["x"]}, spelled, (max(front, 0), max(back, 0)))


def _padding_before(node: Node, axis: int, lacking: int) -> int:
    if node.attr("padding") == b"EXPLICIT":
        return node.attr("explicit_paddings")[2 * axis]
    return max(lacking, 0) // 2 if node.attr("padding") == b"SAME" else 0


def _spelling(node: Node, place: int, slide: Slide) -> dict[int, Slide]:
    """For an input that has the size of that slide at its axis."""
    if entries_of(node.inputs[place])[slide.axis : slide.axis + 1] != [slide.size]:
        raise Unknown
    return {place: slide}


def _between(
    node: Node, axis: int, strides: tuple[int, int], place: int = 0, **rest: Any
) -> SlidingWindow:
    """For an op with one image, at that place, and one result."""
    given, result = (shape_in_numbers(x)[axis] for x in (node.inputs[place], node.outputs[0]))
    ins, outs = {place: Slide(axis, given, strides[0])}, {0: Slide(axis, result, strides[1])}
    return SlidingWindow(ins, outs, **rest)


def _pairs(node: Node, place: int) -> list[tuple[int, int]]:
    entries = entries_of(node.inputs[place])
    return list(zip(entries[::2], entries[1::2], strict=True))


@_rule("MirrorPad MirrorPadGrad Pad PadV2")
def _pad(node: Node) -> Iterator[SlidingWindow]:
    """A mirror needs more elements than it adds, and its gradient adds to as many."""
    for axis, ends in enumerate(_pairs(node, 1)):
        if any(ends):
            least = max(ends) + 1 if "Mirror" in node.kind else 1
            margins = (ends[0] + 1, ends[1] + 1) if node.kind == "MirrorPadGrad" else ends
            yield _between(node, axis, (1, 1), margins=margins, least=least)


@_rule("Slice")
def _slice(node: Node) -> Iterator[SlidingWindow]:
    shapes = zip(*map(shape_in_numbers, (node.inputs[0], node.outputs[0])), strict=True)
    for axis, ((given, result), size) in enumerate(
        zip(shapes, entries_of(node.inputs[2]), strict=True)
    ):
        if result < given:
            yield _between(node, axis, (1, 1), sizes={} if size < 0 else {2: Slide(axis, size)})


@_rule("StridedSlice StridedSliceGrad")
def _strided_slice(node: Node) -> Iterator[SlidingWindow]:
    """An end that counts from the front has to move with the tile's own."""
    is_gradient, index = node.kind == "StridedSliceGrad", index_of(node)
    images = node.inputs[4 * is_gradient], node.outputs[0]
    narrow, wide = map(shape_in_numbers, images if is_gradient else images[::-1])
    spare = len(wide) - sum(entry is not None and entry is not ... for entry in index)
    axis = other = 0
    for place, entry in enumerate(index):
        if _is_forward(entry) and narrow[other] < wide[axis]:
            start, stride = entry.start or 0, entry.step
            taken, whole = Slide(other, narrow[other]), Slide(axis, wide[axis], stride)
            stop = entries_of(node.inputs[2])[place]
            ends = {2: Slide(place, stop, stride)} if entry.stop is not None and stop > 0 else {}
            if is_gradient:
                margins = start, max(wide[axis] - start - narrow[other] * stride, 0)
                yield SlidingWindow(
                    {4: taken}, {0: whole}, ends | _spelling(node, 0, whole), margins
                )
            else:
                yield SlidingWindow({0: whole}, {0: taken}, ends)
        axis += spare if entry is ... else entry is not None
        other += spare if entry is ... else entry is None or isinstance(entry, slice)


def _is_forward(entry: Any) -> bool:
    """Whether it is a slice that starts at a known place from the front, and goes on from there."""
    if not isinstance(entry, slice):
        return False
    start, step = entry.start or 0, entry.step
    return isinstance(start, int) and isinstance(step, int) and start >= 0 and step > 0


@_rule("BatchToSpaceND SpaceToBatchND")
def _dilation(node: Node) -> Iterator[SlidingWindow]:
    """TensorFlow puts the two around a convolution to dilate it."""
    blocks = zip(entries_of(node.inputs[1]), _pairs(node, 2), strict=True)
    for axis, (block, ends) in enumerate(blocks, 1):
        if node.kind == "BatchToSpaceND":
            yield _between(node, axis, (1, block))
        else:
            margins = tuple(math.ceil(each / block) for each in ends)
            yield _between(node, axis, (block, 1), margins=margins)


@_of_images("DepthToSpace SpaceToDepth")
def _blocks(node: Node) -> Iterator[SlidingWindow]:
    block = node.attr("block_size")
    for axis in space_of(node):
        yield _between(node, axis, (1, block) if node.kind == "DepthToSpace" else (block, 1))


@_of_images("LRN LRNGrad")
def _by_pixel(node: Node) -> Iterator[SlidingWindow]:
    for axis in space_of(node):
        slide = Slide(axis, shape_in_numbers(node.outputs[0])[axis])
        yield SlidingWindow(dict.fromkeys(range(len(node.inputs)), slide), {0: slide})


@_rule(RESAMPLE)
def _resample(node: Node) -> Iterator[SlidingWindow]:
    window = _between(node, node.payload.axis, (1, 1))
    yield Band(window.ins, window.outs, taps=node.payload)
