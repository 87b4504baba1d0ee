"""For each type of op that can keep rows apart: when it does, and where they are in its outputs.

A rule raises `NotShown`, or `Mixes` if it knows better. An op with no rule gets the whole batch.
"""

import functools
import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tf_accum.rowwise import draws, sizes
from tf_accum.rowwise.marks import Count, Mixes, NotShown, Pooling, Pools, Rows, Sums
from tf_accum.rowwise.site import Site

Rule = Callable[[Site], Rows | list[Rows | None]]
_names = str.split
_RULES: dict[str, Any] = {}
ELEMENTWISE = _names(
    "Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e "
    "Bitcast Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh Digamma "
    "Elu EnsureShape Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars "
    "Floor Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot "
    "Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid "
    "Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StaticRegexReplace StopGradient "
    "StringLength StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong "
    "StringToNumber StringUpper Tan Tanh ZerosLike"
)
BROADCASTING = _names(
    "Add AddN AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div "
    "DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual "
    "LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Polygamma Pow RealDiv "
    "RightShift SelectV2 SquaredDifference StringJoin Sub TruncateDiv TruncateMod Xdivy Xlog1py "
    "Xlogy Zeta "
    # The gradients of activations, which a tape within a layer or a custom gradient may use.
    "EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad "
    "SqrtGrad TanhGrad"
)


def follow(site: Site) -> list[Rows | None]:
    """The rows of each output. None is for one that has none."""
    if site.op.type not in _RULES:
        raise NotShown
    found = _RULES[site.op.type](site)
    site.check_all_asked()
    found = [found] * len(site.op.outputs) if isinstance(found, Rows) else found
    for output, rows in zip(site.op.outputs, found, strict=True):
        # Code may have taken a fixed number of rows into its constants.
        if rows and output.shape.rank is not None and output.shape[rows.axis] is not None:
            raise NotShown
    return found


def _rule(names: str | Iterable[str], **options: Any) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        listed = names.split() if isinstance(names, str) else names
        _RULES.update(dict.fromkeys(listed, functools.partial(rule, **options)))
        return rule

    return register


def _agreed(found: Iterable[Rows]) -> Rows:
    found = list(found)
    if not found:
        raise NotShown
    if len({each.axis for each in found}) > 1:
        raise Mixes
    return max(found, key=lambda each: each.length.is_exact)


def _apart(site: Site, axes: Iterable[int]) -> Rows:
    """For an op that works along `axes` of its first input."""
    rows = site.own_rows()
    if rows.axis in axes:
        raise Mixes
    return rows


def _without(rows: Rows, axes: Iterable[int]) -> Rows:
    return rows._replace(axis=rows.axis - sum(each < rows.axis for each in axes))


def _with_new(rows: Rows, axis: int) -> Rows:
    return rows._replace(axis=rows.axis + (axis <= rows.axis))


def _counted(shape: Sequence[Any]) -> Rows:
    """Those of a tensor of that shape."""
    found = [Rows(axis, size) for axis, size in enumerate(shape) if isinstance(size, Count)]
    if len(found) != 1:
        raise NotShown
    return found[0]


@_rule(ELEMENTWISE)
def _elementwise(site: Site, place: int = 0) -> Rows:
    return site.own_rows(place)


_rule("LookupTableFindV2", place=1)(_elementwise)


@_rule("IdentityN")
def _copies(site: Site) -> list[Rows | None]:
    return [site.rows(i) for i in range(site.count)]


@_rule(BROADCASTING)
def _broadcasting(site: Site) -> Rows:
    rank = site.output_rank()
    found = {i: rows for i in range(site.count) if (rows := site.rows(i))}
    rows = _agreed(own._replace(axis=own.axis + rank - site.rank(i)) for i, own in found.items())
    for i in set(range(site.count)) - set(found):
        if ([1] * rank + site.shape(i))[rows.axis - rank] != 1:
            raise NotShown
    return rows


@_rule("Select")
def _select(site: Site) -> Rows:
    if site.rank(0) == 1 and site.output_rank() > 1:
        return _rows_first(site, places=(0, 1, 2))
    return _broadcasting(site)


@_rule("BiasAdd")
def _bias(site: Site) -> Rows:
    return _apart(site, [1 if site.attr("data_format") == b"NCHW" else site.rank() - 1])


@_rule(
    "AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace "
    "DepthwiseConv2dNative Dilation2D ExtractImagePatches ExtractVolumePatches LRN MaxPool "
    "MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor "
    "ScaleAndTranslate SpaceToDepth"
)
def _rows_first(site: Site, places: Sequence[int] = (0,)) -> Rows:
    found = [site.own_rows(i) for i in places]
    windows = [each.name for each in site.op.op_def.attr if each.name == "ksize"]
    if any(each.axis for each in found) or any(site.attr(name)[0] != 1 for name in windows):
        raise NotShown
    return _agreed(found)


_rule(
    "InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits LowerBound "
    "UpperBound",
    places=(0, 1),
)(_rows_first)


@_rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(site: Site) -> Rows:
    return _rows_first(site, (0,) if site.shape(1)[0] == 1 else (0, 1))


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(site: Site) -> Rows:
    return _agreed([_rows_first(site, [2]), _counted(site.sizes(0))])


@_rule("FusedBatchNormV3")
def _fused_norm(site: Site) -> list[Rows | None]:
    # A layer norm reshapes its rows into the channels, which no rule follows.
    if site.attr("is_training"):
        raise Mixes if site.own_rows().axis == 0 else NotShown
    return [_rows_first(site), *[None] * (len(site.op.outputs) - 1)]


@_rule("FFT HSVToRGB IFFT IRFFT LogSoftmax MatrixDiagV3 RFFT RGBToHSV Softmax TopKV2")
def _along_the_last(site: Site, axes: int = 1) -> Rows:
    return _apart(site, range(site.rank() - axes, site.rank()))


_rule(
    "Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant "
    "MatrixDiagPartV3 MatrixInverse Qr RFFT2D",
    axes=2,
)(_along_the_last)


@_rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(site: Site) -> Rows:
    return _apart(site, site.axes(-1, site.rank()))


@_rule("RandomShuffle StatelessShuffle")
def _shuffle(site: Site) -> Rows:
    _apart(site, [0])
    raise NotShown


@_rule("All Any ArgMax ArgMin EuclideanNorm L2Loss Max Mean Min Prod Sum")
def _reduction(site: Site) -> Rows:
    rows, rank = site.own_rows(), site.rank()
    if site.output_rank() == 0 or rows.axis in (axes := site.axes(1, rank)):
        if site.op.type == "Mean" and site.op.outputs[0].dtype.is_floating:
            raise Sums(Pooling.MEAN)
        raise Sums(Pooling.SUM) if site.op.type in ("L2Loss", "Sum") else Pools
    return rows if site.output_rank() == rank else _without(rows, axes)


@_rule("MatMul", flags=("transpose_a", "transpose_b"))
@_rule("BatchMatMul BatchMatMulV2 BatchMatMulV3", flags=("adj_x", "adj_y"))
def _product(site: Site, flags: Sequence[str]) -> Rows:
    left, right = map(site.attr, flags)
    return _einsum(site, f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik")


@_rule("Einsum")
def _einsum(site: Site, equation: str = "") -> Rows:
    equation = equation or site.attr("equation").decode()
    spare = [letter for letter in string.ascii_letters if letter not in equation]

    def spelled(term: str, rank: int) -> str:
        return term.replace("...", "".join(spare[: rank - len(term) + 3][::-1]))

    given, wanted = equation.split("->")
    terms = [spelled(term, site.rank(i)) for i, term in enumerate(given.split(","))]
    found = {i: rows for i in range(site.count) if (rows := site.rows(i))}
    letter, length = _agreed(Rows(terms[i][own.axis], own.length) for i, own in found.items())
    axis = spelled(wanted, site.output_rank()).find(letter)
    for i, term in enumerate(terms):
        others = [k for k, each in enumerate(term) if each == letter]
        if len(others) > 1 or (others and i not in found and site.shape(i)[others[0]] != 1):
            raise Pools if axis < 0 else NotShown
    if axis < 0:
        raise Sums(Pooling.SUM)
    return Rows(axis, length)


@_rule("Transpose")
def _transpose(site: Site) -> Rows:
    rows = site.own_rows()
    return rows._replace(axis=site.axes(1, site.rank()).index(rows.axis))


@_rule("ExpandDims")
def _expand(site: Site) -> Rows:
    return _with_new(site.own_rows(), site.axes(1, site.output_rank())[0])


@_rule("OneHot")
def _one_hot(site: Site) -> Rows:
    return _with_new(site.own_rows(), site.attr("axis") % site.output_rank())


@_rule("Squeeze")
def _squeeze(site: Site) -> Rows:
    axes = [axis % site.rank() for axis in site.attr("squeeze_dims")]
    if not axes or site.own_rows().axis in axes:
        raise NotShown
    return _without(site.own_rows(), axes)


@_rule("Pack")
def _stack(site: Site) -> Rows:
    rows = _agreed(map(site.own_rows, range(site.count)))
    return _with_new(rows, site.attr("axis") % site.output_rank())


@_rule("Unpack")
def _unstack(site: Site) -> Rows:
    axes = [site.attr("axis") % site.rank()]
    return _without(_apart(site, axes), axes)


@_rule("ConcatV2")
def _concat(site: Site) -> Rows:
    rows = _agreed(map(site.own_rows, range(site.count - 1)))
    if rows.axis in site.axes(-1, site.rank()):
        raise NotShown
    return rows


@_rule("Split", value=1, axis=0)
@_rule("SplitV", value=0, axis=2)
def _split(site: Site, value: int, axis: int) -> Rows:
    rows = site.own_rows(value)
    if rows.axis in site.axes(axis, site.rank(value)):
        raise NotShown
    return rows


@_rule("Reshape")
def _reshape(site: Site) -> Rows:
    rows, before, after = site.own_rows(), site.shape(), site.sizes(1)
    if any(isinstance(size, Count) for size in after):
        result = _counted(after)
    elif -1 in after:
        result = Rows(after.index(-1), rows.length)
    else:
        raise NotShown
    outer = before[: rows.axis], after[: result.axis]
    if any(size is None or size < 0 for each in outer for size in each):
        raise NotShown
    if math.prod(outer[0]) != math.prod(outer[1]):
        raise NotShown
    if after[result.axis] != -1:
        return result
    length = rows.length.times(before[rows.axis + 1 :]).over(after[result.axis + 1 :])
    return result._replace(length=length)


@_rule("StridedSlice")
def _strided_slice(site: Site) -> Rows:
    rows, index = site.own_rows(), sizes.index_of(site.op, *map(site.sizes, (1, 2, 3)))
    spare = site.rank() - sum(entry is not None and entry is not ... for entry in index)
    at = next((i for i, entry in enumerate(index) if entry is ...), len(index))
    index[at : at + 1] = [slice(None, None, 1)] * spare
    place = [i for i, entry in enumerate(index) if entry is not None][rows.axis]
    own = index.pop(place)
    if isinstance(own, int) or (isinstance(own, slice) and own.step == -1):
        raise Pools if isinstance(own, int) else Mixes
    if not isinstance(own, slice) or own.step != 1:
        raise NotShown
    if own.start not in (None, 0) or own.stop not in (None, rows.length):
        is_fixed = all(isinstance(each, int | None) for each in (own.start, own.stop))
        raise Mixes if is_fixed else NotShown
    for entry in index:
        parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
        if any(isinstance(part, Count) for part in parts):
            raise NotShown
    return rows._replace(axis=sum(isinstance(entry, slice | None) for entry in index[:place]))


@_rule("Slice")
def _slice(site: Site) -> Rows:
    rows, begin, size = site.own_rows(), site.sizes(1), site.sizes(2)
    if begin.pop(rows.axis) != 0 or size.pop(rows.axis) not in (-1, rows.length):
        raise NotShown
    if any(isinstance(each, Count) for each in begin + size):
        raise NotShown
    return rows


@_rule("MirrorPad Pad PadV2")
def _pad(site: Site) -> Rows:
    rows, paddings = site.own_rows(), site.sizes(1)
    if paddings[rows.axis] != [0, 0] or any(isinstance(n, Count) for p in paddings for n in p):
        raise NotShown
    return rows


@_rule("Fill")
def _fill(site: Site) -> Rows:
    return _counted(site.sizes(0))


@_rule(draws.OPS)
def _draw(site: Site) -> Rows:
    rows = _counted(shape := site.sizes(0))
    if any(size != 1 for size in shape[: rows.axis]):
        raise NotShown
    return rows


@_rule("Tile")
def _tile(site: Site) -> Rows:
    rows, multiples = site.rows(0), site.sizes(1)
    if rows is None:
        rows = _counted(multiples)
        return rows._replace(length=rows.length.times([site.shape()[rows.axis]]))
    if multiples[rows.axis] != 1 or any(isinstance(each, Count) for each in multiples):
        raise NotShown
    return rows


@_rule("BroadcastTo")
def _broadcast_to(site: Site) -> Rows:
    own, shape = site.rows(0), site.sizes(1)
    rows, added = _counted(shape), len(shape) - site.rank()
    if own is not None:
        return _agreed([rows, own._replace(axis=own.axis + added)])
    if ([1] * added + site.shape())[rows.axis] != 1:
        raise NotShown
    return rows


@_rule("GatherV2 ResourceGather")
def _gather(site: Site) -> Rows:
    table, ids = site.rows(0), site.rows(1)
    paired = site.attr("batch_dims")
    paired += site.rank(1) if paired < 0 else 0
    axis = paired if site.op.type == "ResourceGather" else site.axes(2, site.rank())[0]
    if table and table.axis == axis:
        raise Mixes
    if table and ids:
        if max(table.axis, ids.axis) >= paired:
            raise NotShown
        return _agreed([table, ids])
    rows = table or site.own_rows(1)
    if rows.axis < paired:
        raise NotShown
    if table is None:
        return rows._replace(axis=axis + rows.axis - paired)
    return rows._replace(axis=rows.axis + (site.rank(1) - paired - 1) * (rows.axis > axis))


@_rule("GatherNd")
def _gather_nd(site: Site) -> Rows:
    ids = site.own_rows(1)
    if ids.axis == site.rank(1) - 1:
        raise NotShown
    return ids
