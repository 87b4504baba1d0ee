"""The plan for rows that do not interact: forward and backward for each micro-batch in turn."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.compiler.effects import UNKEPT
from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks import models
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.hooks import noise_scale
from tf_accum.internals import copies
from tf_accum.plans import buckets
from tf_accum.plans.pieces import Pieces
from tf_accum.plans.plan import Batch, Gathered, Plan, regulariser_share
from tf_accum.plans.slices import Slices
from tf_accum.registry import ComponentSpec, register
from tf_accum.sources import logs, weighing
from tf_accum.sources.divisors import Share, Term
from tf_accum.sources.scope import CannotSplit
from tf_accum.sources.source import Applied, Report
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, Kind, MicroBatch, kinds_of, widest


@register
class OnePass(Plan):
    """Its micro-batches gather in a window of their own, so a batch counts whole or not at all."""

    better_than = ("TwoPasses",)

    def objection(self, spec: ComponentSpec) -> str | None:
        if not spec.options["micro_batch_size"]:
            return "there is no micro_batch_size"
        return spec.options["coupling"]

    def run(self, batch: Batch) -> Gathered:
        if batch.compiled:
            return Gathered([], batch.compiled.emit(batch.windows, in_one_pass=True))
        try:
            return _Pass(batch).run()
        except CannotSplit as error:
            raise ValueError(f"Do not force OnePass: {error}. No weight has moved.") from None
        except RuntimeError as error:
            if "`merge_call` called while defining" not in str(error):
                raise
            raise ValueError(
                "The model's step exchanges values between replicas, as BatchNormalization does "
                "with synchronized=True, but each replica splits its own rows. Do not force "
                "OnePass. No weight has moved."
            ) from error


class _Part(NamedTuple):
    """What a micro-batch leaves, beside what it adds to the window."""

    weight: tf.Tensor
    terms: dict[tuple[int, str], Term]
    logged: logs.Logged
    slices: dict[tuple[int, int], Slices]
    noise: dict[int, tf.Tensor]


class _Pass:
    """One batch on one replica."""

    def __init__(self, batch: Batch) -> None:
        assert batch.splitter is not None
        self._batch, self._source = batch, batch.source
        self._pieces = (
            batch.trimmed() if batch.trimmed else Pieces(batch.data, batch.splitter.tiles.size)
        )
        # Each micro-batch finds the seeds as the batch does, and so leaves them as the batch would.
        self._counters = copies.snapshot(batch.source.survey.counters)
        self._windows: Any = batch.windows
        self._rows = tf.cast(self._pieces.rows, tf.float64)
        self._kinds: list[Kind] = []
        self._is_weighed_by_step = False

    def run(self) -> Gathered:
        self._share = self._count()._replace(
            regularisers=regulariser_share(self._batch, self._pieces.spec())
        )
        if self._has_window:
            self._window  # noqa: B018 (one that a graph makes must be made outside the loop)
        parts = self._pieces.map(self._micro_batch, before=self._empty_window)
        contributions = [self._contribution(parts)] if self._kinds else []
        finished = logs.finish(parts.logged, self._source.model, self._pieces.known_rows)
        return Gathered(contributions, finished)

    @functools.cached_property
    def _window(self) -> LazyWindow:
        return self._windows.batch_window()

    @property
    def _has_window(self) -> bool:
        return self._windows is not None and self._windows.is_built

    def _empty_window(self) -> None:
        """A batch that failed has left some of its micro-batches there."""
        if self._has_window:
            with tf.name_scope(UNKEPT):
                self._window.reset()

    def _count(self) -> Share:
        """Counts the batch's rows, and what its terms divide by where one weight cannot say."""
        source, divisors = self._source, {}
        always = models.needs_batch_divisors(source.model)
        regularised = any(each.activity_regularizer for each in models.layers_of(source.model))
        outputs = models.output_count(source.model)
        if not source.is_own and outputs != 0 and (always or regularised or outputs != 1):
            terms = self._pieces.preview(lambda piece: source.terms(piece, self._rewound(0)))
            if any(term.varies for term in terms) and (always or len(terms) > 1):
                found = self._pieces.map(
                    lambda piece, start, _: _varying(source.terms(piece, self._rewound(start)))
                )
                divisors = {place: tf.reduce_sum(each) for place, each in found.items()}
        rows, *totals = replicas.all_sum([self._rows, *divisors.values()])
        return Share(None, rows, dict(zip(divisors, totals, strict=True)))

    def _rewound(self, start: Any) -> Any:
        copies.restore(self._counters)
        return start

    def _micro_batch(self, piece: Any, start: Any, is_last: Any) -> _Part:
        share = self._share._replace(start=self._rewound(start))
        report = self._source.run(piece, share._replace(stretches=self._pieces.stretches(piece)))
        weight = self._weigh(report)
        terms = {(i, term.name): term for i, term in enumerate(report.terms)}
        part = _Part(weight, terms, logs.weighted(report.logs, weight), {}, {})
        for call, applied in enumerate(report.applied):
            count = self._add(call, applied, report.rows, part)
            self._windows.announce_micro_batch(count, when=tf.logical_not(is_last))
        return part

    def _weigh(self, report: Report) -> tf.Tensor:
        """What the micro-batch's loss counts for in the batch's."""
        exactness, terms = self._source.exactness, report.terms
        given = [applied.weight for applied in report.applied if applied.weight is not None]
        self._is_weighed_by_step = bool(given) and not any(term.summed for term in terms)
        if self._is_weighed_by_step:
            return tf.convert_to_tensor(given[0], tf.float64)
        hidden = any(not applied.computed_loss for applied in report.applied)
        weighing.check_doubts(terms, exactness, hidden=hidden)
        # A mean that stands alone is best weighed by its own divisor, whatever that counts.
        is_alone = len(terms) == 1 and not terms[0].summed
        varying = [term for term in terms if term.varies or is_alone]
        if not varying:
            return report.rows
        # A sum has been made a mean over the rows.
        others = [
            Term(term.name, report.rows if term.summed else term.divisor)
            for term in terms
            if term is not varying[0]
        ]
        weighing.check_terms([varying[0], *others], report.rows, exactness)
        return tf.where(report.rows > 0, tf.maximum(varying[0].divisor, NEGLIGIBLE_WEIGHT), 0)

    def _add(self, call: int, applied: Applied, rows: tf.Tensor, part: _Part) -> tf.Tensor:
        """Adds gradients to the window, and slices that are kept to `part`. Returns the count."""
        source, windows = self._source, self._windows
        # Keras has divided a mean by the number of replicas, and the window must not.
        scale = own_scale = replicas.count() / applied.shrunk
        if source.summing and (self._is_weighed_by_step or not applied.terms):
            own_scale = 1 / applied.shrunk
            whole = 1 if self._is_weighed_by_step else self._share.batch_rows / tf.maximum(rows, 1)
            scale = own_scale * whole
        elif source.summing:
            own_scale *= tf.maximum(rows, 1) / tf.maximum(self._share.batch_rows, 1)
        applied = applied._replace(grads=windows.without_strays(applied.grads))
        grads = windows.hooked(applied.grads, own_scale)
        batch = MicroBatch(grads, part.weight, scale, measure=windows.measures)
        norm = tf.constant(0, tf.float64)
        for i, grad in enumerate(list(grads)):
            if source.wants_keys and isinstance(grad, tf.IndexedSlices):
                keys = applied.keys.get(i) if grad is applied.grads[i] else None
                part.slices[i, call] = Slices.of(grad, part.weight * scale, keys)
                if batch.measure:
                    norm += gradients.squared_norm([gradients.distinct_rows(grad)])
                grads[i] = None
        with tf.name_scope(UNKEPT):
            added = buckets.add(
                self._window,
                batch,
                applied.grads,
                applied.trace.value,
                has_own_weight=applied.weight is not None,
            )
        self._kinds = list(map(widest, self._kinds or [Kind.NONE] * len(grads), kinds_of(grads)))
        if batch.measure:
            loss_scale = optimizers.loss_scale(windows.optimizer)
            sample = noise_scale.measurement(batch, added.squared_norm + norm, loss_scale)
            part.noise[call] = sample[None]
        return added.count

    def _contribution(self, parts: _Part) -> Contribution:
        """The batch's gradient, as if it had come from one micro-batch."""
        source, window = self._source, self._window
        with tf.name_scope(UNKEPT):
            taken = window.take(self._kinds, None, 0.0)
        grads = list(taken.grads)
        for (i, _), slices in parts.slices.items():
            own = slices.gradient(taken.total_weight, window.spec.tensors[i])
            grads[i] = own if grads[i] is None else tf.convert_to_tensor(grads[i]) + own
        weight, scale, sign = taken.total_weight, 1.0, None
        if not self._is_weighed_by_step:
            terms = list(map(_joined, parts.terms.values()))
            if self._windows.spans_batches:
                signed = list(map(self._signed, parts.terms, terms))
                weighing.check_terms(signed, self._rows, source.exactness)
                weighing.check_reduction(terms, source.summing, source.exactness)
                sign = weighing.sign_of(signed, source.exactness)
            weight = tf.where(
                self._rows > 0, weighing.weight_of(terms, self._rows, source.summing), 0
            )
            if source.summing:
                scale = tf.math.divide_no_nan(self._rows, self._share.batch_rows * weight)
        noise = None
        if parts.noise:
            samples, squares = tf.unstack(
                tf.reduce_sum(tf.concat(list(parts.noise.values()), 0), 0)
            )
            units = tf.math.divide_no_nan(weight, taken.total_weight) * scale**2
            noise = tf.stack([samples, squares * units])
        return Contribution(
            MicroBatch(grads, weight, scale, measure=bool(parts.noise)), noise=noise, sign=sign
        )

    def _signed(self, key: tuple[int, str], term: Term) -> Term:
        """Within the batch, only the size of what it divides by has counted."""
        divisor = self._share.divisors.get(key[0])
        return term if divisor is None else term._replace(divisor=term.divisor * tf.sign(divisor))


def _joined(term: Term) -> Term:
    """The batch's term, given its micro-batches' numbers."""
    magnitude = None if term.magnitude is None else tf.reduce_sum(term.magnitude)
    return term._replace(divisor=tf.reduce_sum(term.divisor), magnitude=magnitude)


def _varying(terms: list[Term]) -> dict[int, tf.Tensor]:
    return {place: term.divisor for place, term in enumerate(terms) if term.varies}
