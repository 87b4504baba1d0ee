"""Watches a model compute its loss, and notes each term."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.keras3.models import EXTRA_LOSS_METHOD, activity_is_averaged
from tf_accum.internals import graphs
from tf_accum.overrides import override, overriding
from tf_accum.training.weights.divisors import Share, Term, WatchedLoss, first_nonzero, is_summed


@dataclasses.dataclass
class LossRecord:
    """The loss of one batch.

    Attributes:
        counts: The rows of the batch's parts, as float64 scalars. A graph's edges and nodes,
            for one, differ in number.
        summing: Whether the window adds up summed losses.
        share: Where the batch stands.
        judged: The losses about which a survey has said all that there is to say.
        terms: Those computed so far.
        computed: Whether `compute_loss` has been called.
        rows: The first of the `counts` that is not 0.
    """

    counts: Sequence[tf.Tensor]
    summing: bool
    share: Share
    judged: Container[str] = ()
    terms: list[Term] = dataclasses.field(default_factory=list)
    computed: bool = False
    compiled_loss: Any = None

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
        override(model, "compute_loss", self._compute_loss)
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

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        record, is_own = self._record, models.has_own(self._model, "compute_loss")
        if record is None:
            return original(*args, **kwargs)
        loss = graphs.inlined(original)(*args, **kwargs)
        record.computed = True
        if is_own and loss is not record.compiled_loss:
            record.terms.append(_own_term(record))
        return loss

    def _compiled_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        record = self._record
        if record is None:
            return original(*args, **kwargs)
        watch = functools.partial(
            WatchedLoss,
            rows=record.rows,
            terms=record.terms,
            share=record.share,
            judged=record.judged,
        )
        compiled, pooling = models.compiled_loss(self._model), record.share.pooling
        with models.calling_losses_through(compiled, watch), contextlib.ExitStack() as stack:
            for each in compiled.metrics if pooling and not kinds.is_keras2(self._model) else ():
                update = functools.partial(pooling.tracked, record.rows, each.update_state)
                stack.enter_context(overriding(each, update_state=update))
            record.compiled_loss = original(*args, **kwargs)
        return record.compiled_loss

    def _extra_loss(self, original: Any, loss: Any) -> Any:
        record, total = self._record, original(loss)
        if record is None:
            return total
        for layer in models.layers_of(self._model):
            if any(loss is added for added in models.added_losses(layer)):
                term = _added_term(layer, record.rows, record.summing)
                if pooling := record.share.pooling:
                    pooling.is_possible &= term.doubt is None
                    term, total = pooling.term(term, total, record.rows, is_shared_out=True)
                    record.terms.append(term)
                    return total
                record.terms.append(term)
                if not term.summed:
                    # The layer's rows may be those of any part.
                    record.terms += [
                        term._replace(divisor=n, doubt=None) for n in record.counts[1:]
                    ]
                    return total
                # Keras shares out even a sum among the replicas.
                return total * replicas.count()
        if record.share.regularisers is None:
            return total
        return total * tf.cast(record.share.regularisers(), total.dtype)


def _own_term(record: LossRecord) -> Term:
    doubt = (
        "has terms of its own, which are taken to be divided as the compiled loss is, or else by "
        "the rows. Compile them as losses, or pass weight= to the optimizer in a train_step"
    )
    divisor = record.terms[0].divisor if record.terms else record.rows
    return Term("compute_loss", divisor, record.summing, doubt)


def _added_term(layer: keras.layers.Layer, rows: tf.Tensor, summing: bool) -> Term:
    if layer.activity_regularizer is not None:
        name = f"the activity regulariser of {layer.name!r}"
        return Term(name, rows, summed=not activity_is_averaged())
    doubt = (
        f"hides its divisor, and is taken to be a {'sum' if summing else 'mean'} over the rows. If "
        "it is one, you may filter this warning; if not, make it an output with its own loss"
    )
    return Term(f"add_loss in {layer.name!r}", rows, summing, doubt)
