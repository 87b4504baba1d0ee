"""Works out `Value.dims` and `Value.contents` for a whole graph, through its loops and branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import ROW_WISE, SAVED, SUM_TO, WHILE, Graph, Node, Value
from tf_accum.compiler.rules import arithmetic, contents, dims, lists, movement
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.table import factors_of

# The input that spells the shape of the result.
_SPELLED = {
    **dict.fromkeys(("BroadcastTo", "Reshape", SUM_TO), 1),
    **dict.fromkeys(movement.DRAWS, 0),
    **dict.fromkeys(("Fill", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"), 0),
    **dict.fromkeys(("AvgPool3DGrad", "AvgPoolGrad", "StridedSliceGrad", "TruncatedNormal"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 0),
    "DepthwiseConv2dNativeBackpropInput": 0,
    "ScatterNd": 2,
    "Slice": 2,
}
_ELEMENTWISE = frozenset([*arithmetic.UNARY, *arithmetic.BROADCASTING, SAVED])
# What is known of a value: its dims and its contents.
Known = tuple[Any, Any]


def infer(graph: Graph, complete: Callable[[Node], list[Any]] | None = None) -> None:
    """`complete` may give the shapes of a node's outputs where the rules leave a size open."""
    inference = _Inference(complete)
    for value in graph.inputs:
        inference.settle(value, value.dims)
    inference.run(graph)


class _Inference:
    def __init__(self, complete: Callable[[Node], list[Any]] | None) -> None:
        self._complete = complete
        self._broadcasts: dict[frozenset[Dim], Symbol] = {}
        self._depth = self._loops = 0

    def run(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.kind == ROW_WISE:
                self._row_wise(node)
            elif node.bodies:
                self._function(node)
            elif node.kind in lists.SIGNATURES:
                self._list(node)
            else:
                self._op(node)
            if self._complete and any(map(_is_open, node.outputs)):
                for value, shape in zip(node.outputs, self._complete(node), strict=True):
                    self.settle(value, shape)

    def settle(self, value: Value, found: Sequence[Any] | None) -> None:
        """Merges what was found with what TensorFlow knows. Each other size gets a symbol."""
        if value.dtype == tf.variant:
            value.dims = None if found is None else tuple(found)
            return
        shape = None if value.shape.rank is None else value.shape.as_list()
        if found is None or (shape is not None and len(found) != len(shape)):
            found = shape
        if found is None:
            value.dims = None
            return
        home = None if self._depth else value
        merged = [n if m is None else m for n, m in zip(found, shape or found, strict=True)]
        value.dims = tuple(
            Symbol(home, axis, varies=self._loops > 0).dim if size is None else size
            for axis, size in enumerate(merged)
        )

    def _broadcast(self, first: Dim, second: Dim) -> Dim:
        if first == second or 1 in (first, second):
            return second if first == 1 else first
        dims.meet(first, second)
        # A size that cannot be 1 is the result, or else the op fails.
        for size in sorted((first, second), key=lambda each: not isinstance(each, int)):
            if isinstance(size, int) or (dims.is_whole(size) and size.coefficient > 1):
                return size
        if width := dims.meet_width(first, second) or dims.meet_width(second, first):
            return width.dim
        symbols = map(dims.symbol_of, (first, second))
        nested = zip((first, second), symbols, strict=True)
        parts = dict.fromkeys(
            x for n, s in nested for x in (s.parts if s and s.is_broadcast else [n])
        )
        varies = any(symbol.varies for part in parts for symbol in dims.symbols_in(part))
        new = Symbol(parts=list(parts), is_broadcast=True, varies=varies)
        return self._broadcasts.setdefault(frozenset(parts), new).dim

    def _op(self, node: Node) -> None:
        found: list[Any] = [self._shape_of(node), *[None] * len(node.outputs)]
        is_open = not all(each.shape.is_fully_defined() for each in node.inputs + node.outputs)
        for value, own in zip(node.outputs, found, strict=False):
            self.settle(value, own)
        if is_open and node.kind not in _SPELLED and node.kind != "Tile":
            self._follow_factors(node, found[0])
        results = contents.evaluate(node, self._broadcast)
        for value, result in zip(node.outputs, results, strict=True):
            value.contents = result
            if result is not None:
                self.settle(value, result.shape)

    def _follow_factors(self, node: Node, given: Any) -> None:
        """An axis of an output has the size of those that its factor runs along in the inputs."""
        if given is not None and node.kind not in _ELEMENTWISE:
            return
        for factor in factors_of(node):
            axes = [(node.inputs[i], a) for i, a in factor.ins.items() if isinstance(a, int)]
            sizes = [x.dims[a] for x, a in axes if x.dims and a < len(x.dims)]
            size = functools.reduce(self._broadcast, sizes) if sizes else None
            size = 1 if not axes and node.kind in _ELEMENTWISE else size
            for place, axis in dict[int, Any](factor.outs).items():
                value = node.outputs[place]
                is_open = (
                    isinstance(axis, int) and value.dims and not isinstance(value.dims[axis], int)
                )
                if size is not None and is_open:
                    value.dims = (*value.dims[:axis], size, *value.dims[axis + 1 :])

    def _shape_of(self, node: Node) -> Any:
        """That of the first output, for the ops whose factors do not give it."""
        kind, inputs = node.kind, node.inputs
        known = [each.dims for each in inputs]
        if kind in _SPELLED and (spelled := inputs[_SPELLED[kind]].contents) is not None:
            return _completed(node, spelled.ravel().tolist())
        if kind in _ELEMENTWISE and inputs[0].dtype == tf.variant:
            return next(filter(None, known), None)
        if kind in _ELEMENTWISE and None not in known:
            return [None] * max(map(len, known if kind in arithmetic.BROADCASTING else known[:1]))
        if kind == "Tile" and known[0] is not None and inputs[1].contents is not None:
            pairs = zip(known[0], inputs[1].contents, strict=True)
            return [None if count is None else dims.times(size, count) for size, count in pairs]
        if kind == "Range":
            start, limit, step = map(_count_in, inputs)
            return [limit if (start, step) == (0, 1) else None]
        if kind == "MatrixSetDiagV3":
            return known[0]
        if kind == "MatrixDiagV3" and is_square_of_diagonal(node):
            return [*known[0], known[0][-1]]
        if kind == "OneHot" and known[0] is not None and node.attr("axis") == -1:
            return [*known[0], _count_in(inputs[1])]
        if kind == "UnsortedSegmentSum" and None not in known and inputs[2].contents is not None:
            return [inputs[2].contents.item(), *known[0][len(known[1]) :]]
        dilates = kind in ("BatchToSpaceND", "SpaceToBatchND")
        if dilates and known[0] and contents.is_constant(inputs[1].contents):
            scale = dims.times if kind == "SpaceToBatchND" else dims.over
            rows = scale(known[0][0], dims.times(*inputs[1].contents))
            return [rows, *[None] * (len(known[0]) - 1)]
        return None

    def _list(self, node: Node) -> None:
        given, results = lists.SIGNATURES[node.kind].split(">")
        items = [
            (x.dims if role == "i" else x.dims and x.dims[1:], x.contents)
            for role, x in zip(given, node.inputs, strict=False)
            if role in "Li" and x.dims is not None
        ]
        if node.kind in ("TensorListFromTensor", "TensorListScatterIntoExistingList"):
            items = [(shape, None) for shape, _ in items]
        if not items and "s" in given and node.outputs[-1].dtype != tf.variant:
            spelled = node.inputs[given.index("s")].contents
            if spelled is not None and spelled.ndim:
                items = [([None if size == -1 else size for size in spelled], None)]
        shape, held = functools.reduce(self._either, items) if items else (None, None)
        for role, value in zip(results.ljust(len(node.outputs)), node.outputs, strict=False):
            is_list = value.dtype == tf.variant
            stacked = None if shape is None else [0 if is_list else None, *shape]
            is_single = len(node.inputs) == len(given) and len(node.outputs) == len(results)
            self.settle(value, {"L": stacked, "i": shape}.get(role) if is_single else None)
            value.contents = held if is_single and (is_list or role == "i") else None

    def _either(self, first: Known, second: Known) -> Known:
        """What holds for a value that may be either."""
        (own, held), (other, other_held) = first, second
        if own is None or other is None or len(own) != len(other):
            return None, None
        shape = tuple(
            a if a == b else Symbol(parts=[a, b], varies=True).dim
            for a, b in zip(own, other, strict=True)
        )
        return shape, _common(held, other_held)

    def _enter(self, body: Graph, given: Sequence[Known]) -> list[Known]:
        self._depth += 1
        for value, (shape, held) in zip(body.inputs, given, strict=True):
            self.settle(value, shape)
            value.contents = held
        self.run(body)
        self._depth -= 1
        return [(value.dims, value.contents) for value in body.outputs]

    def _function(self, node: Node) -> None:
        given = [(value.dims, value.contents) for value in node.arguments]
        if node.kind == WHILE:
            results = self._loop(node, given)
        else:
            results = []
            for i, options in enumerate(
                zip(*(self._enter(x, given) for x in node.bodies), strict=True)
            ):
                # A gradient uses what one branch has left it only if that branch has run.
                makers = [body.outputs[i].node for body in node.bodies]
                real = [x for x, own in zip(options, makers, strict=True) if not _is_filler(own)]
                results.append(functools.reduce(self._either, real or options))
        for value, (shape, held) in zip(node.outputs, results, strict=True):
            self.settle(value, shape)
            value.contents = held

    def _loop(self, node: Node, given: list[Known]) -> list[Known]:
        """Forgets more of the carried values until what is left holds in every turn."""
        (condition, body), carried = node.bodies, node.carried
        self._loops += 1
        changing: dict[tuple[int, int], Symbol] = {}
        filled: set[int] = set()
        is_stable, first = False, list(given)
        tensors = [i for i in carried if body.inputs[i].dtype != tf.variant]
        while not is_stable:
            results, is_stable = self._enter(body, given), True
            before = [given[i][0] for i in tensors]
            for i in carried:
                (shape, held), (new, new_held) = given[i], results[i]
                if body.inputs[i].dtype == tf.variant and new is None:
                    continue
                if body.inputs[i].dtype == tf.variant and shape is None and i not in filled:
                    given[i], is_stable = results[i], False
                    filled.add(i)
                    continue
                if shape is None or new is None or len(shape) != len(new):
                    wider: Any = None
                else:
                    wider = list(shape)
                    for axis in (a for a in range(len(shape)) if shape[a] != new[a]):
                        symbol = Symbol(parts=[shape[axis]], varies=True)
                        symbol = changing.setdefault((i, axis), symbol)
                        symbol.parts[1:], wider[axis] = [new[axis]], symbol.dim
                    wider = tuple(wider)
                common = _common(held, new_held)
                is_stable &= wider == shape and _listed(common) == _listed(held)
                given[i] = wider, common
            if before != [given[i][0] for i in tensors]:  # What the lists hold is now outdated.
                given = [given[i] if i in tensors else each for i, each in enumerate(first)]
                filled.clear()
        self._enter(condition, given)
        self._loops -= 1
        return given

    def _row_wise(self, node: Node) -> None:
        """It runs on tiles as it was traced, whatever its body does."""
        rows, results, body = node.payload
        sizes = [value.dims[0] for value in node.inputs[:rows] if value.dims]
        size = functools.reduce(self._broadcast, [1, *sizes])
        inner = self._enter(body, [(x.dims, None) for x in node.inputs]) if body else []
        for i, value in enumerate(node.outputs):
            shape: Any = (inner and inner[i][0]) or [None] * (value.shape.rank or 0)
            known = [each if dims.follows_from_inputs(each) else None for each in shape]
            self.settle(value, [size, *known[1:]] if i < results and known else None)


def is_square_of_diagonal(node: Node) -> bool:
    """For a `MatrixDiagV3`: whether its input is the main diagonal of a square."""
    shape, (offset, *sizes) = node.inputs[0].dims, (x.contents for x in node.inputs[1:4])
    if not shape or offset is None or offset.tolist() != 0:
        return False
    return all(size is not None and size.tolist() in (-1, shape[-1]) for size in sizes)


def _is_open(value: Value) -> bool:
    is_known = value.dims is not None and all(isinstance(size, int) for size in value.dims)
    return not (is_known or value.dtype in (tf.variant, tf.resource))


def _count_in(scalar: Value) -> Any:
    """Its contents, also after a cast to a float that holds them exactly. None if unknown."""
    node = scalar.node
    if scalar.contents is not None:
        return scalar.contents.item()
    if node is None or scalar.dtype not in (tf.float32, tf.float64):
        return None
    if node.kind == "Const":
        number = float(tf.get_static_value(scalar.tensor))
        return int(number) if number.is_integer() else None
    return _count_in(node.inputs[0]) if node.kind == "Cast" else None


def _is_filler(node: Node | None) -> bool:
    return node is not None and node.kind in ("FakeParam", "OptionalNone")


def _completed(node: Node, spelled: list[Any]) -> list[Any]:
    """Fills in the sizes that an op works out for itself, which are given as -1."""
    source = node.inputs[0].dims
    shape = [None if size == -1 else size for size in spelled]
    if node.kind == "Reshape" and shape.count(None) == 1 and source is not None:
        rest = dims.times(*(size for size in shape if size is not None))
        shape[shape.index(None)] = dims.over(dims.times(*source), rest)
    if node.kind == "Slice" and source is not None and node.inputs[1].contents is not None:
        spans = zip(node.inputs[1].contents, spelled, source, shape, strict=True)
        shape = [whole if (start, n) == (0, -1) else size for start, n, whole, size in spans]
    return shape


def _common(first: Any, second: Any) -> Any:
    """The contents on which both agree."""
    if first is None or second is None or first.shape != second.shape:
        return None
    common = first.copy()
    for place, (a, b) in enumerate(zip(first.flat, second.flat, strict=True)):
        common.flat[place] = a if a == b else None
    return common


def _listed(held: Any) -> Any:
    return None if held is None else held.tolist()
