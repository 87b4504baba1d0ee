"""The private names behind following a graph's resources to the ops that use them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from tf_accum.internals import copies


class Use(NamedTuple):
    """An op that takes a handle.

    Attributes:
        turn: Sorts the uses into the order in which they were traced.
        name: The op's, after those of the calls, branches and loops that it is in.
    """

    op: tf.Operation
    turn: tuple[int, ...]
    name: str


def uses_in(graph: Any) -> Iterator[tuple[tf.Tensor, list[Use]]]:
    """For each resource that outlives a run of the graph: its handle, and its uses."""
    for outer, own in zip(graph.external_captures, graph.internal_captures, strict=True):
        if own.dtype == tf.resource and not tf.is_symbolic_tensor(outer):
            yield outer, list(_uses(own, (), ""))


def _uses(handle: tf.Tensor, turn: tuple[int, ...], name: str) -> Iterator[Use]:
    for op in dict.fromkeys(handle.consumers()):
        use, count = Use(op, (*turn, op._id), f"{name}/{op.name}"), len(op.inputs)
        places = [i for i, each in enumerate(op.inputs) if each is handle]
        inner = copies.inner_graphs(op)
        if not inner:
            yield use
        # A function's inputs are the last of its op's.
        for graph in inner:
            for own in (graph.inputs[i - count] for i in places if count - i <= len(graph.inputs)):
                yield from _uses(own, use.turn, use.name)
        # A loop or a copy hands each input on in its own place.
        for output in [op.outputs[i] for i in places] if len(op.outputs) == count else op.outputs:
            if output.dtype == tf.resource:
                yield from _uses(output, turn, name)


def variable_bytes(handle: tf.Tensor) -> int:
    (data,) = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return (tf.TensorShape(data.shape).num_elements() or 0) * tf.as_dtype(data.dtype).size
