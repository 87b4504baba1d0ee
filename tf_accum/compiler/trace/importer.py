"""Reads a traced TensorFlow graph into a `Graph`. Calls are inlined, and copies are dropped."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.compiler import graph as ir
from tf_accum.compiler.effects import Effect, effect_of
from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.trace import declared
from tf_accum.compiler.trace.markers import Markers
from tf_accum.compiler.trace.owners import BACKWARD, STEP, Owners
from tf_accum.internals import copies

# No gradient will be taken any more, so these only pass their inputs on.
_COPYING = frozenset(
    [
        "Identity",
        "IdentityN",
        "PlaceholderWithDefault",
        "PreventGradient",
        "Snapshot",
        "StopGradient",
        "XlaOptimizationBarrier",
    ]
)
_CONVOLVING = frozenset(
    [
        *("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"),
        *("Conv3D", "Conv3DBackpropFilterV2", "Conv3DBackpropInputV2"),
    ]
)
_AROUND_A_CONVOLUTION = _COPYING | {
    *("AddN", "BatchToSpaceND", "Const", "ExpandDims", "Placeholder", "ReadVariableOp", "Reshape"),
    *("SpaceToBatchND", "Squeeze", "Transpose"),
}
_KINDS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ir.CALL),
    **dict.fromkeys(("If", "StatelessIf"), ir.IF),
    **dict.fromkeys(("Case", "StatelessCase"), ir.CASE),
    **dict.fromkeys(("While", "StatelessWhile"), ir.WHILE),
}


@dataclasses.dataclass(frozen=True)
class Past:
    """What earlier runs of a trace have left, by `key`s: tensors, and the effects that are over."""

    values: dict[Any, tf.Tensor] = dataclasses.field(default_factory=dict)
    effects: set[Any] = dataclasses.field(default_factory=set)


class _Place(NamedTuple):
    """Where an op stands: within which calls, in whose code, and after which effects."""

    key: tuple[str, ...]
    owner: str
    after: list[Node]


class Importer:
    """Reads one trace."""

    def __init__(self, markers: Markers, owners: Owners, past: Past | None = None) -> None:
        self._markers, self._owners, self._past = markers, owners, past or Past()
        self._recalled: list[Value] = []

    def read(self, traced: Any, outputs: Sequence[tf.Tensor], owner: str = STEP) -> Graph:
        return self._graph(traced, traced.inputs, outputs, traced.get_operations(), owner)

    def read_part(
        self, traced: Any, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], start: int
    ) -> Graph:
        """The ops from the place `start` on, and what they need of those before.

        The values that it takes from the past are further inputs.
        """
        graph = self._graph(traced, inputs, outputs, traced.get_operations()[start:], STEP)
        used = [each for each in self._recalled if each.users or each in graph.outputs]
        graph.inputs += used
        return graph

    def _graph(
        self,
        traced: Any,
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
        ops: Any,
        owner: str,
    ) -> Graph:
        values, nodes = {each.name: Value(each, each.shape) for each in inputs}, list[Node]()
        graph = Graph(list(values.values()), nodes, [])
        self._add(
            traced, [*ops, *(each.op for each in outputs)], values, nodes, _Place((), owner, [])
        )
        graph.outputs = [values[each.name] for each in outputs]
        graph.prune()
        return graph

    def _add(
        self, traced: Any, ops: Any, values: dict[str, Value], nodes: list[Node], outer: _Place
    ) -> None:
        """Appends the ops of a graph to `nodes`, and their outputs to `values`."""
        # For each op, the effects that have happened once it has run.
        effects: dict[str, list[Node]] = {}
        names = (op.name for op in traced.get_operations())
        owner_of = dict(zip(names, self._owners.of_ops(traced), strict=True))
        scopes = {name.rpartition("/")[0]: owner for name, owner in owner_of.items() if owner}
        for op in copies.in_order(ops, known=set(values)):
            if op.outputs and all(each.name in values for each in op.outputs):
                continue
            given = [values[each.name] for each in op.inputs]
            # A constant waits for nothing, but hands its control inputs on to its users.
            before = [*op.control_inputs, *(x.op for x in op.inputs if x.op.type == "Const")]
            earlier = [x for each in before for x in effects.get(each.name, ())]
            owner = owner_of[op.name] or _inherited(op, scopes) or outer.owner
            start, place = len(nodes), _Place((*outer.key, op.name), owner, outer.after)
            outputs = self._op(op, given, nodes, place, [] if op.type == "Const" else earlier)
            made = [node for node in nodes[start:] if node.effect]
            passed_on = op.inputs if op.type in _COPYING else ()
            made += [x for each in passed_on for x in effects.get(each.op.name, ())]
            effects[op.name] = list(dict.fromkeys(made + earlier))
            for tensor, value in zip(op.outputs, outputs, strict=False):
                values.setdefault(tensor.name, value)

    def _node(
        self,
        op: tf.Operation,
        nodes: list[Node],
        place: _Place,
        earlier: list[Node],
        kind: str,
        inputs: list[Value],
        outputs: Sequence[tf.Tensor],
        **fields: Any,
    ) -> list[Value]:
        after = list(dict.fromkeys(earlier + place.after * bool(fields.get("effect"))))
        node = Node(kind, op, inputs, place.owner, after=after, key=place.key, **fields)
        node.outputs = [
            Value(x, x.shape, node, i, key=(*place.key, x.name)) for i, x in enumerate(outputs)
        ]
        if node.key not in self._past.effects:
            nodes.append(node)
        results = list(node.outputs)
        for i, value in enumerate(results):
            if value.key in self._past.values:
                results[i] = Value(value.tensor, value.shape, key=value.key)
                self._recalled.append(results[i])
        return results

    def _op(
        self,
        op: tf.Operation,
        given: list[Value],
        nodes: list[Node],
        place: _Place,
        earlier: list[Node],
    ) -> Sequence[Value]:
        add = functools.partial(self._node, op, nodes, place, earlier)
        kind = _KINDS.get(op.type, op.type)
        if found := self._markers.find(op):
            marker, count = found
            fields = {"effect": Effect.ASSIGNS, "payload": marker}
            return [
                *given[:count],
                *add(ir.MARKER, given[:count], op.outputs[count:-1], **fields),
            ]
        if packer := self._markers.packer_of(op):
            return add(ir.SAVED, given, op.outputs, payload=packer)
        if kind == "NoOp":
            return []
        if kind in _COPYING:
            if any(node.effect == Effect.CHECKS for node in earlier) and kind == "Identity":
                return add(kind, given, op.outputs)
            for tensor, value in zip(op.outputs, given, strict=True):
                if value.node and value.shape.is_compatible_with(tensor.shape):
                    value.shape = value.shape.merge_with(tensor.shape)
            return given
        if kind == "ShapeN":
            pairs = zip(given, op.outputs, strict=True)
            return [add("Shape", [value], [shape])[0] for value, shape in pairs]
        if kind == "Reshape" and (summed := _summed_for_broadcast(*given)):
            return add(ir.SUM_TO, [summed, given[1]], op.outputs)
        if (
            kind == "SelectV2"
            and op.outputs[0].shape == []
            and (awaited := _awaited_by_recomputation(given[0]))
        ):
            return add(ir.AFTER, [given[1], awaited], op.outputs)
        if kind == ir.CALL and (counts := declared.counts_of(op)):
            effect = min(effect_of(op), Effect.CHECKS)  # It may run again, but it must run.
            payload = declared.Declared(*counts, self._body_for_sizes(op))
            return add(ir.ROW_WISE, given, op.outputs, effect=effect, payload=payload)
        if kind not in _KINDS.values():
            return add(kind, given, op.outputs, effect=_effect_of(op))
        functions = copies.inner_graphs(op)
        if kind == ir.CALL and (not copies.must_compile(op) or _only_convolves(*functions)):
            (function,) = functions
            values = {x.name: value for x, value in zip(function.inputs, given, strict=False)}
            inner = place._replace(after=earlier + place.after)
            start = len(nodes)
            self._add(function, function.get_operations(), values, nodes, inner)
            for node in nodes[start:] if copies.must_compile(op) else ():
                node.needs_xla = node.kind in _CONVOLVING
            return [values[each.name] for each in function.outputs[: len(op.outputs)]]
        # A gradient appends to the inputs and outputs of graphs that earlier ops still run.
        count = len(given) - (kind in (ir.IF, ir.CASE))
        reader = Importer(self._markers, self._owners)
        bodies = [reader.read(x, x.outputs[: len(op.outputs)], place.owner) for x in functions]
        for body in bodies:
            del body.inputs[count:]
        effect = max((node.effect for body in bodies for node in body.nodes), default=Effect.NONE)
        results = add(kind, given, op.outputs, effect=effect, bodies=bodies)
        if kind != ir.WHILE:
            return results
        passed = zip(bodies[1].inputs, bodies[1].outputs, given, results, strict=True)
        return [before if old is new else after for old, new, before, after in passed]

    def _body_for_sizes(self, op: tf.Operation) -> Graph | None:
        """That of a declared call, if its results have unknown sizes beside their rows."""
        if all(each.shape[1:].is_fully_defined() for each in op.outputs):
            return None
        return body_of(op)


def body_of(declared_call: tf.Operation) -> Graph:
    """A new reading of its graph, which has no markers."""
    (function,) = copies.inner_graphs(declared_call)
    return Importer(Markers(), Owners()).read(function, function.outputs)


def _only_convolves(function: Any) -> bool:
    """Keras has XLA compile those that a CPU has no kernel for, such as a grouped one."""
    ops = function.get_operations()
    on_floats = {op.type for op in ops if any(not x.dtype.is_integer for x in op.outputs)}
    is_plain = all(effect_of(op) <= Effect.READS for op in ops)
    return is_plain and set() < on_floats - _AROUND_A_CONVOLUTION <= _CONVOLVING


def _inherited(op: tf.Operation, scopes: dict[str, str]) -> str | None:
    """A tape names each op of the backward pass after the scope of the op that it is for."""
    scope = op.name.removeprefix(BACKWARD) if op.name.startswith(BACKWARD) else ""
    while scope and scope not in scopes:
        scope = scope.rpartition("/")[0]
    return scopes[scope] if scope else None


def _effect_of(op: tf.Operation) -> Effect:
    if op.type.startswith("CheckNumerics"):
        return Effect.CHECKS
    if op.type.startswith("CudnnRNN"):
        return Effect.DRAWS if op.get_attr("dropout") else Effect.NONE
    return effect_of(op)


def _summed_for_broadcast(tensor: Value, shape: Value) -> Value | None:
    """`x` in `reshape(reduce_sum(x, axes), shape)`, if those are the axes that `shape` lacks."""
    if not (tensor.node and tensor.node.kind == "Sum"):
        return None
    axes = tensor.node.inputs[1]
    if axes.node and axes.node.kind == "AddV2":  # An einsum's, after the axes that precede "...".
        start = tf.get_static_value(axes.node.inputs[0].tensor)
        is_aligned = shape.shape[:1] == [tensor.node.inputs[0].shape.rank]
        axes = axes.node.inputs[1] if start is not None and (start == 0 or is_aligned) else axes
    if not (axes.node and axes.node.kind == "BroadcastGradientArgs"):
        return None
    own = axes.node.inputs[axes.index]
    own = own.node.inputs[0] if own.node and own.node.kind == "StridedSlice" else own
    return tensor.node.inputs[0] if shape in (own, axes.node.inputs[axes.index]) else None


def _awaited_by_recomputation(condition: Value) -> Value | None:
    """`tf.recompute_grad` waits for a gradient by comparing its first element with itself."""
    node = condition.node
    if not (node and node.kind == "Equal" and node.inputs[0] is node.inputs[1]):
        return None
    value = node.inputs[0]
    for kind in ("Cast", "Max", "StridedSlice", "Reshape") if value.dtype == tf.bool else ("",):
        if not (value.node and value.node.kind == kind):
            return None
        value = value.node.inputs[0]
    return value
