"""Follows a micro-batch's rows through the ops of a step, eagerly or as they are traced.

It changes nothing, and runs nothing twice. It can show that rows meet, but not that they never do:
it does not look inside a `tf.function`, a branch, a loop or a Python op.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import gradients
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import tapes
from tf_accum.sources import row_axis
from tf_accum.sources.row_axis import Fate

_SHAPE_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size"})
_WRITING_OPS = ("AssignVariable", "AssignAddVariable", "AssignSubVariable", "ResourceScatter")
_COPYING_OPS = frozenset({"Cast", "Identity"})
# No backward pass ends in one of the first, nor in one of the second for all variables at once.
_CLIPPING_OPS = frozenset({"ClipByValue", "Maximum", "Minimum", "Sign"})
_SCALING_OPS = frozenset({"AddV2", "DivNoNan", "Mul", "RealDiv", "SelectV2", "Sub"})
# A tensor of the data, or from Keras's own code: if its rows are anywhere, they come first.
_FIRST = object()
_KERAS, _METRIC = "Keras's own code", "a metric"


class _Pooled(NamedTuple):
    """A summary of the rows. It does no harm until it meets a row again."""

    culprit: str


class Origin(NamedTuple):
    """The op that made a tensor, but for copies; and its inputs, if the tensor holds integers."""

    op: str
    inputs: Sequence[Any]


class Flow:
    """An observer of ops.

    Attributes:
        rows: The micro-batch's, if the graph knows them.
        problems: Each says who does what, that the whole batch would not.
        looks_back: Whether a variable, other than a metric's, was used after `note_apply`.
    """

    def __init__(self, data: Any, masked: bool) -> None:
        """`masked` says whether the model can hide padding."""
        parts = [part for part in tf.nest.flatten(data) if tf.is_tensor(part)]
        self.rows = next((p.shape[0] for p in parts if p.shape.rank and p.shape[0]), None)
        self.problems: dict[str, None] = {}
        self.looks_back = False
        self._masked = masked
        self._marks: dict[int, Any] = {}
        for part in parts:
            for tensor in tf.nest.flatten(part, expand_composites=True):
                if part.shape.rank != 0:
                    self._marks[tapes.tensor_id(tensor)] = _FIRST if tensor is part else Fate.LOST
        self._origins: dict[int, Origin] = {}
        self._places: list[str] = []
        self._has_met_layer = self._has_applied = False

    def observing(self) -> contextlib.AbstractContextManager[None]:
        return tapes.observe_ops(self._on_op)

    @contextlib.contextmanager
    def within(self, culprit: str = _KERAS) -> Iterator[None]:
        """Names whose code runs meanwhile, outside any layer."""
        self._places.append(culprit)
        try:
            yield
        finally:
            self._places.pop()

    def within_metric(self) -> contextlib.AbstractContextManager[None]:
        return self.within(_METRIC)

    def note_apply(self, grads: Sequence[Any]) -> None:
        self._has_applied = True
        ops = [self.origin(gradients.values_of(grad)).op for grad in grads if grad is not None]
        if _CLIPPING_OPS.intersection(ops) or (len(ops) > 1 and _SCALING_OPS.issuperset(ops)):
            self.problems[
                "train_step changes each micro-batch's gradients, where it would change the "
                "batch's. To clip, use the optimizer's clipnorm, global_clipnorm or clipvalue"
            ] = None

    def origin(self, tensor: Any) -> Origin:
        return self._origins.get(_id(tensor), Origin("", ()))

    def is_from_data(self, tensor: Any) -> bool:
        return _id(tensor) in self._marks

    def _culprit(self) -> str | None:
        """Who runs now. None in the backward pass, and in the rest of the step's own code."""
        if self._places and self._places[-1] == _METRIC:
            return _METRIC
        if (layer := models.running_layer()) is not None:
            self._has_met_layer = True
            if models.is_stock(layer) and not isinstance(layer, keras.Model | keras.layers.Lambda):
                return _KERAS
            return f"{'model' if isinstance(layer, keras.Model) else 'layer'} {layer.name!r}"
        if self._places:
            return self._places[-1]
        return None if self._has_met_layer else "the model's step"

    def _on_op(self, op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        op, culprit = tf.compat.as_str(op), self._culprit()
        if culprit != _METRIC and op not in _SHAPE_OPS:
            self._note_state(op, inputs, culprit)
            mark = self._mark(op, inputs, attrs, outputs[0], culprit) if outputs else None
            for output in outputs or ():
                if op in _COPYING_OPS:
                    self._origins[_id(output)] = self.origin(inputs[0])
                else:
                    self._origins[_id(output)] = Origin(op, inputs if _is_index(output) else ())
                if mark is not None:
                    self._marks[_id(output)] = mark
        return outputs  # In a graph, the next observer is given what this one returns.

    def _note_state(self, op: str, inputs: Sequence[Any], culprit: str | None) -> None:
        if self._has_applied:
            self.looks_back |= any(getattr(each, "dtype", None) is tf.resource for each in inputs)
        if culprit == _KERAS or not op.startswith(_WRITING_OPS) or _is_index(inputs[-1]):
            return
        is_new = self.origin(inputs[0]).op == "VarHandleOp"
        if not is_new and (culprit is None or self.is_from_data(inputs[-1])):
            who = culprit or "the model's step"
            self.problems[f"{who} changes a variable in every micro-batch"] = None

    def _mark(
        self, op: str, inputs: Sequence[Any], attrs: Any, output: Any, culprit: str | None
    ) -> Any:
        marks = {
            i: self._marks[_id(each)] for i, each in enumerate(inputs) if self.is_from_data(each)
        }
        pooled = next((mark for mark in marks.values() if isinstance(mark, _Pooled)), None)
        rowed = {i: mark for i, mark in marks.items() if not isinstance(mark, _Pooled)}
        if culprit is None or culprit == _KERAS:
            if pooled and rowed and culprit:
                self._note_mixing(pooled.culprit)
            return _FIRST if rowed else pooled
        if not rowed:
            orders_rows = op == "RandomShuffle" and output.shape[:1] == [self.rows]
            return _Pooled(culprit) if orders_rows else pooled
        if pooled:
            self._note_mixing(pooled.culprit)
        if op == "RaggedTensorToTensor" and not self._masked and _infers_width(inputs[0]):
            self.problems[
                f"{culprit} pads ragged rows to the longest of each micro-batch, with no mask. "
                "Give to_tensor a shape, or mask the padding"
            ] = None
        axes = {}
        for i, mark in rowed.items():
            shape = inputs[i].shape
            if mark is _FIRST and shape.rank and shape[0] in (None, self.rows):
                axes[i] = 0
            elif isinstance(mark, int):
                axes[i] = mark
        if not axes:
            return _FIRST if op == "RaggedTensorToTensor" else Fate.LOST

        def attr(name: str) -> Any:
            if tf.is_symbolic_tensor(output):
                return output.op.get_attr(name)
            return dict(zip(attrs[::2], attrs[1::2], strict=True)).get(name)

        fate = row_axis.follow(op, inputs, axes, attr, output)
        if fate is Fate.MIXED:
            self._note_mixing(culprit)
        return (
            _Pooled(culprit) if fate is Fate.POOLED else Fate.LOST if fate is Fate.MIXED else fate
        )

    def _note_mixing(self, culprit: str) -> None:
        self.problems[
            f"{culprit} mixes the rows of a batch, and sees only those of one micro-batch"
        ] = None


def _id(value: Any) -> int:
    return tapes.tensor_id(value) if isinstance(value, tf.Tensor) else -1


def _is_index(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_integer


def _infers_width(shape: Any) -> bool:
    sizes = tf.get_static_value(shape)
    return sizes is not None and (sizes.ndim == 0 or sizes[1] < 0)
