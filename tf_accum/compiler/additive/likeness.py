"""Whether a step's Python has done the same for a known number of rows as for any number.

A proof is of the second trace. Code such as `loss / (x.shape[0] or 1)` gives another graph once the
rows are known, and that one is what runs.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.compiler.additive.proof import is_of_metric
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.graph import MARKER, SAVED, Graph, Node, Value
from tf_accum.compiler.rules.contents import MEASURING_OPS
from tf_accum.compiler.trace.owners import BACKWARD, STEP

_REASON = "does something else when it knows the number of rows"
# Whether these are needed depends on what is known of a shape.
_SHAPING = frozenset(
    {"BroadcastTo", "Cast", "EnsureShape", "ExpandDims", "Reshape", "Squeeze", "Transpose"}
)
_TAKING_NO_VALUES = frozenset({"OnesLike", "ZerosLike", *MEASURING_OPS})


def difference(of_any_rows: Graph, of_known_rows: Graph, parts: int) -> Cause | None:
    """For graphs as they were read, whose first `parts` inputs are the batch."""
    first, second = (list(_arithmetic(each, parts)) for each in (of_any_rows, of_known_rows))
    for own, other in zip(first, second, strict=False):
        pairs = zip(map(_number, own.inputs), map(_number, other.inputs), strict=False)
        if own.kind != other.kind or any(a is not None and a != b for a, b in pairs):
            return Cause(other.owner, _REASON, True)
    return None if len(first) == len(second) else Cause(STEP, _REASON, True)


def _arithmetic(graph: Graph, parts: int) -> Iterator[Node]:
    """The forward pass's floating-point ops on the batch's values."""
    reached, used = set(graph.inputs[:parts]), set[Node]()
    for node in reversed(graph.nodes):
        if (node in used or node.effect) and node.kind not in _TAKING_NO_VALUES:
            used.update([node, *(value.node for value in node.inputs)])
    for node in (each for each in graph.nodes if each in used):
        is_backward = node.op.name.startswith(BACKWARD) or node.kind == SAVED
        is_forward = not (is_backward or is_of_metric(node))
        if (
            is_forward
            and node.kind not in (MARKER, *_TAKING_NO_VALUES)
            and reached & set(node.inputs)
        ):
            reached.update(node.outputs)
            if node.kind not in _SHAPING and any(each.dtype.is_floating for each in node.outputs):
                yield node


def _number(value: Value) -> Any:
    """A constant scalar's value, or None."""
    while value.node and value.node.kind == "Cast":
        value = value.node.inputs[0]
    is_scalar = value.node and value.node.kind == "Const" and value.shape.rank == 0
    return repr(tf.get_static_value(value.tensor)) if is_scalar else None
