"""The private names behind reading a traced graph's ops, and running them somewhere else."""

import types
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute, forwardprop_util
from tensorflow.python.framework import function_def_to_graph, random_seed
from tensorflow.python.ops import handle_data_util, resource_variable_ops

# They tie an op to its own graph.
_LOCAL_ATTRIBUTES = ("_class", "_gradient_op_type", "_output_shapes")
_PY_FUNCS = "_py_funcs_used_in_graph"
_REBUILT: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

copy_handle_data = handle_data_util.copy_handle_data


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def has_effect(op: tf.Operation) -> bool:
    """Whether it runs though nothing uses it."""
    return is_stateful(op) and op.type != "ReadVariableOp"


def effects_so_far() -> list[tf.Operation]:
    """Those of the current graph. Eagerly, all have run."""
    ops = [] if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()
    return list(filter(has_effect, ops))


def wait_for(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def inner_graphs(op: tf.Operation) -> list[Any]:
    """Those of the functions that a call, a branch or a loop runs."""
    return list(map(_graph_of, _functions(op)))


def ops_within(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops, and those of their inner graphs at any depth."""
    for op in ops:
        yield op
        for graph in inner_graphs(op):
            yield from ops_within(graph.get_operations())


def in_order(ops: Sequence[tf.Operation], known: Container[str] = ()) -> list[tf.Operation]:
    """The ops and those that they need, back to the tensors whose names are `known`.

    That is not the order in which they were made: a loop's gradient gives the loop new inputs.
    """
    ordered, seen = [], set()
    pending = [(op, False) for op in reversed(ops)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            is_known = op.outputs and all(each.name in known for each in op.outputs)
            earlier = [*(x.op for x in op.inputs if x.name not in known), *op.control_inputs]
            pending += [(op, True), *((x, False) for x in earlier if not (is_known or x in seen))]
    return ordered


def must_compile(op: tf.Operation) -> bool:
    """Whether it calls a function that has `jit_compile=True`."""
    attributes = [op.node_def.attr, *(each.definition.attr for each in _functions(op))]
    return any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in attributes)


def _graph_of(function: Any) -> Any:
    """A function of TensorFlow 1's kind, as in `tf.nn.ctc_loss`, keeps only its definition."""
    if hasattr(function, "graph"):
        return function.graph
    if function not in _REBUILT:
        with tf.Graph().as_default() as outer:
            function.add_to_graph(outer)
            _REBUILT[function] = function_def_to_graph.function_def_to_graph(function.definition)
    return _REBUILT[function]


def _functions(op: tf.Operation) -> list[Any]:
    names = []
    for attribute in op.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            names += [each.name for each in tf.nest.flatten(op.get_attr(attribute.name))]
    return [op.graph._get_function(name) for name in names]


def clone(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Any:
    """Does what `op` does, on inputs that may have other shapes. No tape sees it.

    Returns:
        An op of the current graph; or eagerly, something that has its `outputs`.
    """
    if tf.executing_eagerly():
        return types.SimpleNamespace(outputs=_run(op, inputs))
    graph = tf.compat.v1.get_default_graph()
    for function in _functions(op):
        if hasattr(function, "graph"):
            graph._add_function_recursive(function)
        else:
            function.add_to_graph(graph)
    if "PyFunc" in op.type:  # Its Python function lives only as long as a graph that lists it.
        listed = (each for own in (graph, op.graph) for each in getattr(own, _PY_FUNCS, []))
        setattr(graph, _PY_FUNCS, list({id(each): each for each in listed}.values()))
    attributes = {k: v for k, v in op.node_def.attr.items() if k not in _LOCAL_ATTRIBUTES}
    dtypes = [output.dtype for output in op.outputs]
    return graph._create_op_internal(op.type, list(inputs), dtypes, None, op.name, attributes)


def _run(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if op.type == "Const":
        return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
    arguments = list(inputs), _attributes(op), context.context()
    return list(execute.quick_execute(op.type.encode(), len(op.outputs), *arguments) or ())


def _attributes(op: tf.Operation) -> tuple[Any, ...]:
    def plain(kind: str, value: Any) -> Any:
        if isinstance(value, list):
            return [plain(kind[5:-1], each) for each in value]
        if kind == "shape":
            return None if value.unknown_rank else tf.TensorShape(value).as_list()
        if kind == "type":
            return value.as_datatype_enum
        return value.name if kind == "func" else value

    pairs = ((each.name, plain(each.type, op.get_attr(each.name))) for each in op.op_def.attr)
    return tuple(part for pair in pairs for part in pair)


def placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    placeholder = tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
    handle_data_util.copy_handle_data(tensor, placeholder)
    return placeholder


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """That of the variable behind a resource handle. None for any other tensor."""
    if handle.dtype != tf.resource:
        return None
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    parts = data.shape_and_type if data is not None else []
    return tf.as_dtype(parts[0].dtype) if len(parts) == 1 else None


def read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable_dtype(handle))


def assign(handle: tf.Tensor, value: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def snapshot(handles: Iterable[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Each handle with its present value, for `restore`."""
    return [(handle, read(handle)) for handle in handles]


def restore(held: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> None:
    for handle, value in held:
        assign(handle, value)


def watch_variables(graph: Any) -> None:
    """Has the tapes, and the graph being traced, treat the variables of `graph` as used."""
    for variable in graph.variables:
        resource_variable_ops.variable_accessed(variable)


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a `ForwardAccumulator` follows any of them."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def continue_op_seeds(earlier: Any) -> None:
    """Has the current graph's stateful random ops go on from the seeds of another graph's."""
    counts = random_seed._graph_to_seed_dict
    if earlier is not None and not tf.executing_eagerly():
        counts[tf.compat.v1.get_default_graph()] = counts.get(earlier, 0)
