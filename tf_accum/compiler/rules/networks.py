"""The factors of convolutions, poolings, image ops, fused norms and cuDNN's recurrent layers.

The axes along which a kernel slides have no plain factor. `rules.sliding` has their windows.
"""

from collections.abc import Sequence
from typing import Any

from tf_accum.compiler.graph import MAX_POOL_GRADIENT, Node
from tf_accum.compiler.rules.factor import Combine, Factor, labelled, rank_of, rule

# Each names the inputs and the output: `x`, the filter `f`, `y`, and `_` for the output's shape.
CONVOLUTIONS = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), "xf>y"),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), "_fy>x"),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"), "x_y>f"),
    "DepthwiseConv2dNativeBackpropInput": "_fy>x",
    "DepthwiseConv2dNativeBackpropFilter": "x_y>f",
}


def _image(node: Node, channel: str) -> str:
    """The labels of a batch of images."""
    space = "..." if "3D" in node.op.type or "Volume" in node.op.type else ".."
    is_first = (node.attr("data_format") or b"").startswith(b"NC")
    return f"n{channel}{space}" if is_first else f"n{space}{channel}"


def space_of(node: Node) -> list[int]:
    """The axes of its images' height and width, and of any depth before them."""
    return [axis for axis, label in enumerate(_image(node, "c")) if label == "."]


@rule(CONVOLUTIONS)
def _convolution(node: Node) -> list[Factor]:
    given, result = CONVOLUTIONS[node.kind].split(">")
    shapes = {k: x.dims for k, x in zip(given + result, node.inputs + node.outputs, strict=True)}
    is_dense = bool(shapes["x"] and shapes["f"]) and "Depthwise" not in node.kind
    is_dense = is_dense and shapes["x"][_image(node, "c").index("c")] == shapes["f"][-2]
    i, o = "io" if is_dense else ".."  # With groups, a channel's place says which it belongs to.
    space = _image(node, "c").count(".")
    terms = {"x": _image(node, i), "y": _image(node, o), "f": "." * space + i + o}
    sizes = {given.index("_"): terms[result]} if "_" in given else {}
    return labelled([terms.get(each) for each in given], [terms[result]], sizes)


@rule("AvgPool AvgPool3D MaxPool MaxPool3D", ins="x")
@rule("MaxPool3DGrad MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad", ins="xxx")
@rule(MAX_POOL_GRADIENT, ins="xx")
@rule("AvgPool3DGrad AvgPoolGrad", ins="_x")
def _pooling(node: Node, ins: str) -> list[Factor]:
    windows = zip(_image(node, "c"), node.attr("ksize"), node.attr("strides"), strict=True)
    term = [label if size == stride == 1 else None for label, size, stride in windows]
    sizes = {0: term} if "_" in ins else {}
    return labelled([term if each == "x" else None for each in ins], [term], sizes)


@rule("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor", ins=["n..c"])
@rule("ResizeNearestNeighborGrad ScaleAndTranslate", ins=["n..c"])
@rule("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", ins=["n..c", "n..c"])
@rule("Conv DepthToSpace Dilation2D ExtractImagePatches ExtractVolumePatches LRN", ins=["n"])
@rule("SpaceToDepth", ins=["n"])
@rule("LRNGrad", ins=["n", "n", "n"])
def _by_image(node: Node, ins: Sequence[str]) -> list[Factor]:
    return labelled(ins, ins[:1]) if node.attr("batch_dims", 1) else []


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(node: Node) -> list[Factor]:
    rank_of(node.inputs[1])
    return labelled(["n..c", "n" * (node.inputs[1].dims[0] != 1)], ["n..c"])


@rule("FusedBatchNormV3")
def _fused_norm(node: Node) -> list[Factor]:
    if node.attr("is_training"):
        return [Factor({0: 0}, {0: 0}, is_separable=False)]
    return [Factor({0: 0}, {0: 0, 5: Combine.PRIVATE})]


@rule("FusedBatchNormGradV3")
def _fused_norm_gradient(node: Node) -> list[Factor]:
    ins: dict[int, Any] = {0: 0, 1: 0, 5: Combine.PRIVATE}
    return [Factor(ins, {0: 0, 1: Combine.SUM, 2: Combine.SUM}, {}, not node.attr("is_training"))]


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def _recurrent(node: Node) -> list[Factor]:
    """Sequences and states have their rows on one axis. Only an LSTM has the second state, `c`."""
    axis, is_lstm = int(node.attr("time_major", True)), node.attr("rnn_mode") == b"lstm"

    def layouts(arguments: Any) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for place, name in enumerate(each.name for each in arguments):
            if "reserve" in name:
                found[place] = Combine.PRIVATE
            elif name in ("sequence_lengths", "params_backprop"):
                found[place] = 0 if name == "sequence_lengths" else Combine.SUM
            elif name != "params" and (is_lstm or "c" not in name.split("_")):
                found[place] = axis
        return found

    definition = node.op.op_def
    unused = dict.fromkeys(range(len(node.outputs)), Combine.SAME)
    return [Factor(layouts(definition.input_arg), unused | layouts(definition.output_arg))]
