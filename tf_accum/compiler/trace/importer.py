"""Reads a traced TensorFlow graph into a `Graph`. Calls are inlined, and copies are dropped."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler import graph as ir
from tf_accum.compiler.effects import Effect, effect_of
from tf_accum.compiler.graph import Graph, Node, Value
from tf_accum.compiler.trace import declared
from tf_accum.compiler.trace.markers import Markers
from tf_accum.compiler.trace.owners import STEP, Owners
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
    ]
)
_KINDS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ir.CALL),
    **dict.fromkeys(("If", "StatelessIf"), ir.IF),
    **dict.fromkeys(("Case", "StatelessCase"), ir.CASE),
    **dict.fromkeys(("While", "StatelessWhile"), ir.WHILE),
}


class Importer:
    """Reads one trace."""

    def __init__(self, markers: Markers, owners: Owners) -> None:
        self._markers, self._owners = markers, owners

    def read(self, traced: Any, outputs: Sequence[tf.Tensor], owner: str = STEP) -> Graph:
        inputs, nodes = [Value(each, each.shape) for each in traced.inputs], list[Node]()
        values = self._add(traced, inputs, nodes, owner, [])
        graph = Graph(inputs, nodes, [values[each.name] for each in outputs])
        graph.prune()
        return graph

    def _add(
        self, traced: Any, inputs: Sequence[Value], nodes: list[Node], owner: str, after: list[Node]
    ) -> dict[str, Value]:
        """Appends a graph's ops to `nodes`, each `after` some effects. Returns its values."""
        values = {x.name: value for x, value in zip(traced.inputs, inputs, strict=True)}
        # For each op, the effects that have happened once it has run.
        effects: dict[str, list[Node]] = {}
        ops, names = traced.get_operations(), self._owners.of_ops(traced)
        owner_of = dict(zip((op.name for op in ops), names, strict=True))
        for op in _in_order(ops):
            if op.outputs and op.outputs[0].name in values:
                continue
            given = [values[each.name] for each in op.inputs]
            earlier = [x for each in op.control_inputs for x in effects.get(each.name, ())]
            own = owner_of[op.name] or _inherited(op, given) or owner
            start = len(nodes)
            outputs = self._op(op, given, nodes, own, earlier, after)
            made = [node for node in nodes[start:] if node.effect]
            passed_on = op.inputs if op.type in _COPYING else ()
            made += [x for each in passed_on for x in effects.get(each.op.name, ())]
            effects[op.name] = list(dict.fromkeys(made + earlier))
            for tensor, value in zip(op.outputs, outputs, strict=False):
                if value is not None:
                    values[tensor.name] = value
        return values

    def _op(
        self,
        op: tf.Operation,
        given: list[Value],
        nodes: list[Node],
        owner: str,
        earlier: list[Node],
        inherited: list[Node],
    ) -> Sequence[Value | None]:
        def add(
            kind: str, inputs: list[Value], outputs: Sequence[tf.Tensor], **fields: Any
        ) -> Node:
            waits = earlier + inherited * bool(fields.get("effect"))
            node = Node(kind, op, inputs, owner, after=list(dict.fromkeys(waits)), **fields)
            node.outputs = [Value(x, x.shape, node, i) for i, x in enumerate(outputs)]
            nodes.append(node)
            return node

        kind = _KINDS.get(op.type, op.type)
        if found := self._markers.find(op):
            marker, count = found
            fields = {"effect": Effect.ASSIGNS, "payload": marker}
            return [
                *given[:count],
                *add(ir.MARKER, given[:count], op.outputs[count:-1], **fields).outputs,
            ]
        if kind == "NoOp":
            return []
        if kind in _COPYING:
            if any(node.effect == Effect.CHECKS for node in earlier) and kind == "Identity":
                return add(kind, given, op.outputs).outputs
            for tensor, value in zip(op.outputs, given, strict=True):
                if value.node and value.shape.is_compatible_with(tensor.shape):
                    value.shape = value.shape.merge_with(tensor.shape)
            return given
        if kind == "ShapeN":
            pairs = zip(given, op.outputs, strict=True)
            return [add("Shape", [value], [shape]).outputs[0] for value, shape in pairs]
        if kind == "Reshape" and (summed := _summed_for_broadcast(*given)):
            return add(ir.SUM_TO, [summed, given[1]], op.outputs).outputs
        if kind == ir.CALL and (counts := declared.counts_of(op)):
            effect = Effect.READS if any(x.dtype == tf.resource for x in given) else Effect.NONE
            return add(ir.ROW_WISE, given, op.outputs, effect=effect, payload=counts).outputs
        if kind not in _KINDS.values():
            return add(kind, given, op.outputs, effect=_effect_of(op)).outputs
        functions = copies.inner_graphs(op)
        if kind == ir.CALL and not copies.must_compile(op):
            (function,) = functions
            values = self._add(function, given, nodes, owner, earlier + inherited)
            return [values[each.name] for each in function.outputs[: len(op.outputs)]]
        # A gradient appends to the inputs and outputs of graphs that earlier ops still run.
        count = len(given) - (kind in (ir.IF, ir.CASE))
        bodies = [self.read(x, x.outputs[: len(op.outputs)], owner) for x in functions]
        for body in bodies:
            del body.inputs[count:]
        effect = max((node.effect for body in bodies for node in body.nodes), default=Effect.NONE)
        node = add(kind, given, op.outputs, effect=effect, bodies=bodies)
        if kind != ir.WHILE:
            return node.outputs
        carried = set(node.carried)
        return [node.outputs[i] if i in carried else value for i, value in enumerate(given)]


def _in_order(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """As they were made, except that a loop's gradient gives the loop inputs that are made later."""
    ordered, seen = [], set()
    pending = [(op, False) for op in reversed(ops)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            earlier = [*(each.op for each in op.inputs), *op.control_inputs]
            pending += [(op, True), *((each, False) for each in earlier if each not in seen)]
    return ordered


def _inherited(op: tf.Operation, given: Sequence[Value]) -> str | None:
    """An op of the backward pass goes by the forward pass's latest tensor that it takes."""
    if not op.name.startswith("gradient_tape/"):
        return None
    makers = [each.node for each in given if each.node and each.node.owner != STEP]
    forward = [node for node in makers if not node.op.name.startswith("gradient_tape/")]
    return next((node.owner for node in forward + makers), None)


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
