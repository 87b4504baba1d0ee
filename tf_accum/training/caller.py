"""Who calls an `AccumulatingOptimizer`, and what its gradients mean when no `TrainStep` says."""

import enum
import warnings
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks.keras3 import models
from tf_accum.training.exactness import InexactWarning


class Form(enum.Flag):
    """How `apply` was called."""

    PLAIN = 0
    AFTER_KERAS_LOSS = enum.auto()
    ZIPPED = enum.auto()
    BY_LOSS_SCALER = enum.auto()


class Caller:
    """Knows Keras's own callers by the form of their calls. Each guess comes with a warning.

    Attributes:
        model: The one that `accumulate` or a Trainer gave this optimizer to.
        lost: What a saved optimizer had that no file can hold: "driver" for such a model, or a
            function for "steps".
    """

    def __init__(self) -> None:
        self.model: Any = None
        self.lost: str | None = None
        self._in_scaler = False
        self._forms: dict[int, Form] = {}
        self._told: set[str] = set()

    def serve(self, model: Any) -> None:
        self.model, self.lost, self._in_scaler = model, None, False

    def unsaved(self) -> str | None:
        """What `lost` will be once this is saved and loaded."""
        return self.lost if self.model is None else "driver"

    def note_setting(self, name: str, value: Any) -> None:
        # A LossScaleOptimizer does this to the optimizer that it wraps.
        self._in_scaler |= name == "loss_scale_factor" and value is None

    def note_scaling(self, loss: Any) -> None:
        if not tf.is_symbolic_tensor(loss):
            is_like_keras = tf.executing_eagerly()
        elif replicas.count() == 1:
            is_like_keras = models.is_traced_by_fit()
        else:
            is_like_keras = models.is_loss_of_stock_step(loss)
        self._note(Form.AFTER_KERAS_LOSS if is_like_keras else Form.PLAIN)

    def note_pairs(self, pairs: Any) -> None:
        self._note(Form.ZIPPED if isinstance(pairs, zip) else Form.PLAIN)

    def _note(self, form: Form) -> None:
        replica = replicas.local_index()
        self._forms[replica] = self._forms.get(replica, Form.PLAIN) | form

    def take_form(self, *, by_keyword: bool) -> Form:
        """That of the call which has begun, given whether it names `trainable_variables`."""
        form = self._forms.pop(replicas.local_index(), Form.PLAIN) if self._forms else Form.PLAIN
        return form | Form.BY_LOSS_SCALER if by_keyword and self._in_scaler else form

    def weigh(self, weight: Any, form: Form, *, has_scaler: bool) -> tuple[Any, float]:
        """Returns a micro-batch's weight and scale."""
        if self.lost == "steps" or (self.lost == "driver" and weight is None):
            raise RuntimeError(
                "This optimizer was saved or copied from a model that tf_accum.accumulate had "
                "prepared, or with a function for steps. Call `tf_accum.accumulate(model, steps)` "
                "on the new model before you train it; its window is kept. Nothing was accumulated."
            )
        if weight is not None:
            return weight, 1.0
        in_scaler = Form.BY_LOSS_SCALER in form
        in_fit = Form.AFTER_KERAS_LOSS | Form.ZIPPED in form
        in_fit |= in_scaler and models.is_traced_by_fit()
        if in_scaler and has_scaler:
            raise RuntimeError(
                "There are LossScaleOptimizers both inside and outside this optimizer, and both "
                "would unscale. Compile with auto_scale_loss=False, or call tf_accum.accumulate "
                "after compile. Nothing was accumulated."
            )
        if in_scaler:
            self.tell(
                "A LossScaleOptimizer around an AccumulatingOptimizer drops single micro-batches "
                "where it should skip the update. Put it inside, or use tf_accum.accumulate."
            )
        elif in_fit:
            self.tell(
                "Keras's train_step tells an optimizer no weight, so uneven batches, masks and "
                "epoch ends are inexact, and replicas' gradients are added up. Use "
                "tf_accum.accumulate(model, steps); or, in a loop of your own, pass weight=."
            )
        elif replicas.count() > 1:
            self.tell(
                "Without weight=, every replica counts the same and their gradients are averaged. "
                "Give each the gradient of its own mean loss, and its rows or tokens as weight."
            )
        # Keras has divided each replica's loss by the number of replicas.
        return 1.0, float(replicas.count()) if in_fit else 1.0

    def tell(self, message: str, category: type[Warning] = InexactWarning) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, category, stacklevel=4)
