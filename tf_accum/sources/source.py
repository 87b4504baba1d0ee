"""A micro-batch goes in, and gradients come out. This is the only part that XLA compiles."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import replicas, rows, tracing
from tf_accum.frameworks import models
from tf_accum.internals import graphs
from tf_accum.rowwise import draws
from tf_accum.sources import logs, lookups
from tf_accum.sources.divisors import Share, Term
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.flow import Flow
from tf_accum.sources.losses import LossRecord, LossWatcher
from tf_accum.sources.scope import CannotSplit
from tf_accum.sources.survey import Survey
from tf_accum.windows.window import Gradient


@dataclasses.dataclass(frozen=True)
class _Untouched:
    """Carries a value through a trace, which would copy a dict."""

    value: Any


class Applied(NamedTuple):
    """One call of the optimizer.

    Attributes:
        grads: One for each of the optimizer's variables.
        weight: What the caller gave as `weight=`, if anything.
        terms: Those of the loss that led up to it.
        computed_loss: Whether that went through `compute_loss`.
        shrunk: What the loss was multiplied by, beside any loss scale.
        keys: By the variable's place, the `lookups.keys_of` the sparse gradients that have any.
        trace: What the caller gave as `trace=`.
    """

    grads: Sequence[Gradient]
    weight: Any
    terms: Sequence[Term]
    computed_loss: bool
    shrunk: Any
    keys: dict[int, tf.Tensor]
    trace: _Untouched


# Is given a call of the optimizer as it is made, and the step's rows.
AtOnce = Callable[[Applied, tf.Tensor], None]


class Report(NamedTuple):
    """What a step did with a micro-batch.

    Attributes:
        rows: The micro-batch's, as a float64 scalar.
        applied: The calls of the optimizer.
        terms: Those of all the losses that it computed.
        logs: What it returned; as a `Logged`, if the micro-batch was cut from a batch.
        looks_back: Whether it is known to use a variable after it has called the optimizer.
    """

    rows: tf.Tensor
    applied: list[Applied]
    terms: list[Term]
    logs: Any
    looks_back: bool


@dataclasses.dataclass
class Receiver:
    """Takes the optimizer's place while a step runs.

    Attributes:
        at_once: Without one, the calls are only noted.
        wants_keys: Whether sparse gradients need their keys.
    """

    record: LossRecord
    at_once: AtOnce | None
    wants_keys: bool
    flow: Flow | None = None
    applied: list[Applied] = dataclasses.field(default_factory=list)
    _shrunk: Any = 1.0

    def shrink(self, loss: Any) -> Any:
        """Gives each row the gradient that it has in the batch, which the loss scale suits."""
        record = self.record
        if record.share.batch_rows is None:
            return loss
        record.check_scope()
        own = tf.maximum(record.rows, 1) * replicas.count()
        self._shrunk = own / tf.maximum(record.share.batch_rows, 1)
        loss = tf.convert_to_tensor(loss)
        return loss * tf.cast(self._shrunk, loss.dtype)

    def receive(
        self, grads: Sequence[Gradient], weight: Any, trace: Any, needs_update_within: bool = False
    ) -> None:
        record = self.record
        keys: dict[int, tf.Tensor] = {}
        if self.at_once is None:
            record.scope.require("calls the optimizer")
        if self.flow:
            self.flow.has_applied = True
            self.flow.looks_back |= needs_update_within
            for i, grad in enumerate(grads):
                if self.wants_keys and isinstance(grad, tf.IndexedSlices):
                    own = lookups.keys_of(grad, self.flow, record.rows)
                    keys |= {} if own is None else {i: own}
        reachable = record.reachable_terms()
        terms = reachable[sum(len(each.terms) for each in self.applied) :]
        computed = record.computed and len(reachable) == len(record.terms)
        self.applied.append(
            Applied(grads, weight, terms, computed, self._shrunk, keys, _Untouched(trace))
        )
        if self.at_once:
            self.at_once(self.applied[-1], record.rows)


@dataclasses.dataclass
class GradientSource:
    """Runs a model's step with the optimizer's calls diverted, so it moves no weight.

    Attributes:
        name: "train_step" or "test_step". Only the first gives gradients.
        step: That method, as it was before it was overridden.
        summing: Whether the window adds up summed losses.
        diverting: Gives the context in which the optimizer's calls go to a receiver.
        wants_keys: Whether sparse gradients need their keys.
    """

    model: keras.Model
    name: str
    step: Callable[[Any], Any]
    losses: LossWatcher
    exactness: Exactness
    survey: Survey
    summing: bool = False
    diverting: Callable[[Receiver], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    wants_keys: bool = False

    @property
    def is_own(self) -> bool:
        """Whether the step is the model's own, and not Keras's."""
        return models.has_own(self.model, self.name)

    @property
    def compiles(self) -> bool:
        wanted = bool(self.model.jit_compile) or graphs.asks_for_xla(self.step)
        return wanted and not (tf.executing_eagerly() or graphs.under_xla())

    def run(self, data: Any, share: Share) -> Report:
        follows = share.batch_rows is not None
        return tracing.call(
            lambda inner: self._run(inner, share, follows), data, jit_compile=self.compiles
        )

    def run_through(self, data: Any, share: Share, at_once: AtOnce) -> Any:
        """Has `at_once` update the weights from within the step, and returns the logs."""
        return self._run(data, share, False, at_once).logs

    def run_unwatched(self, data: Any, at_once: AtOnce | None = None) -> Any:
        """Likewise, with the loss just as Keras computes it, and with no XLA."""
        record = LossRecord(_counts_of(data, agree=False), self.summing, Share())
        with self.diverting(Receiver(record, at_once, self.wants_keys)):
            return graphs.inlined(self.step)(data)

    def run_plainly(self, data: Any) -> Any:
        return tracing.call(graphs.inlined(self.step), data, jit_compile=self.compiles)

    def build(self, data: Any) -> Report:
        """In a graph: traces the step, which builds all that it needs, and does not run it."""
        return tracing.Traced(
            lambda inner: self._run(inner, Share(), True), data, jit_compile=self.compiles
        ).template

    def needs_update_within(self, data: Any) -> bool:
        """Whether the step may do more than hand over its gradients. Only a trace can say no."""
        try:
            return self.is_own and (not self.compiles or self.build(data).looks_back)
        except CannotSplit:
            return True

    def terms(self, data: Any, start: Any) -> list[Term]:
        """The terms of the loss of Keras's own step. A graph prunes what they do not need."""

        def run(inner: Any) -> list[Term]:
            (rows,) = _counts_of(inner, agree=True)
            record = LossRecord([rows], self.summing, Share(batch_rows=rows))
            with (
                record.scope.unwrapping(),
                logs.muted(self.model, record.scope),
                self.losses.recording(record),
                draws.replacing(self.survey.draws, start, rows),
                # As in the step itself, an observer keeps `micro_batched` layers from splitting.
                Flow(inner).observing(),
            ):
                models.forward_loss(self.model, inner, training=self.name == "train_step")
            return record.terms

        return tracing.call(run, data, jit_compile=self.compiles)

    def _run(self, data: Any, share: Share, follows: bool, at_once: AtOnce | None = None) -> Report:
        is_cut = share.batch_rows is not None
        counts = _counts_of(data, agree=is_cut)
        record = LossRecord(counts, self.summing, share, judged=self._judged(is_cut))
        flow = Flow(data) if follows else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(record.scope.unwrapping())
            stack.enter_context(self.losses.recording(record))
            if is_cut:
                stack.enter_context(draws.replacing(self.survey.draws, share.start, record.rows))
            if flow:
                watcher = logs.MetricWatcher(self.model, flow, record.scope, share)
                stack.enter_context(watcher.watching())
                stack.enter_context(flow.observing())
            receiver = Receiver(record, at_once, self.wants_keys, flow)
            stack.enter_context(self.diverting(receiver))
            result = graphs.inlined(self.step)(data)
        if is_cut:
            result = watcher.logged(result)
        elif graphs.under_xla():
            result = tf.nest.map_structure(logs.as_tensor, result)
        if self.name == "train_step":
            self._check(len(receiver.applied))
        looks_back = flow is not None and flow.looks_back
        return Report(record.rows, receiver.applied, record.reachable_terms(), result, looks_back)

    def _judged(self, is_cut: bool) -> set[str]:
        means = {name for name, is_even in self.survey.means.items() if is_even or is_cut}
        return means | {cause.culprit for cause in self.survey.causes if cause.is_certain}

    def _check(self, applies: int) -> None:
        if applies != 1 and self.model.trainable_weights:
            self.exactness.warn_of_rows(
                f"train_step calls model.optimizer {applies} times, and each call is one "
                "micro-batch. Any other optimizer updates after every micro-batch."
            )


def _counts_of(data: Any, *, agree: bool) -> list[tf.Tensor]:
    """The rows of each part, the targets' first; or just one count, if all are known to `agree`."""
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not agree:
        data = [data[1], data[0]]
    parts = [part for part in tf.nest.flatten(data) if len(getattr(part, "shape", ())) > 0]
    counts = [tf.cast(rows.count(part), tf.float64) for part in parts[: 1 if agree else None]]
    return counts or [tf.constant(1, tf.float64)]
