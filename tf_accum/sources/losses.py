"""Watches a model compute its loss, and notes each term."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import override
from tf_accum.sources.divisors import Term, WatchedLoss, is_summed


@dataclasses.dataclass
class LossRecord:
    """The loss of one micro-batch.

    Attributes:
        rows: The micro-batch's, as a float64 scalar.
        summing: Whether the window adds up summed losses.
        regularisers: The part of the weight regularisers to keep, or None for all.
        terms: Those computed so far.
        computed: Whether `compute_loss` has been called.
    """

    rows: tf.Tensor
    summing: bool
    regularisers: tf.Tensor | None
    terms: list[Term] = dataclasses.field(default_factory=list)
    computed: bool = False
    compiled_loss: Any = None


def reduction_of(model: keras.Model) -> str:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return "SUM" if losses and all(map(is_summed, losses)) else "MEAN"


class LossWatcher:
    """Overrides methods on one model instance. They only pass calls on, except in `recording`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._records: dict[int, LossRecord] = {}
        override(model, "compute_loss", self._compute_loss)
        override(model, models.EXTRA_LOSS_METHOD, self._extra_loss)

    @contextlib.contextmanager
    def recording(self, record: LossRecord) -> Iterator[None]:
        """Fills `record` with what this replica computes meanwhile."""
        compiled = models.compiled_loss(self._model)
        if compiled is not None and "call" not in vars(compiled):
            override(compiled, "call", functools.partial(self._compiled_loss, compiled))
        replica = replicas.local_index()
        self._records[replica] = record
        try:
            yield
        finally:
            self._records.pop(replica, None)

    @property
    def _record(self) -> LossRecord | None:
        return self._records.get(replicas.local_index()) if self._records else None

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if record := self._record:
            record.computed = True
            if loss is not record.compiled_loss and models.has_own(self._model, "compute_loss"):
                doubt = (
                    "has terms of its own, which are taken to be divided as the compiled loss is, "
                    "or else by the rows. Compile them as losses, or pass weight= to the optimizer "
                    "in a train_step"
                )
                divisor = record.terms[0].divisor if record.terms else record.rows
                record.terms.append(Term("compute_loss", divisor, record.summing, doubt))
        return loss

    def _compiled_loss(self, compiled: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        record = self._record
        if record is None:
            return original(*args, **kwargs)
        watch = functools.partial(WatchedLoss, rows=record.rows, terms=record.terms)
        with models.calling_losses_through(compiled, watch):
            record.compiled_loss = original(*args, **kwargs)
        return record.compiled_loss

    def _extra_loss(self, original: Any, loss: Any) -> Any:
        record, total = self._record, original(loss)
        if record is None:
            return total
        for layer in models.layers_of(self._model):
            if any(loss is added for added in models.added_losses(layer)):
                term = _added_term(layer, record.rows, record.summing)
                record.terms.append(term)
                # Keras shares out even a sum among the replicas.
                return total * replicas.count() if term.summed else total
        if record.regularisers is None:
            return total
        return total * tf.cast(record.regularisers, total.dtype)


def _added_term(layer: keras.layers.Layer, rows: tf.Tensor, summing: bool) -> Term:
    if layer.activity_regularizer is not None:
        name = f"the activity regulariser of {layer.name!r}"
        return Term(name, rows, summed=not models.activity_is_averaged())
    doubt = (
        f"hides its divisor, and is taken to be a {'sum' if summing else 'mean'} over the rows. If "
        "it is one, you may filter this warning; if not, make it an output with its own loss"
    )
    return Term(f"add_loss in {layer.name!r}", rows, summing, doubt)
