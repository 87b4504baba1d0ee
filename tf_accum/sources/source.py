"""A micro-batch goes in, and gradients come out."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.sources.divisors import Term
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.losses import LossRecord, LossWatcher
from tf_accum.windows.window import Gradient


class Applied(NamedTuple):
    """One call of the optimizer.

    Attributes:
        grads: One for each of the optimizer's variables.
        weight: What the caller gave as `weight=`, if anything.
        terms: Those of the loss that led up to it.
        computed_loss: Whether that went through `compute_loss`.
        trace: What the caller gave as `trace=`.
    """

    grads: Sequence[Gradient]
    weight: Any
    terms: Sequence[Term]
    computed_loss: bool
    trace: Any = None


class Report(NamedTuple):
    """What a step did with a micro-batch of `rows` rows, a float64 scalar."""

    rows: tf.Tensor
    applied: list[Applied]
    logs: Any


@dataclasses.dataclass
class Receiver:
    """Takes the optimizer's place while a step runs.

    Attributes:
        at_once: Is told of each call as it is made.
    """

    record: LossRecord
    at_once: Callable[[Applied, tf.Tensor], None] | None
    applied: list[Applied] = dataclasses.field(default_factory=list)

    def receive(self, grads: Sequence[Gradient], weight: Any, trace: Any) -> None:
        record = self.record
        self.applied.append(Applied(grads, weight, record.terms[:], record.computed, trace))
        record.terms.clear()
        if self.at_once:
            self.at_once(self.applied[-1], record.rows)


@dataclasses.dataclass
class GradientSource:
    """Runs a model's `train_step`, with the optimizer's calls diverted. It moves no weight.

    Attributes:
        step: The method, as it was before it was overridden.
        diverting: Gives the context in which the optimizer's calls go to a receiver.
        summing: Whether the window adds up summed losses.
    """

    model: keras.Model
    step: Callable[[Any], Any]
    losses: LossWatcher
    exactness: Exactness
    diverting: Callable[[Receiver], contextlib.AbstractContextManager[None]]
    summing: bool

    @property
    def is_own(self) -> bool:
        """Whether the step is the model's own, and not Keras's."""
        return models.has_own(self.model, "train_step")

    def run(
        self,
        data: Any,
        regularisers: tf.Tensor | None = None,
        at_once: Callable[[Applied, tf.Tensor], None] | None = None,
    ) -> Report:
        record = LossRecord(rows_of(data), self.summing, regularisers)
        receiver = Receiver(record, at_once)
        with self.losses.recording(record), self.diverting(receiver):
            logs = self.step(data)
        self.exactness.check_layers()
        if len(receiver.applied) != 1 and self.model.trainable_weights:
            self.exactness.warn(
                f"train_step calls model.optimizer {len(receiver.applied)} times, and each call is "
                "one micro-batch. Call it once, and wrap other optimizers in AccumulatingOptimizer."
            )
        return Report(record.rows, receiver.applied, logs)


def rows_of(data: Any) -> tf.Tensor:
    for part in tf.nest.flatten(data):
        if part is not None and len(getattr(part, "shape", ())) > 0:
            rows = part.nrows() if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0]
            return tf.cast(rows, tf.float64)
    return tf.constant(1, tf.float64)
