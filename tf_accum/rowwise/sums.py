"""Recognises the summaries of rows that micro-batches can add up."""

from collections.abc import Iterator

import tensorflow as tf

from tf_accum.rowwise.analysis import Analysis
from tf_accum.rowwise.marks import Count

_ADDING = frozenset({"Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Sub"})
# An op, and whether its constant comes first.
_SCALING = {("Mul", False), ("Mul", True), ("RealDiv", False)}


def averaged_rows(analysis: Analysis, scalar: tf.Tensor) -> list[tf.Tensor] | None:
    """The tensors with rows, if `scalar` is their plain means times constants, and added."""
    found = [_reduced(analysis, term, "Mean") for term in _terms(analysis, scalar)]
    return None if any(each is None for each in found) else found


def summed_rows(analysis: Analysis, write: tf.Operation) -> list[tf.Tensor] | None:
    """The tensors with rows, if the op only adds their sums or sizes to a variable."""
    handle, value = write.inputs[0], write.inputs[-1]
    if write.type == "AssignVariableOp":
        parts = list(value.op.inputs) if value.op.type == "AddV2" else []
        old = [each for each in parts if _reads(each, handle)]
        if len(old) != 1:
            return None
        value = parts[parts[0] is old[0]]
    elif write.type != "AssignAddVariableOp":
        return None
    terms = [x for x in _terms(analysis, value) if not _is_count(analysis, x)]
    found = [_reduced(analysis, term, "Sum") for term in terms]
    return None if any(each is None for each in found) else found


def _terms(analysis: Analysis, total: tf.Tensor) -> Iterator[tf.Tensor]:
    op, parts = total.op, list(total.op.inputs)
    constant = [tf.get_static_value(each) is not None for each in parts]
    if constant.count(True) == 1 and (op.type, constant[0]) in _SCALING:
        parts = [parts[constant[0]]]
    elif op.type not in _ADDING or (op.type == "Cast" and not total.dtype.is_floating):
        yield total
        return
    for part in parts:
        yield from _terms(analysis, part)


def _reduced(analysis: Analysis, summary: tf.Tensor, op: str) -> tf.Tensor | None:
    if summary.op.type != op or summary.name in analysis.rows:
        return None
    values = summary.op.inputs[0]
    return values if values.name in analysis.rows else None


def _is_count(analysis: Analysis, tensor: tf.Tensor) -> bool:
    sizes = analysis.sizes.get(tensor.name)
    return sizes is not None and all(isinstance(each, Count) for each in sizes.flat)


def _reads(tensor: tf.Tensor, handle: tf.Tensor) -> bool:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "ReadVariableOp" and tensor.op.inputs[0] is handle
