"""Follows a micro-batch's rows through the ops of a step, eagerly or as they are traced.

It changes nothing, and runs nothing twice. It can show that rows meet, but not that they never do:
it does not look inside a `tf.function`, a branch, a loop or a Python op.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.internals import tapes
from tf_accum.sources import row_axis
from tf_accum.sources.row_axis import Fate

KERAS, STEP = "Keras's own code", "the model's step"
# Ops that take nothing from their input's values, or only check them.
_IDLE_OPS = frozenset({"Assert", "Rank", "Shape", "ShapeN", "Size"})
_COPYING_OPS = frozenset({"Cast", "Identity"})
_ORDERING_OPS = frozenset({"RandomShuffle", "StatelessShuffle", "TopKV2"})
# A tensor of the data, or from Keras's own code: if its rows are anywhere, they come first.
_FIRST = object()


class _Pooled(NamedTuple):
    """A summary of the rows. It does no harm until it meets a row again."""

    culprit: str


class Origin(NamedTuple):
    """The op that made a tensor, but for copies; and its inputs, for integers and means."""

    op: str
    inputs: Sequence[Any] = ()


class Op(NamedTuple):
    """One that has run or been traced. `culprit` is None in the backward pass and after it."""

    type: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    culprit: str | None


class Flow:
    """An observer of ops.

    Attributes:
        rows: The micro-batch's, if the graph knows them.
        problems: Each says who does what, that the whole batch would not.
        pads: Whether anything has padded ragged rows to the micro-batch's longest.
        listeners: Each is called with every `Op` that is not a metric's.
        metric_listeners: Likewise, for those that are.
    """

    def __init__(self, data: Any, *, masked: bool, step_is_own: bool) -> None:
        """`masked` says whether the model can hide padding."""
        parts = [part for part in tf.nest.flatten(data) if tf.is_tensor(part)]
        self.rows = next((p.shape[0] for p in parts if p.shape.rank and p.shape[0]), None)
        self.problems: dict[str, None] = {}
        self.pads = False
        self.listeners: list[Any] = []
        self.metric_listeners: list[Any] = []
        self._masked, self._step_is_own = masked, step_is_own
        self._marks: dict[int, Any] = {}
        for part in parts:
            for tensor in tf.nest.flatten(part, expand_composites=True):
                if part.shape.rank != 0:
                    self._marks[identify(tensor)] = _FIRST if tensor is part else Fate.LOST
        self._origins: dict[int, Origin] = {}
        # Who runs, from the outermost, and whether it is a metric that keeps its state.
        self._places: list[tuple[str, bool]] = []
        self._has_met_layer = False

    def observing(self) -> contextlib.AbstractContextManager[None]:
        return tapes.observe_ops(self._on_op)

    @contextlib.contextmanager
    def within(self, culprit: str = KERAS, *, is_metric: bool = False) -> Iterator[None]:
        """Names whose code runs meanwhile, outside any layer. A metric's is not followed."""
        self._places.append((culprit, is_metric))
        try:
            yield
        finally:
            self._places.pop()

    def report(self, problem: str) -> None:
        self.problems[problem] = None

    def note_summary(self, tensor: Any) -> None:
        """It comes from the data by a way that was not followed."""
        self._marks[identify(tensor)] = _Pooled(KERAS)

    def origin(self, tensor: Any) -> Origin:
        return self._origins.get(identify(tensor), Origin(""))

    def is_from_data(self, tensor: Any) -> bool:
        return identify(tensor) in self._marks

    def has_rows(self, tensor: Any, *, first: bool = False) -> bool:
        """Whether it may still have each row's own entries; if `first`, on its first axis."""
        mark = self._marks.get(identify(tensor))
        if mark is None or isinstance(mark, _Pooled):
            return False
        return not (first and isinstance(mark, int) and mark > 0)

    def averaged(self, scalar: Any) -> Any:
        """The rows' own values of which `scalar` is the plain mean, or None."""
        origin = self.origin(scalar)
        return origin.inputs[0] if origin.op == "Mean" and self.has_rows(origin.inputs[0]) else None

    def _culprit(self) -> str | None:
        if (layer := models.running_layer()) is not None:
            self._has_met_layer = True
            if models.is_stock(layer) and not isinstance(layer, keras.Model | keras.layers.Lambda):
                return KERAS
            return f"{'model' if isinstance(layer, keras.Model) else 'layer'} {layer.name!r}"
        if self._places:
            return self._places[-1][0]
        is_forward = not self._has_met_layer or (self._step_is_own and tapes.any_tape_entered())
        return STEP if is_forward else None

    def _on_op(self, name: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        name = tf.compat.as_str(name)
        if self._places and self._places[-1][1]:
            for listener in self.metric_listeners:
                listener(Op(name, inputs, outputs or (), self._places[-1][0]))
        elif name not in _IDLE_OPS and not _is_guarded_assertion(name, outputs):
            op = Op(name, inputs, outputs or (), self._culprit())
            mark = self._mark(op, attrs) if outputs else None
            for output in op.outputs:
                kept = inputs if name == "Mean" or output.dtype.is_integer else ()
                origin = self.origin(inputs[0]) if name in _COPYING_OPS else Origin(name, kept)
                self._origins[identify(output)] = origin
                if mark is not None:
                    # Such as a loss, once Keras has reduced it. A loop keeps rows in variants.
                    is_number = output.shape.rank == 0 and output.dtype != tf.variant
                    reduced = mark is _FIRST and is_number
                    self._marks[identify(output)] = _Pooled(KERAS) if reduced else mark
            for listener in self.listeners:
                listener(op)
        return outputs  # In a graph, the next observer is given what this one returns.

    def _mark(self, op: Op, attrs: Any) -> Any:
        found = enumerate(self._marks.get(identify(each)) for each in op.inputs)
        marks = {place: mark for place, mark in found if mark is not None}
        pools = [mark for mark in marks.values() if isinstance(mark, _Pooled)]
        pooled = next((mark for mark in pools if mark.culprit != KERAS), None)
        rowed = {place: mark for place, mark in marks.items() if not isinstance(mark, _Pooled)}
        if not rowed:
            return pooled or next(iter(pools), None)
        if pooled and op.culprit:
            self._report_mixing(pooled.culprit)
        if op.type == "RaggedTensorToTensor" and op.culprit:
            self._note_padding(op)
            return _FIRST
        if op.culprit is None or op.culprit == KERAS:
            return _FIRST
        fate = self._follow(op, attrs, rowed)
        if fate is Fate.MIXED:
            self._report_mixing(op.culprit)
            return Fate.LOST
        return _Pooled(op.culprit) if fate is Fate.POOLED else fate

    def _follow(self, op: Op, attrs: Any, marks: dict[int, Any]) -> int | Fate:
        inputs, output = op.inputs, op.outputs[0]
        axes = {}
        for place, mark in marks.items():
            shape = inputs[place].shape
            if mark is _FIRST and shape.rank and shape[0] in (None, self.rows):
                axes[place] = 0
            elif isinstance(mark, int):
                axes[place] = mark
        if not axes or (len(op.outputs) > 1 and output.shape.rank == 0):
            return Fate.LOST
        reorders = op.type == "GatherV2" and self.origin(inputs[1]).op in _ORDERING_OPS
        if reorders and axes.get(0) in (row_axis.axes_in(inputs[2], inputs[0].shape.rank) or ()):
            return Fate.MIXED

        def attr(name: str) -> Any:
            if tf.is_symbolic_tensor(output):
                return output.op.get_attr(name)
            return dict(zip(attrs[::2], attrs[1::2], strict=True)).get(name)

        return row_axis.follow(op.type, inputs, axes, attr, output)

    def _note_padding(self, op: Op) -> None:
        sizes = tf.get_static_value(op.inputs[0])
        if sizes is None or (sizes.ndim and sizes[1] >= 0):
            return
        self.pads = True
        layer = models.running_layer()
        who = op.culprit if layer is None else f"layer {layer.name!r}"
        if not self._masked and who != KERAS:
            self.report(
                f"{who} pads ragged rows to the longest of each micro-batch, with no mask. Give it "
                "a fixed length, or mask the padding"
            )

    def _report_mixing(self, culprit: str) -> None:
        self.report(f"{culprit} mixes the rows of a batch, and sees only those of one micro-batch")


def identify(value: Any) -> int:
    return tapes.tensor_id(value) if isinstance(value, tf.Tensor) else -1


def _is_guarded_assertion(name: str, outputs: Any) -> bool:
    return name in ("If", "StatelessIf") and all(each.dtype == tf.bool for each in outputs)
