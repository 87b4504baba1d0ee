"""The factors of element-wise ops, reductions, products, and ops that work along some axes."""

import string
from collections.abc import Sequence

from tf_accum.compiler.graph import SAVED, SUM_TO, Node
from tf_accum.compiler.rules.factor import (
    Combine,
    Factor,
    axes_in,
    labelled,
    rank_of,
    rule,
    without_broadcasts,
)

_names = str.split

# Any further inputs are settings.
UNARY = _names(
    "Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e "
    "Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh Digamma Elu "
    "EnsureShape Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars Floor "
    "Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg "
    "OnesLike Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Square StaticRegexReplace StringLength StringLower StringStrip "
    "StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Tan Tanh ZerosLike"
)
BROADCASTING = _names(
    "Add AddN AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div "
    "DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual "
    "LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Polygamma Pow RealDiv "
    "RightShift SelectV2 SquaredDifference StringJoin Sub TruncateDiv TruncateMod Xdivy Xlog1py "
    "Xlogy Zeta EluGrad FakeQuantWithMinMaxArgsGradient InvGrad LeakyReluGrad ReciprocalGrad "
    "Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad"
)


@rule([*UNARY, SAVED])
def _unary(node: Node, place: int = 0) -> list[Factor]:
    axes = range(rank_of(node.inputs[place]))
    return labelled([None] * place + [axes], [axes])


rule("LookupTableFindV2", place=1)(_unary)


@rule("Bitcast")
def _bitcast(node: Node) -> list[Factor]:
    axes = range(min(rank_of(node.inputs[0]), rank_of(node.outputs[0])))
    return labelled([axes], [axes])


@rule(BROADCASTING)
def _broadcasting(node: Node) -> list[Factor]:
    ranks = list(map(rank_of, node.inputs))
    if node.attr("incompatible_shape_error") is False:  # Python's `==`, for which misfits differ.
        pairs = zip(*(value.dims[::-1] for value in node.inputs), strict=False)
        if not all(a == b or 1 in (a, b) for a, b in pairs):
            return []
    terms = [range(max(ranks) - rank, max(ranks)) for rank in ranks]
    return labelled(without_broadcasts(node, terms), [range(max(ranks))])


@rule("Select")
def _select(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[1]))
    return labelled([range(rank_of(node.inputs[0])), axes, axes], [axes])


@rule("BiasAdd BiasAddGrad")
def _bias(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    channel = [1 if node.attr("data_format") == b"NCHW" else axes[-1]]
    if node.kind == "BiasAdd":
        return labelled([axes, channel], [axes])
    return labelled([axes], [channel])


@rule("Mean Sum", combine=Combine.SUM)
@rule("Max", combine=Combine.MAX)
@rule("Min", combine=Combine.MIN)
@rule("All", combine=Combine.ALL)
@rule("Any", combine=Combine.ANY)
@rule("ArgMax ArgMin EuclideanNorm Prod", combine=None)
def _reduction(node: Node, combine: Combine | None) -> list[Factor]:
    """A tile's mean is emitted times its share of the whole, so that means add up too."""
    axes, dtype = range(rank_of(node.inputs[0])), node.outputs[0].dtype
    gone, keeps = axes_in(node.inputs[1], len(axes)), node.attr("keep_dims")
    kept = [None if axis in gone else axis for axis in axes if keeps or axis not in gone]
    if combine is None or (node.kind == "Mean" and not dtype.is_floating):
        return labelled([axes], [kept], coupled=gone)
    return labelled([axes], [kept], combine=combine)


@rule("L2Loss")
def _squares(node: Node) -> list[Factor]:
    return labelled([range(rank_of(node.inputs[0]))], [""])


@rule(SUM_TO)
def _sum_to(node: Node) -> list[Factor]:
    axes, result = range(rank_of(node.inputs[0])), node.outputs[0]
    if rank_of(result) > len(axes):
        return []
    pairs = zip(axes[len(axes) - rank_of(result) :], result.dims, strict=True)
    kept = [None if size == 1 else axis for axis, size in pairs]
    return labelled([axes], [kept], {1: kept})


@rule("MatMul", flags=("transpose_a", "transpose_b"))
@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3", flags=("adj_x", "adj_y"))
def _product(node: Node, flags: Sequence[str]) -> list[Factor]:
    left, right = map(node.attr, flags)
    return _einsum(node, f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik")


@rule("Einsum")
def _einsum(node: Node, equation: str = "") -> list[Factor]:
    equation = equation or node.attr("equation").decode()
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    given, wanted = equation.split("->")
    pairs = list(zip(given.split(","), node.inputs, strict=True))
    counts = [rank_of(value) - len(term) + 3 if "..." in term else 0 for term, value in pairs]
    terms = [t.replace("...", spare[:n][::-1]) for (t, _), n in zip(pairs, counts, strict=True)]
    result = wanted.replace("...", spare[: max(counts)][::-1])
    return labelled(without_broadcasts(node, terms), [result])


@rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    return labelled([axes], [axes], coupled=axes_in(node.inputs[-1], len(axes)))


@rule("FFT HSVToRGB IFFT LogSoftmax RGBToHSV Softmax AdjustHue AdjustSaturation", count=1)
@rule("Cholesky FFT2D IFFT2D MatrixBandPart MatrixInverse", count=2)
@rule("AdjustContrastv2", count=3)
def _along_the_last(node: Node, count: int) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    return labelled([axes], [axes], coupled=axes[-count:])


@rule("IRFFT MatrixDiagV3 RFFT TopKV2", count=1)
@rule("IRFFT2D LogMatrixDeterminant MatrixDeterminant MatrixDiagPartV3 Qr RFFT2D", count=2)
def _from_the_last(node: Node, count: int) -> list[Factor]:
    """The last axes of the results are other than the input's."""
    is_banded = node.kind == "MatrixDiagV3" and rank_of(node.inputs[1]) > 0
    axes = range(rank_of(node.inputs[0]) - count - is_banded)
    return labelled([axes], [axes] * len(node.outputs))


@rule("MatrixSolve MatrixTriangularSolve")
def _solve(node: Node) -> list[Factor]:
    ranks = list(map(rank_of, node.inputs))
    terms = [[*range(max(ranks) - rank, max(ranks) - 2), None, None] for rank in ranks]
    return labelled(without_broadcasts(node, terms), [range(max(ranks) - 2)])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> list[Factor]:
    return labelled(without_broadcasts(node, ["nc", "nc"]), ["n", "nc"], coupled="c")


@rule("SparseSoftmaxCrossEntropyWithLogits", ins=("nc", "n"), outs=("n", "nc"))
@rule("InTopKV2", ins=("nc", "n"), outs=("n",))
@rule("LowerBound UpperBound", ins=("nc", "nv"), outs=("nv",))
def _by_rows(node: Node, ins: Sequence[str], outs: Sequence[str]) -> list[Factor]:
    return labelled(ins, outs, coupled="c")


@rule("RandomShuffle StatelessShuffle")
def _shuffle(node: Node) -> list[Factor]:
    axes = range(rank_of(node.inputs[0]))
    return labelled([axes], [axes], coupled=axes)
