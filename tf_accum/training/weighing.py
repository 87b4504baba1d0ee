"""Weighs each micro-batch of a model's `train_step` by what its loss divided by."""

import dataclasses
import functools
import threading
from typing import Any

import keras
import tensorflow as tf

from tf_accum.internals import models
from tf_accum.training.divisors import Term, WatchedLoss, is_summed
from tf_accum.training.engine import NEGLIGIBLE_WEIGHT, Engine
from tf_accum.training.exactness import Exactness
from tf_accum.training.optimizer import AccumulatingOptimizer, engine_of

_activity_is_averaged = functools.cache(models.activity_is_averaged)


@dataclasses.dataclass
class _Seen:
    """What one call of `train_step` has done so far."""

    rows: tf.Tensor
    terms: list[Term] = dataclasses.field(default_factory=list)
    compiled_loss: Any = None
    losses_computed: int = 0
    applies: int = 0


def reduction_of(model: keras.Model) -> str:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return "SUM" if losses and all(map(is_summed, losses)) else "MEAN"


class Weighing:
    """Overrides methods on one model instance. They do nothing once it has another optimizer.

    Attributes:
        regulariser_share: With summed losses, the part of the weight regularisers that this
            micro-batch carries. By default the first of a window carries all.
    """

    def __init__(self, model: keras.Model) -> None:
        self.exactness = Exactness()
        self.regulariser_share: Any = None
        self._model = model
        # Each replica runs `train_step` in a thread of its own.
        self._local = threading.local()
        for name, method in (
            ("train_step", self._train_step),
            ("compute_loss", self._compute_loss),
            (models.EXTRA_LOSS_METHOD, self._extra_loss),
        ):
            override(model, name, method)

    @property
    def optimizer(self) -> AccumulatingOptimizer | None:
        optimizer = self._model.optimizer
        drives = isinstance(optimizer, AccumulatingOptimizer) and self._engine.driver is self
        return optimizer if drives else None

    @property
    def _engine(self) -> Engine:
        return engine_of(self._model.optimizer)

    @property
    def _seen(self) -> _Seen | None:
        return getattr(self._local, "seen", None)

    @property
    def _summing(self) -> bool:
        return self._engine.reduction == "SUM"

    def variables(self) -> list[Any]:
        return self._model.trainable_weights

    def _train_step(self, original: Any, data: Any) -> Any:
        if self.optimizer is None:
            return original(data)
        compiled = models.compiled_loss(self._model)
        if compiled is not None and "call" not in vars(compiled):
            override(compiled, "call", functools.partial(self._compiled_loss, compiled))
        seen = self._local.seen = _Seen(_rows(data))
        try:
            logs = original(data)
        finally:
            self._local.seen = None
        self.exactness.check_layers(self._model)
        if seen.applies != 1 and self.variables():
            self.exactness.warn(
                f"train_step calls model.optimizer {seen.applies} times, and each call is one "
                "micro-batch. Call it once, and wrap other optimizers in AccumulatingOptimizer."
            )
        return logs

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if seen := self._seen:
            seen.losses_computed += 1
            custom = type(self._model).compute_loss is not keras.Model.compute_loss
            if custom and loss is not seen.compiled_loss:
                doubt = (
                    "has terms of its own, which are taken to be divided as the compiled loss is, "
                    "or else by the rows. Compile them as losses, or pass weight= to the optimizer "
                    "in a train_step"
                )
                divisor = seen.terms[0].divisor if seen.terms else seen.rows
                seen.terms.append(Term("compute_loss", divisor, self._summing, doubt))
        return loss

    def _compiled_loss(self, compiled: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        seen = self._seen
        if seen is None:
            return original(*args, **kwargs)
        watch = functools.partial(WatchedLoss, rows=seen.rows, terms=seen.terms)
        with models.calling_losses_through(compiled, watch):
            seen.compiled_loss = original(*args, **kwargs)
        return seen.compiled_loss

    def _extra_loss(self, original: Any, loss: Any) -> Any:
        seen, total = self._seen, original(loss)
        if seen is None:
            return total
        for layer in models.layers_of(self._model):
            if any(loss is added for added in models.added_losses(layer)):
                term = _added_term(layer, seen.rows, self._summing)
                seen.terms.append(term)
                # Keras shares out even a sum among the replicas.
                return total * _replicas() if term.summed else total
        if not self._summing:
            return total
        share = self.regulariser_share
        if share is None:
            self._model.optimizer.build(self.variables())
            share = self._model.optimizer.num_accumulated() == 0
        return total * tf.cast(share, total.dtype)

    def weigh(self, weight: Any) -> tuple[Any, Any] | None:
        seen = self._seen
        if seen is None:
            return None
        seen.applies += 1
        terms, seen.terms = seen.terms, []
        # Keras divides each replica's mean by the number of replicas, and the window must not.
        if weight is not None:
            return weight, float(1 if self._summing else _replicas())
        if not seen.losses_computed:
            self.exactness.warn(
                "train_step computes its loss without compute_loss, which hides the weight, so "
                "micro-batches count by their rows. Pass weight= to the optimizer."
            )
        self._check(terms, seen.rows)
        alike = [term for term in terms if term.summed == self._summing] or terms
        weight = tf.maximum(alike[0].divisor if alike else seen.rows, NEGLIGIBLE_WEIGHT)
        if self._summing:
            return weight, 1 / weight
        # The gradient of a mean over no rows may be NaN.
        return tf.where(seen.rows > 0, weight, 0), float(_replicas())

    def _check(self, terms: list[Term], rows: tf.Tensor) -> None:
        for term in terms:
            if term.doubt:
                self.exactness.warn(f"{term.name} {term.doubt}.")
        means = [term for term in terms if not term.summed]
        sums = [term for term in terms if term.summed]
        if means and sums:
            self.exactness.warn(
                f"{sums[0].name} is a sum and {means[0].name} a mean, and a micro-batch has only "
                "one weight. Give them the same reduction."
            )
        elif len(means) > 1:
            self._watch(
                f"{' and '.join(term.name for term in means)} divide by numbers that are not "
                "proportional from one micro-batch to the next, and a micro-batch has only one "
                'weight: that of the first. Use reduction="sum" for every output with fixed '
                "loss_weights, or give all terms the same mask.",
                [term.divisor for term in means],
            )
        for term in means:
            if term.counts_padding:
                self._watch(
                    f"{term.name} divides by the padded length, which differs between "
                    "micro-batches and would be the longest in a large batch. Give the loss "
                    'reduction="mean_with_sample_weight", or mask the padding.',
                    [term.divisor, rows],
                )

    def _watch(self, message: str, numbers: list[tf.Tensor]) -> None:
        self.exactness.watch_proportions(message, numbers, self._engine.variables.device())


def override(target: Any, name: str, method: Any) -> None:
    """Has `target.name(...)` call `method(original, ...)`, on this instance only."""
    original = getattr(target, name)

    @functools.wraps(original)
    def overriding(*args: Any, **kwargs: Any) -> Any:
        return method(original, *args, **kwargs)

    vars(target)[name] = overriding


def _added_term(layer: keras.layers.Layer, rows: tf.Tensor, summing: bool) -> Term:
    if layer.activity_regularizer is not None:
        name = f"the activity regulariser of {layer.name!r}"
        return Term(name, rows, summed=not _activity_is_averaged())
    doubt = (
        f"hides its divisor, and is taken to be a {'sum' if summing else 'mean'} over the rows. If "
        "it is one, you may filter this warning; if not, make it an output with its own loss"
    )
    return Term(f"add_loss in {layer.name!r}", rows, summing, doubt)


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _rows(data: Any) -> tf.Tensor:
    for part in tf.nest.flatten(data):
        if part is not None and len(getattr(part, "shape", ())) > 0:
            rows = part.nrows() if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0]
            return tf.cast(rows, tf.float64)
    return tf.constant(1, tf.float64)
