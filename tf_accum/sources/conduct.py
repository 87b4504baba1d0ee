"""Finds what a step would do once a micro-batch, that it means to do once a batch."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import gradients
from tf_accum.sources.flow import KERAS, STEP, Flow, Op, identify

_WRITING_OPS = ("AssignVariable", "AssignAddVariable", "AssignSubVariable", "ResourceScatter")
_ADDING_OPS = frozenset({"Add", "AddN", "AddV2", "Sub"})
_SCALING_OPS = frozenset({"DivNoNan", "Mul", "RealDiv"})
_LINEAR_OPS = _ADDING_OPS | {"Cast", "Identity", "Mean", "Mul", "Neg", "Pack", "Reshape", "Sum"}
# No backward pass ends in one of the first, nor in one of the second for all variables at once.
_CLIPPING_OPS = frozenset({"ClipByValue", "Maximum", "Minimum", "Sign"})
_ELEMENTWISE_OPS = _SCALING_OPS | {"AddV2", "SelectV2", "Sub"}


class Conduct:
    """Listens to a `Flow`, and reports to it.

    Attributes:
        looks_back: Whether a variable, other than a metric's, was used after `note_apply`.
    """

    def __init__(self, flow: Flow) -> None:
        self.looks_back = False
        self._flow = flow
        self._has_applied = False
        self._losses: set[int] = set()
        self._normalised: set[int] = set()
        flow.listeners += [self._check_state, self._check_loss, self._note_normalising]

    def note_loss(self, loss: Any) -> None:
        """`compute_loss` has returned it."""
        self._losses.add(identify(loss))

    def note_apply(self, grads: Sequence[Any]) -> None:
        self._has_applied = True
        values = [gradients.values_of(grad) for grad in grads if grad is not None]
        ops = [self._flow.origin(each).op for each in values]
        if (
            _CLIPPING_OPS.intersection(ops)
            or (len(ops) > 1 and _ELEMENTWISE_OPS.issuperset(ops))
            or self._normalised.intersection(map(identify, values))
        ):
            self._flow.report(
                "train_step changes each micro-batch's gradients, where it would change the "
                "batch's. To clip, use the optimizer's clipnorm, global_clipnorm or clipvalue"
            )

    def check_logs(self, logs: Any) -> None:
        """Of the numbers that a step returns, only a mean can be joined with the others."""
        flow = self._flow
        for path, value in keras.tree.flatten_with_path(logs):
            is_mean = identify(value) in self._losses or flow.averaged(value) is not None
            if flow.is_from_data(value) and value.shape.rank == 0 and not is_mean:
                flow.report(
                    f"the log {'/'.join(map(str, path))!r} is taken to be a mean over the rows. "
                    "Keep it in a metric. No weight is affected"
                )
        if self.looks_back and not flow.problems:
            flow.report(
                "train_step reads a variable after it calls the optimizer, but the update comes "
                "only after the last micro-batch"
            )

    def _check_state(self, op: Op) -> None:
        flow = self._flow
        if self._has_applied:
            self.looks_back |= any(getattr(x, "dtype", None) is tf.resource for x in op.inputs)
        if op.culprit == KERAS or not op.type.startswith(_WRITING_OPS):
            return
        variable, value = op.inputs[0], op.inputs[-1]
        # Random layers keep their seeds in integers.
        if flow.origin(variable).op == "VarHandleOp" or not _is_float(value):
            return
        moves = op.type != "AssignVariableOp" or flow.origin(value).op in _ELEMENTWISE_OPS
        if moves or op.culprit in (None, STEP) or flow.is_from_data(value):
            flow.report(f"{op.culprit or STEP} changes a variable in every micro-batch")

    def _check_loss(self, op: Op) -> None:
        """A constant may scale the loss, or be added to it. So may a function of the weights."""
        is_loss = [identify(each) in self._losses for each in op.inputs]
        if op.culprit != STEP or not any(is_loss):
            return
        others = [each for each, own in zip(op.inputs, is_loss, strict=True) if not own]
        is_linear = op.type in _LINEAR_OPS or (op.type in _SCALING_OPS and not is_loss[1])
        is_square = op.type == "Mul" and not others
        if is_square or not is_linear or any(map(self._flow.is_from_data, others)):
            self._flow.report(
                "train_step changes what compute_loss returned, and the result is taken to be a "
                "mean over the same rows or tokens. Compile each term as a loss"
            )
        self._losses.update(map(identify, op.outputs))

    def _note_normalising(self, op: Op) -> None:
        if op.type == "Identity" and identify(op.inputs[0]) in self._normalised:
            self._normalised.add(identify(op.outputs[0]))
        elif op.type in _SCALING_OPS and all(map(self._flow.is_from_data, op.inputs)):
            sizes = [each.shape.num_elements() for each in op.inputs]
            if sizes.count(1) == 1:
                self._normalised.add(identify(op.outputs[0]))


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating
