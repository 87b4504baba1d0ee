"""Emits nodes into the current graph: whole, or for one tile."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler import graph as ir
from tf_accum.compiler.emit import bits, draws
from tf_accum.compiler.emit.ordering import wait
from tf_accum.compiler.emit.tiles import Sizes, Tile
from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.rules import dims, movement, resampling, variance
from tf_accum.compiler.rules.factor import Combine, Factor, Layout
from tf_accum.compiler.rules.simplify import summed_axes
from tf_accum.compiler.schedule.tiling import Tiling
from tf_accum.internals import copies, graphs

# XLA gives these another meaning: other random numbers, a result for an id outside its table, or a
# gradient for only one of several equal maxima.
_OTHER_UNDER_XLA = re.compile(
    r"Stateless.*(Random|Normal).*|Xla.*|GatherV2|ResourceGather|MaxPool3DGrad"
)
# On a small tile an RNN's backward pass outruns its sums, and each turn ahead holds a term of every
# weight's gradient. TensorFlow would allow 32.
_TURNS_AT_ONCE = 2


@dataclasses.dataclass
class Scope:
    """The emitted tensors for one graph's values, in one place of the emitted program.

    Attributes:
        for_xla: Whether plain TensorFlow would have XLA compile all of the graph.
        tiling, tile: How the nodes here are cut, if any is.
        outer: Has the whole tensors, if this is the body of a loop over tiles.
        tensors: Tiles for the values that are spread, and whole tensors for the others.
        done: For a node that has been emitted, an op that waits for it.
        unused: The inputs of markers that are passed as None, by each marker and their places.
        rows: Within a nest, the scope of the tile of rows that it works on.
        shared_tables: As in a `Schedule`.
    """

    sizes: Sizes
    for_xla: bool = False
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    tile: Any = None
    outer: "Scope | None" = None
    tensors: dict[Value, tf.Tensor] = dataclasses.field(default_factory=dict)
    done: dict[Node, Any] = dataclasses.field(default_factory=dict)
    unused: set[tuple[Any, int]] = dataclasses.field(default_factory=set)
    rows: "Scope | None" = None
    shared_tables: frozenset[Any] = frozenset()
    _parts: dict[tuple[Value, Any], tf.Tensor] = dataclasses.field(default_factory=dict)
    _functions: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def whole(self, value: Value) -> tf.Tensor:
        node = value.node
        if node and node.kind == ir.SIZES:
            return self.sizes.tensor(node.payload, value.dtype)
        if self._has_whole(value):
            return self.tensors[value] if value in self.tensors else _constant(node)
        assert self.outer is not None
        if (value, None) not in self._parts:
            whole = self.outer.whole(value)
            self._parts[value, None] = self.tile.truncated(whole, value) if self.tile else whole
        return self._parts[value, None]

    def _has_whole(self, value: Value) -> bool:
        is_whole = self.tiling.layout_of(value) in (None, Combine.SAME)
        return (value in self.tensors and is_whole) or ir.is_on_demand(value.node)

    def part(self, value: Value, layout: Layout | None) -> tf.Tensor:
        """What a tile takes of a value: all of it, if there is no layout."""
        if layout is None or layout == Combine.SAME:
            return self.whole(value)
        if value in self.tensors and self.tiling.layout_of(value) == layout:
            return self.tensors[value]
        if not isinstance(layout, int):
            return self.whole(value)  # Zeros, which are a term of any sum.
        if (value, layout) not in self._parts:
            holder = self if self._has_whole(value) else self.outer or self
            part = self.tile.cut(holder.whole(value), value, layout)
            self._parts[value, layout] = shaped(part, value, layout, self.tile)
        return self._parts[value, layout]

    def run(self, nodes: Sequence[Node], wanted: Collection[Value] | None = None) -> None:
        """Eagerly, if it is told what is `wanted`, it frees the rest as soon as it can."""
        last_users: dict[Value, Node] = {}
        if wanted is not None and tf.executing_eagerly():
            last_users = {x: n for n in nodes for x in self._inputs_of(n) if x not in wanted}
        for node in nodes:
            if ir.is_on_demand(node):
                continue
            earlier = [self.done[each] for each in node.after if each in self.done]
            with contextlib.ExitStack() as stack:
                if earlier:
                    stack.enter_context(tf.control_dependencies(earlier))
                if node.op.device and node.kind != ir.MARKER:
                    stack.enter_context(tf.device(node.op.device))
                self._run(node)
            for value in node.inputs:
                if last_users.get(value) is node:
                    self.tensors.pop(value, None)

    def _inputs_of(self, node: Node) -> list[Value]:
        return node.inputs

    def _run(self, node: Node) -> None:
        cut = self.tiling.cuts.get(node)
        factor = cut.factor if cut else Factor({}, {})
        if node.kind == ir.MARKER:
            given = enumerate(node.inputs)
            results = node.payload.call(
                [None if (node.payload, i) in self.unused else self.whole(x) for i, x in given]
            )
            self.tensors.update(zip(node.outputs, results, strict=True))
            return
        inputs = [
            self.tile.shrunk(value, functools.partial(self.whole, value), factor.sizes[place])
            if place in factor.sizes
            else self.part(value, factor.ins.get(place))
            for place, value in enumerate(node.inputs)
        ]
        for value, tensor in zip(node.outputs, self.apply(node, inputs), strict=True):
            if tensor is None:
                continue
            self._note_done(node, tensor)
            layout = factor.outs.get(value.index)
            self.tensors[value] = shaped(tensor, value, layout, self.tile)
            if value.dtype == tf.resource and not tf.executing_eagerly():
                copies.copy_handle_data(value.tensor, tensor)

    def apply(self, node: Node, inputs: list[tf.Tensor]) -> Sequence[Any]:
        """Returns the node's outputs, given the parts of its inputs that its cut asks for."""
        cut = self.tiling.cuts.get(node)
        if cut and cut.factor.is_tiled and node.kind in ON_TILES:
            on_tile = functools.partial(ON_TILES[node.kind], self, node, inputs, cut.factor)
            return compiled(on_tile) if self._needs_xla(node) else on_tile()
        return self.plainly(node, inputs)

    def plainly(self, node: Node, inputs: list[tf.Tensor]) -> Sequence[Any]:
        """As if this scope's tile were the whole."""
        cut = self.tiling.cuts.get(node)
        if node.origin and self.rows:
            if node.kind != ir.SHRUNK:
                return self.rows.apply(node.origin.node, inputs)
            return [self.rows.tile.shrunk(node.payload[0], lambda: inputs[0], node.payload[1])]
        if node.bodies and ((cut and cut.bodies) or self._must_rebuild(node)):
            return _Function(self, node, inputs).run()
        if node.kind in _OWN_KINDS:
            own = functools.partial(_OWN_KINDS[node.kind], node, inputs)
            return compiled(own) if self._needs_xla(node) else own()
        if self._needs_xla(node):
            return self._compiled_alone(node, inputs)
        if node.kind == "ResourceGather" and node.inputs[0].tensor.ref() in self.shared_tables:
            table = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=node.outputs[0].dtype)
            return [tf.gather(table, inputs[1], batch_dims=node.attr("batch_dims"))]
        self._note_done(node, op := copies.clone(node.op, inputs))
        return op.outputs

    def _note_done(self, node: Node, sign: Any) -> None:
        self.done.setdefault(node, None if tf.executing_eagerly() else sign)

    def _needs_xla(self, node: Node) -> bool:
        kind = node.op.type if node.kind == ir.MAX_POOL_GRADIENT else node.kind
        is_other = node.needs_xla or (self.for_xla and _OTHER_UNDER_XLA.fullmatch(kind))
        return bool(is_other and not graphs.under_xla() and node.outputs[0].dtype != tf.string)

    def _compiled_alone(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Ops that are alike, such as each dropout's first, share one compilation."""

        def run(*given: tf.Tensor) -> list[tf.Tensor]:
            return copies.clone(node.op, given[: len(node.inputs)]).outputs

        if any(each.dtype == tf.resource for each in inputs):
            return compiled(lambda: run(*inputs))
        if "Random" in node.kind or "Normal" in node.kind:
            with devices.on_host():  # Given only constants, TensorFlow would fold it without XLA.
                inputs = [*inputs, *([tf.timestamp()] if _is_constant(node) else [])]
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
        key = node.kind, *specs, *(repr(node.attr(each.name)) for each in node.op.op_def.attr)
        if key not in self._functions:
            function = tf.function(run, autograph=False, jit_compile=True)
            self._functions[key] = function.get_concrete_function(*specs)
        return self._functions[key](*inputs)

    def _must_rebuild(self, node: Node) -> bool:
        """Otherwise it can run its graphs as they were traced."""
        inner = (each for body in node.bodies for each in ir.within(body.nodes))
        return any(each.kind == ir.MARKER or self._needs_xla(each) for each in inner)


def _is_constant(node: Node) -> bool:
    seen, pending = set[Node](), [node]
    while pending:
        if (each := pending.pop()) is None or each.effect:
            return False
        if each not in seen:
            seen.add(each)
            pending += [value.node for value in each.inputs]
    return True


def _constant(node: Node) -> tf.Tensor:
    return copies.clone(node.op, []).outputs[0]


def compiled(fn: Callable[[], Any]) -> Any:
    """Has XLA compile the ops that `fn` makes."""
    return tf.function(fn, autograph=False, jit_compile=True).get_concrete_function()()


def shape_of(value: Value, layout: Layout | None, tile: Tile | None) -> tf.TensorShape:
    """What is known of a value's shape, or of a tile's."""
    if value.dtype == tf.variant:
        return tf.TensorShape([])
    if value.dims is None or layout == Combine.PRIVATE:
        return tf.TensorShape(None)
    shape = dims.static_shape(value.dims)
    if isinstance(layout, int):
        shape[layout] = tile.known_share(value.dims[layout])  # type: ignore[union-attr]
    return tf.TensorShape(shape)


def shaped(tensor: tf.Tensor, value: Value, layout: Layout | None, tile: Tile | None) -> tf.Tensor:
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(shape_of(value, layout, tile))
    return tensor


class _Function:
    """Emits a call, a branch or a loop anew from its bodies."""

    def __init__(self, scope: Scope, node: Node, inputs: list[tf.Tensor]) -> None:
        self._scope, self._node, self._inputs = scope, node, inputs
        cut = scope.tiling.cuts.get(node)
        self._tilings = cut.bodies if cut else [Tiling()] * len(node.bodies)
        self._layouts = cut.factor.outs if cut else {}

    def run(self) -> list[Any]:
        node = self._node
        if node.kind == ir.WHILE:
            return self._loop()
        if node.kind == ir.CALL:
            return compiled(lambda: self._body(0, self._inputs))

        def branch(index: int) -> Callable[[], dict[int, tf.Tensor]]:
            # TensorFlow would unpack a list of one.
            return lambda: dict(enumerate(self._body(index, self._inputs[1:])))

        branches = list(map(branch, range(len(node.bodies))))
        if node.kind == ir.IF:
            results = tf.cond(self._inputs[0], *branches)
        else:
            results = tf.switch_case(self._inputs[0], branches)
        return [results[i] for i in range(len(node.outputs))]

    def _body(
        self, index: int, arguments: Sequence[tf.Tensor], places: Any = None
    ) -> list[tf.Tensor]:
        body: Graph = self._node.bodies[index]
        outer = self._scope
        scope = Scope(outer.sizes, outer.for_xla, self._tilings[index], outer.tile)
        scope.tensors.update(zip(body.inputs, arguments, strict=True))
        scope.run(body.nodes)
        is_condition = self._node.kind == ir.WHILE and index == 0
        layouts = {} if is_condition else self._layouts
        places = range(len(body.outputs)) if places is None else places
        return [scope.part(body.outputs[i], layouts.get(i)) for i in places]

    def _loop(self) -> list[Any]:
        node, carried = self._node, self._node.carried
        parameters = [node.bodies[1].inputs[i] for i in carried]
        shapes = [
            shape_of(x, self._layouts.get(i), self._scope.tile)
            for i, x in zip(carried, parameters, strict=True)
        ]

        def arguments(given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            changed = dict(zip(carried, given, strict=True))
            return [changed.get(*each) for each in enumerate(self._inputs)]

        def body(*given: tf.Tensor) -> list[tf.Tensor]:
            results = self._body(1, arguments(given), carried)
            for result, shape in zip(results, shapes, strict=True):
                result.set_shape(shape)
            return results

        starts = [self._inputs[i] for i in carried]
        for start, shape in zip(starts, shapes, strict=True):
            start.set_shape(shape)
        results = tf.while_loop(
            lambda *given: self._body(0, arguments(given))[0],
            body,
            starts,
            shapes,
            parallel_iterations=min(node.attr("parallel_iterations"), _TURNS_AT_ONCE),
        )
        found = dict(zip(carried, results, strict=True))
        return [found.get(i) for i in range(len(node.outputs))]


def _sum_to(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    tensor, shape = inputs
    if (axes := summed_axes(node)) is None:
        axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(tensor, shape.dtype))
    return [tf.reshape(tf.reduce_sum(tensor, axes), shape)]


def _max_pool_gradient(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    x, gradient = inputs
    pool = getattr(tf.raw_ops, node.op.type.removesuffix("Grad"))
    names = (each.name for each in node.op.op_def.attr if each.type != "type")
    maxima = pool(input=x, **{name: node.attr(name) for name in names})
    return copies.clone(node.op, [x, maxima, gradient]).outputs


def _shape(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.raw_ops.Shape(input=inputs[0], out_type=node.outputs[0].dtype)]


def _means(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> list[tf.Tensor]:
    means = list(scope.plainly(node, inputs))
    if node.kind == "Mean":
        means = [scope.tile.padded_mean(means[0], node)]
    return (
        [x * scope.tile.fraction(x.dtype) for x in means]
        if factor.outs[0] == Combine.SUM
        else means
    )


def _measure(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> list[tf.Tensor]:
    """A shape is always that of the whole tensor."""
    axis: Any = factor.ins[0]
    (own,) = _shape(node, inputs) if node.kind == "Shape" else copies.clone(node.op, inputs).outputs
    return [scope.tile.grown(own, {"Shape": axis, "Size": 0}.get(node.kind, axis - 1))]


def _draw(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> list[tf.Tensor]:
    rows = scope.rows.tile if node.origin and scope.rows else None
    return [draws.of_tile(node, inputs, factor.sizes[0], scope.tile, rows)]


def _segment_sum(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> Any:
    values, ids, segments = inputs
    if factor.sizes:
        # Each row has a range of segments, which moves to the row's place in the tile.
        count = tf.cast(scope.tile.count, ids.dtype)
        stride = tf.maximum(tf.cast(segments, ids.dtype) // count, 1)
        by_row = tf.reshape(ids, [count, tf.size(ids, ids.dtype) // count])
        ids = tf.reshape(by_row % stride + tf.range(count)[:, None] * stride, [-1])
    return copies.clone(node.op, [values, ids, segments]).outputs


def _optional_value(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> Any:
    (value,) = node.outputs
    shape = shape_of(value, factor.outs[0], scope.tile)
    return tf.raw_ops.OptionalGetValue(
        optional=inputs[0], output_types=[value.dtype], output_shapes=[shape]
    )


def _filler(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> list[tf.Tensor]:
    (value,) = node.outputs
    shape = [
        size or 0 for size in shape_of(value, factor.outs[0], scope.tile)
    ]  # XLA takes 0 for any.
    return [tf.raw_ops.FakeParam(dtype=value.dtype, shape=shape)]


def _ensured(scope: Scope, node: Node, inputs: list[tf.Tensor], factor: Factor) -> list[tf.Tensor]:
    """The whole tensor's size is checked, where the tile's is another."""
    axis, shape = factor.ins[0], tf.TensorShape(node.attr("shape"))
    if shape.rank is None or shape[axis] is None:
        return [tf.ensure_shape(inputs[0], shape)]
    whole = scope.tile.grown(tf.shape(inputs[0]), axis)  # type: ignore[arg-type]
    is_sure = node.inputs[0].dims[axis] == shape[axis]
    with tf.control_dependencies(
        [] if is_sure else [tf.debugging.assert_equal(whole[axis], shape[axis])]
    ):
        return [tf.ensure_shape(inputs[0], [None if i == axis else n for i, n in enumerate(shape)])]


_OWN_KINDS: dict[str, Callable[[Node, list[tf.Tensor]], Any]] = {
    ir.AFTER: lambda _, inputs: wait(inputs[:1], inputs[1:])[0],
    ir.SUM_TO: _sum_to,
    ir.MOMENTS: variance.moments,
    ir.VARIANCE: variance.variance,
    ir.MAX_POOL_GRADIENT: _max_pool_gradient,
    ir.RESAMPLE: lambda node, inputs: [resampling.resample(node, *inputs)],
    ir.PACK_BITS: lambda _, inputs: bits.pack(*inputs),
    ir.UNPACK_BITS: lambda _, inputs: [bits.unpack(*inputs)],
    "Shape": _shape,
    "AddN": lambda _, inputs: [tf.raw_ops.AddN(inputs=inputs)],
}
# The ops that need more than smaller inputs.
ON_TILES: dict[str, Callable[[Scope, Node, list[tf.Tensor], Factor], Any]] = {
    **dict.fromkeys(movement.DRAWS, _draw),
    **dict.fromkeys(("Shape", "Size", "TensorListElementShape"), _measure),
    "EnsureShape": _ensured,
    "FakeParam": _filler,
    **dict.fromkeys(("Mean", ir.MOMENTS), _means),
    "OptionalGetValue": _optional_value,
    "Squeeze": lambda _, node, inputs, __: [tf.squeeze(inputs[0], movement.squeezed_axes(node))],
    "UnsortedSegmentSum": _segment_sum,
}
