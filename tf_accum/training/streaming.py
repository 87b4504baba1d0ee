"""Decides whether a window adds up its batches' gradients, or keeps the batches themselves."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.additive.proof import MOVES_STATE
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.trace.owners import STEP
from tf_accum.frameworks import models
from tf_accum.internals import graphs
from tf_accum.overrides import overriding
from tf_accum.training import survey
from tf_accum.training.automatic import TRAIN
from tf_accum.training.optimizer import AccumulatingOptimizer
from tf_accum.training.plans.whole_batch import WholeBatch
from tf_accum.training.sizing.eager import held_by
from tf_accum.training.survey import Survey

if TYPE_CHECKING:
    from tf_accum.training.step import TrainStep

Method = Callable[[Any], Any]
_EAGER = Cause(STEP, "runs eagerly, and so has no graph to prove anything by")
_OWN_WINDOWS = "beside the model's own AccumulatingOptimizer"
_PYTHON = Cause(STEP, "runs eagerly, and counts or draws in Python")
_PADDING = Cause("the loss", "counts the padding, whose length may vary from batch to batch", True)
_SUM_OF_MEANS = (
    'the optimizer has reduction="sum", but the loss is a mean, so an update is the sum of its '
    "batches' means. Leave that out, or give it to the loss."
)


class Streaming:
    """For one model, as it is compiled now.

    Attributes:
        causes: Those against streaming the latest batches. None before the first.
    """

    def __init__(self, owner: "TrainStep") -> None:
        self._owner, self._model = owner, owner.model
        # While a survey is wanted: what the step is to be given to, in place of running.
        self._wanted: Callable[[Method], Any] | None = None
        self.forget()

    def forget(self) -> None:
        self.causes: list[Cause] | None = None
        self._judged: Any = None  # The dataset's spec that they are for, if any.
        # By their specs. A size that has varied is open in all later ones.
        self._surveys: list[tuple[Any, Survey]] = []
        self._exact: tuple[Any, Survey] | None = None
        # Those count the calls of the step, of which a joined batch would make only one.
        self._has_own_windows = any(
            isinstance(each, AccumulatingOptimizer)
            and each is not getattr(self._model, "optimizer", None)
            and each.steps != 1
            for each in (held_by(self._model) if self._owner.spans_calls else ())
        )

    @property
    def forced_by(self) -> str | None:
        """What makes the window add up gradients, whatever the step does."""
        accumulation = self._owner.accumulation
        if accumulation and not accumulation.placement.runs_here:
            return "on parameter servers"
        if self._owner.forces(WholeBatch):
            return 'with component="WholeBatch"'
        return _OWN_WINDOWS if self._has_own_windows else None

    @functools.cached_property
    def _is_alone(self) -> bool:
        return self._model.distribute_strategy.num_replicas_in_sync == 1

    @property
    def may_keep(self) -> bool:
        return not (self._owner.has_one_batch or self.forced_by)

    def must_keep(self, example: Any, *, may_vary: bool = False) -> bool:
        """Outside a step, for a batch or a dataset's spec. With `may_vary`, lengths may change."""
        if example is not self._judged:
            specs = survey.specs_of(graphs.replica_spec(example))
            self._must_keep(lambda: self.survey_for(specs), may_vary or _has_open_sizes(specs))
            self._judged = None if may_vary else example
        return bool(self.causes)

    def must_keep_within(self, step: Method, data: Any) -> bool:
        if not self.may_keep or self._owner.is_global:
            return False
        data = rows.as_tensors(data)
        may_vary = _has_open_sizes(survey.specs_of(data))
        return self._must_keep(lambda: self.within(step, data), may_vary)

    def _must_keep(self, found: Callable[[], Survey], may_vary: bool) -> bool:
        accumulation, self._judged = self._owner.accumulation, None
        assert accumulation is not None
        if accumulation.must_sum and found().is_sum_of_means:
            self.causes = []
        elif self.is_eager and self._has_several and models.own_method(self._model, TRAIN):
            self.causes = [_EAGER]
        else:
            self.causes = self._causes(found(), may_vary)
        return bool(self.causes)

    @property
    def is_eager(self) -> bool:
        return self._model.run_eagerly or tf.config.functions_run_eagerly()

    @property
    def _has_several(self) -> bool:
        """Whether an update takes more than one run of the step."""
        return self._owner.spans_calls or not (self._is_alone or self._owner.splits)

    def _causes(self, found: Survey, may_vary: bool) -> list[Cause]:
        if not self._has_several:
            return list(found.causes_with_one)
        causes = [*found.causes, *[_PADDING] * (found.counts_padding and may_vary)]
        return causes + [_PYTHON] * (self.is_eager and found.moves_python)

    def for_weights(self, step: Method, data: Any) -> Survey:
        """In a step whose gradient goes into the window. It warns if that is inexact."""
        found = self.within(step, data)
        if found.is_sum_of_means:
            self._owner.exactness.warn(_SUM_OF_MEANS)
        if where := self.forced_by:
            self.causes = self._causes(found, _has_open_sizes(survey.specs_of(data)))
            if where == _OWN_WINDOWS:
                self.causes = [
                    each for each in self.causes if each != Cause(STEP, MOVES_STATE, True)
                ]
            if cause := next((each for each in self.causes if each.is_certain), None):
                self._owner.exactness.warn(f"{cause}, and {where} each batch runs by itself.")
        return found

    def survey_for(self, specs: Any) -> Survey:
        """Outside a step."""
        return self._find(specs, self._from_outside)

    def survey_of(self, batch: Any) -> Survey:
        """Likewise. If the step needs to know its rows, it is traced for the batch's own."""
        if (found := self.survey_for(survey.specs_of(batch))).recording:
            return found
        specs = rows.specs_of(batch, any_rows=False)
        if self._exact is None or self._exact[0] != specs:
            self._exact = specs, self._from_outside(specs)
        return self._exact[1]

    @property
    def latest_graph(self) -> Any:
        """The step as it was last surveyed, or None."""
        recordings = [found.recording for _, found in self._surveys if found.recording]
        return recordings[-1].traced if recordings else None

    def surveys_instead(self, step: Method) -> bool:
        """In a step: takes a survey, if one is wanted."""
        if wanted := self._wanted:
            wanted(step)
        return wanted is not None

    def within(self, step: Method, data: Any) -> Survey:
        """The survey for the batch of a step that is running, or being traced."""
        return self._find(survey.specs_of(data), functools.partial(self._take, step))

    def _take(self, step: Method, specs: Any) -> Survey:
        self._owner.pending.check_trainable()
        to = self._owner.accumulation
        assert to is not None
        return survey.take(self._owner.source(TRAIN, step, to), to, specs)

    def _from_outside(self, specs: Any) -> Survey:
        found: list[Survey] = []
        with overriding(self, _wanted=lambda step: found.append(self._take(step, specs))):
            strategy = self._model.distribute_strategy
            error = tracing.on_one_replica(strategy, self._model.train_step, specs)
        return found[0] if found else Survey([Cause(STEP, f"cannot be traced ({error!r})")])

    def _find(self, specs: Any, take: Callable[[Any], Survey]) -> Survey:
        for known, found in self._surveys:
            if (specs := rows.common_specs(specs, known)) == known:
                return found
        self._surveys.append((specs, found := take(specs)))
        return found


def _has_open_sizes(specs: Any) -> bool:
    shapes = (each.shape for each in tf.nest.flatten(specs) if isinstance(each, tf.TensorSpec))
    return not all(shape[1:].is_fully_defined() for shape in shapes if shape.rank != 0)
