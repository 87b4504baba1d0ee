"""Watches a model compute its loss, and notes each term."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.keras3.models import EXTRA_LOSS_METHOD, activity_is_averaged
from tf_accum.internals import graphs
from tf_accum.overrides import override, overriding
from tf_accum.training.losses.terms import Share, Term, WatchedLoss, first_nonzero, is_summed


@dataclasses.dataclass
class LossRecord:
    """The loss of one batch.

    Attributes:
        counts: The rows of the batch's parts, as float64 scalars. A graph's edges and nodes,
            for one, differ in number.
        summing: Whether the window adds up summed losses.
        share: Where the batch stands.
        terms: Those computed so far.
        rows: The first of the `counts` that is not 0.
    """

    counts: Sequence[tf.Tensor]
    summing: bool
    share: Share
    terms: list[Term] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows = first_nonzero(self.counts)

    def reachable_terms(self) -> list[Term]:
        return [term for term in self.terms if graphs.is_reachable(term.divisor)]


def reduction_of(model: keras.Model) -> str:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return "SUM" if losses and all(map(is_summed, losses)) else "MEAN"


class LossWatcher:
    """Overrides methods on one model instance. They only pass calls on, except in `recording`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._records: dict[int, LossRecord] = {}
        self._watched: Any = None
        if hasattr(model, EXTRA_LOSS_METHOD):  # Keras 2 has none.
            override(model, EXTRA_LOSS_METHOD, self._extra_loss)

    @contextlib.contextmanager
    def recording(self, record: LossRecord) -> Iterator[None]:
        """Fills `record` with what this replica computes meanwhile."""
        owner, method = models.way_to_compiled_loss(self._model)
        if owner is not None and owner is not self._watched:
            self._watched = owner
            override(owner, method, self._compiled_loss)
        replica = replicas.local_index()
        self._records[replica] = record
        try:
            yield
        finally:
            self._records.pop(replica, None)

    @property
    def _record(self) -> LossRecord | None:
        return self._records.get(replicas.local_index()) if self._records else None

    def _compiled_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        record = self._record
        if record is None:
            return original(*args, **kwargs)

        def watch(loss: Any, _output: str) -> WatchedLoss:
            return WatchedLoss(loss, record.rows, record.terms, record.share)

        compiled, pooling = models.compiled_loss(self._model), record.share.pooling
        with models.calling_losses_through(compiled, watch), contextlib.ExitStack() as stack:
            for each in compiled.metrics if pooling and not kinds.is_keras2(self._model) else ():
                update = functools.partial(pooling.tracked, record.rows, each.update_state)
                stack.enter_context(overriding(each, update_state=update))
            return original(*args, **kwargs)

    def _extra_loss(self, original: Any, loss: Any) -> Any:
        record, total = self._record, original(loss)
        if record is None:
            return total
        for layer in models.layers_of(self._model):
            if any(loss is added for added in models.added_losses(layer)):
                # What `add_loss` has divided by is hidden, unless Keras has called it.
                is_known = layer.activity_regularizer is not None
                term = Term(record.rows, not activity_is_averaged() if is_known else record.summing)
                if pooling := record.share.pooling:
                    pooling.is_possible &= is_known
                    term, total = pooling.term(term, total, record.rows, is_shared_out=True)
                elif term.summed:  # Keras shares out even a sum among the replicas.
                    total *= replicas.count()
                record.terms.append(term)
                break
        return total
