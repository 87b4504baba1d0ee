"""Runs one step both ways from the same state, and puts that state back."""

import functools
import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.frameworks import metrics, models, optimizers
from tf_accum.frameworks.keras3.optimizers import name_of
from tf_accum.gradients import sum_dtype
from tf_accum.memory import in_words
from tf_accum.runtime.meters import meter_for
from tf_accum.training import fit, given_batch
from tf_accum.training.accumulation import Settings
from tf_accum.training.automatic import TRAIN
from tf_accum.training.sizing.decisions import USABLE, Way
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.refusals import exhausted
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.verifying import report, state
from tf_accum.training.verifying.plain import as_plain
from tf_accum.training.verifying.report import Difference, Report
from tf_accum.training.verifying.state import Snapshot

# For a step whose memory cannot be predicted.
_FEW_ROWS = 8
# A warm-up may begin at a rate of 0, and a loss scale so high that the first updates are skipped.
_MOST_IDLE_STEPS = 16
# In units in the last place. The larger ones are tried only if the steps seem to differ: a ReLU
# near 0 may have flipped in ours and, by chance, in none of the runs so far.
_NUDGES, _LARGER_NUDGES = (1, 1), (4, 16)
# In 16 bits, one unit is already a large nudge.
_COARSE = 1e-4
# In units in the last place.
_LOST_IN_A_SUM = 512
_CUTS = 3


def verify(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
    """Checks that a training step gives what plain Keras gives, on your model and data.

    It takes as many of the rows as plain Keras has memory for, and runs one step on them both
    ways, with a cut forced. Every variable's change is compared. The tolerance is plain Keras's own
    rounding noise, which it measures by nudging the inputs and the weights in their last digits.

    Afterwards the weights, optimizer, metrics, seeds and any half-filled window are as before, and
    no hook has been called. A model or optimizer that was not yet built stays built.

    Args:
        model: A compiled model. It is checked with the options that `accumulate` was given, or
            else with the defaults.
        x, y, sample_weight: One batch. `x` may be a dataset, whose first batch is used.

    Returns:
        A report that is true if the two agree.

    Example:
        >>> print(report := tf_accum.verify(model, x, y))
        tf_accum's step agrees with plain Keras's, on 512 rows in micro-batches of 171.
          Worst: dense/kernel, whose change differs by 3.1e-06. Rounding alone moves plain Keras's
          by 4.0e-06.
        >>> assert report
    """
    _check(model)
    step = fit.step_of(model)
    batch = given_batch.as_batch(x, y, sample_weight)
    settings = step.settings if step else None
    given_batch.build_for(model, batch)
    with as_plain(model):
        batch = _fitting(model, batch, settings)
        saved = Snapshot(model)
        try:
            return _Comparison(model, batch, settings, saved).run()
        finally:
            saved.restore()


def _check(model: Any) -> None:
    fit.check_model(model)
    if not models.is_compiled(model):
        raise ValueError(f"Model {model.name!r} must be compiled before it can be verified.")
    strategy = model.distribute_strategy
    if replicas.spans_processes(strategy) or isinstance(
        strategy, tf.distribute.ParameterServerStrategy
    ):
        raise ValueError(
            "verify runs in one process, since plain Keras 3 cannot train on a cluster. Verify the "
            "same model without the strategy."
        )


def _fitting(model: keras.Model, batch: Any, settings: Settings | None) -> Any:
    """As many of its rows as plain Keras has room for. This also builds the model."""
    count = total = Shape.of([batch]).rows
    if total < 2:
        raise ValueError("verify needs at least two rows, or there is nothing to cut.")
    amount = settings.memory_limit if settings and settings.micro_batch_size == rows.AUTO else None
    with as_plain(model):
        step = fit.step_of(fit.accumulate(model))
        assert step is not None
        if model.run_eagerly and not model.built and not models.has_own(model, TRAIN):
            model(keras.utils.unpack_x_y_sample_weight(given_batch.between(batch, 0, 2))[0])
        while True:
            part = batch if count == total else given_batch.between(batch, 0, count)
            if (forecast := step.forecasters[TRAIN].forecast(part)) is None:
                return given_batch.between(batch, 0, min(total, _FEW_ROWS))
            limit = Limit.read(amount, meter_for(model.distribute_strategy), forecast.graph_bytes)
            need = forecast.need(Way())
            if need <= (limit.utmost if count == 2 else USABLE * limit.bytes):
                return part
            if count == 2:
                raise exhausted(
                    f"verify needs room for plain Keras's step on two rows. That takes "
                    f"{in_words(need)}, and {limit}. Verify on smaller rows."
                )
            count = max(int(0.95 * count * USABLE * limit.bytes / need), 2)


class _Comparison:
    def __init__(
        self, model: keras.Model, batch: Any, settings: Settings | None, saved: Snapshot
    ) -> None:
        self._model, self._batch, self._settings, self._saved = model, batch, settings, saved
        self._rows, self._random = Shape.of([batch]).rows, np.random.default_rng(0)
        self._trained = set(
            map(id, map(optimizers.backend_variable, models.weights_of(model, trainable=True)))
        )
        dtypes = {layer.compute_dtype or "float32" for layer in models.layers_of(model)}
        floats = (own for own in map(tf.as_dtype, dtypes) if own.is_floating)
        self._epsilon = max(map(_epsilon_of, floats), default=_epsilon_of(tf.float32))

    def run(self) -> Report:
        """The model is a plain one before and after."""
        has_moved = self._find_start()
        self._found = {key: self._difference(key) for key in self._compared()}
        with as_plain(self._model):
            how = self._run_ours()
        for key, each in self._found.items():
            each.error = self._distance(key, self._start.value(key))
        for units in _NUDGES:
            self._measure_noise(units)
        found = list(self._found.values())
        doubt = self._doubt(has_moved, found)
        for units in _LARGER_NUDGES if doubt is None and self._epsilon < _COARSE else ():
            if any(each.excess > 1 for each in found):
                self._measure_noise(units)
        return Report.of(found, self._rows, how, doubt, self._hint())

    def _find_start(self) -> bool:
        """Runs plain Keras's step until it moves a weight. Returns whether it has."""
        for _ in range(_MOST_IDLE_STEPS):
            self._model.reset_metrics()
            self._start = Snapshot(self._model)
            self._train(self._batch)
            self._plain = Snapshot(self._model)
            keys = self._trained & self._start.variables.keys()
            if any(np.any(self._start.value(key) != self._plain.value(key)) for key in keys):
                return True
        return False

    def _compared(self) -> list[int]:
        """Each call starts the metrics anew, so with several calls they have only the last's."""
        of_metrics = [x for each in metrics.metrics_of(self._model) for x in each.variables]
        skipped = set(map(id, map(optimizers.backend_variable, of_metrics * self._has_window)))
        return [
            key
            for key in self._plain.variables
            if key in self._start.variables and key not in skipped
        ]

    @property
    def _has_window(self) -> bool:
        return bool(self._settings and self._settings.size.steps != 1)

    def _train(self, *batches: Any) -> None:
        self._model.make_train_function()
        with (
            state.python_state_kept(self._model),
            state.noting_new_variables(self._saved, self._start),
        ):
            for batch in batches:
                self._model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch))

    def _run_ours(self) -> str:
        """Returns how the rows were cut."""
        settings, count = self._settings, self._rows
        calls = min(_CUTS, count) if self._has_window else 1
        given = settings.micro_batch_size if settings else rows.AUTO
        size = given and min(
            math.ceil(count / calls / _CUTS), given if given != rows.AUTO else count
        )
        names = "trim_padding", "merge_rows", "component", "registry"
        options = {name: getattr(settings, name) for name in names} if settings else {}
        fit.accumulate(self._model, calls, micro_batch_size=size, **options)
        edges = itertools.pairwise(count * i // calls for i in range(calls + 1))
        parts = [given_batch.between(self._batch, *each) for each in edges if calls > 1]
        self._start.restore()
        self._train(*parts or [self._batch])
        ways = [f"as a window of {calls} batches"] * (calls > 1)
        return ", ".join(ways + [f"in micro-batches of {size or 0:,}"] * bool(size))

    def _measure_noise(self, units: int) -> None:
        nudge = functools.partial(self._nudged, units)

        def nudge_weight(variable: Any, value: np.ndarray) -> np.ndarray:
            is_trained = id(optimizers.backend_variable(variable)) in self._trained
            return np.stack([nudge(value[0])] * len(value)) if is_trained else value

        def nudge_input(part: Any) -> Any:
            is_float = isinstance(part, tf.Tensor) and part.dtype.is_floating
            # A whole number may be an id or a label, and 0 may mark padding.
            return tf.where(part == tf.round(part), part, nudge(part.numpy())) if is_float else part

        self._start.restore(nudge_weight)
        nudged = Snapshot(self._model)
        x, *rest = keras.utils.unpack_x_y_sample_weight(self._batch)
        self._train((tf.nest.map_structure(nudge_input, x), *rest))
        for key, found in self._found.items():
            found.noise = max(found.noise, self._distance(key, nudged.value(key)))

    def _nudged(self, units: int, values: np.ndarray) -> np.ndarray:
        signs = self._random.integers(0, 2, values.shape, np.int8) * 2 - 1
        return np.asarray(values + values * signs * (units * self._epsilon), values.dtype)

    def _difference(self, key: int) -> Difference:
        before, after = self._start.value(key), self._plain.value(key)
        variable, change = self._plain.variables[key], _minus(after, before)
        dtype = optimizers.backend_variable(variable).dtype
        name, size = name_of(variable), _norm(change)
        if not dtype.is_floating:
            return Difference(name, size, 0, 0)
        floor = _epsilon_of(dtype) * _norm(after[change != 0]) / 2
        return Difference(name, size, floor, _LOST_IN_A_SUM * _epsilon_of(sum_dtype(dtype)) * size)

    def _distance(self, key: int, before: np.ndarray) -> float:
        """Between the variable's change since `before`, and the change under plain Keras."""
        own = optimizers.backend_variable(self._plain.variables[key])
        copies = self._model.distribute_strategy.experimental_local_results(own)
        now = np.stack([each.numpy() for each in copies])
        return _norm(
            _minus(_minus(now, before), _minus(self._plain.value(key), self._start.value(key)))
        )

    def _doubt(self, has_moved: bool, found: list[Difference]) -> str | None:
        if not all(math.isfinite(each.change) for each in found):
            return "Plain Keras's own step gives NaN or infinity."
        if not has_moved:
            return f"Plain Keras has moved no weight in {_MOST_IDLE_STEPS} steps."
        if report.drowns(found):
            return (
                "Plain Keras differs too much from itself. The step may draw from tf.random, in "
                "place of keras.random, or its learning rate may be too small to show."
            )
        return None

    def _hint(self) -> str:
        settings = self._settings
        if self._has_window:
            return (
                "A window of batches is exact only if rows do not interact. Pass one large batch."
            )
        if settings and (settings.trim_padding or settings.merge_rows):
            return "trim_padding changes dropout's numbers, and merge_rows a sparse update."
        return "Look for code that is declared row_wise, or trusted by component=, and mixes rows."


def _epsilon_of(dtype: tf.DType) -> float:
    return 2.0**-7 if dtype == tf.bfloat16 else float(np.finfo(dtype.as_numpy_dtype).eps)


def _minus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Infinities that are equal do not differ."""
    wide = np.complex128 if np.iscomplexobj(first) else np.float64
    with np.errstate(invalid="ignore"):
        return np.where(first == second, 0, first.astype(wide) - second.astype(wide))


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(np.abs(values).astype(np.float64).ravel()))
