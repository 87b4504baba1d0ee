"""Reads a backward graph: what an op depends on, and which inputs cannot be approximated."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

_MATCHING_OPS = {"Equal", "MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"}

# The position of the input that an op divides by, or that is itself a reciprocal.
_DIVISORS = {
    "Div": 1,
    "DivNoNan": 1,
    "RealDiv": 1,
    "Xdivy": 1,
    "Reciprocal": 0,
    "ReciprocalGrad": 0,
    "RsqrtGrad": 0,
    "SqrtGrad": 0,
}


def ancestors(ops: Iterable[tf.Operation], *, floats_only: bool = False) -> set[tf.Operation]:
    """Returns `ops` and all that they wait for; with `floats_only`, all whose floats they use."""
    found = set(ops)
    pending = list(found)
    while pending:
        op = pending.pop()
        parents = [tensor.op for tensor in op.inputs if tensor.dtype.is_floating or not floats_only]
        for parent in parents if floats_only else [*parents, *op.control_inputs]:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def fragile_inputs(ops: set[tf.Operation], inputs: set[tf.Operation]) -> set[tf.Operation]:
    """Returns the `inputs` in which a small error makes a large one in the results of `ops`."""
    return inputs & ancestors(
        (tensor.op for op in ops for tensor in _fragile_operands(op, inputs)), floats_only=True
    )


def _fragile_operands(op: tf.Operation, inputs: set[tf.Operation]) -> Iterator[tf.Tensor]:
    if op.type in _DIVISORS:
        yield op.inputs[_DIVISORS[op.type]]
    elif op.type in _MATCHING_OPS and op.inputs[0].dtype.is_floating:
        # A maximum's gradient goes to the input that equals the result.
        pair = op.inputs[:2]
        if all(inputs & ancestors([tensor.op], floats_only=True) for tensor in pair):
            yield from pair
    elif op.type == "Mul":
        # Such as 1 / deviation, where one padded row's would set the scale for all the others.
        for tensor in op.inputs:
            if tensor.op in inputs and _is_broadcast(tensor.shape, op.outputs[0].shape):
                yield tensor


def _is_broadcast(shape: tf.TensorShape, result: tf.TensorShape) -> bool:
    if shape.rank is None or result.rank is None:
        return False
    sizes = [1] * (result.rank - shape.rank) + shape.as_list()
    return any(size == 1 and full != 1 for size, full in zip(sizes, result, strict=True))
