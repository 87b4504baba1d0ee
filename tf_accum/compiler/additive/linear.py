"""The inputs in which an op is linear, so that a factor on them is a factor on its result.

That is how a loss's divisor gets through the backward pass. An op that is missing here only fails
a proof.
"""

from collections.abc import Sequence

from tf_accum.compiler.graph import AFTER, SAVED, SUM_TO, Node
from tf_accum.compiler.rules import lists

DIVISIONS = frozenset({"Div", "DivNoNan", "RealDiv"})
SELECTIONS = frozenset({"Select", "SelectV2"})


def _each(places: Sequence[int], names: str) -> dict[str, Sequence[int]]:
    return dict.fromkeys(names.split(), places)


# Linear in each of these inputs by itself, as a product is.
_SEPARATELY = {
    **_each([0, 1], "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul Mul MulNoNan"),
    **_each([0, 1], "Conv2D Conv3D DepthwiseConv2dNative"),
    **_each([0, 2], "Conv2DBackpropFilter Conv3DBackpropFilterV2"),
    **_each([0, 2], "DepthwiseConv2dNativeBackpropFilter"),
    **_each([1, 2], "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"),
    **_each([0], " ".join(DIVISIONS)),
}

# Linear in these inputs together, as a sum is.
_JOINTLY = {
    **_each([0], f"{AFTER} {SAVED} {SUM_TO} Cast CheckNumerics Conj EnsureShape Identity Neg"),
    **_each([0], "BroadcastTo ExpandDims Reshape Squeeze Tile Transpose Unpack SplitV"),
    **_each([0], "GatherNd GatherV2 MatrixBandPart Pad ReverseSequence ReverseV2 Roll Slice"),
    **_each([0], "BatchToSpaceND DepthToSpace SpaceToBatchND SpaceToDepth StridedSlice"),
    **_each([0], "AvgPool AvgPool3D Cumsum Mean Sum UnsortedSegmentSum"),
    **_each([0], "EluGrad LeakyReluGrad Relu6Grad ReluGrad SeluGrad SoftplusGrad SoftsignGrad"),
    **_each([0], "BiasAddGrad FusedBatchNormGradV3 LRNGrad MirrorPadGrad"),
    **_each([0], "ResizeBicubicGrad ResizeBilinearGrad ResizeNearestNeighborGrad"),
    **_each([1], "AvgPool3DGrad AvgPoolGrad Fill ScatterNd Split"),
    **_each([1], "ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad"),
    **_each([2], "MaxPool3DGrad MaxPoolGrad MaxPoolGradV2"),
    **_each([4], "StridedSliceGrad"),
    **_each([0, 1], "Add AddV2 BiasAdd Sub"),
    **_each([1, 2], " ".join(SELECTIONS)),
    **_each([7, 8, 9], "CudnnRNNBackprop"),
    **_each([8, 9, 10], "CudnnRNNBackpropV3"),
}


def factors_of(node: Node) -> Sequence[int]:
    """The places of the inputs that it multiplies."""
    return [place for place in _SEPARATELY.get(node.kind, ()) if place < len(node.inputs)]


def terms_of(node: Node) -> Sequence[int]:
    """The places of the inputs that it adds up, chooses among, or only moves."""
    if node.kind in ("AddN", "ConcatV2", "Pack"):
        return range(len(node.inputs) - (node.kind == "ConcatV2"))
    if node.kind in lists.SIGNATURES:
        roles = lists.SIGNATURES[node.kind].split(">")[0]
        return [place for place, role in enumerate(roles[: len(node.inputs)]) if role in "Li"]
    return _JOINTLY.get(node.kind, ())
