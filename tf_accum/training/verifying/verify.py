"""Runs one step both ways from the same state, and puts that state back."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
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
from tf_accum.training.verifying.state import PIECE, Snapshot

# For a step whose memory cannot be predicted.
_FEW_ROWS = 8
# A warm-up may begin at a rate of 0, and a loss scale so high that the first updates are skipped.
_MOST_IDLE_STEPS = 16
# In units in the last place. The larger ones are tried only if the steps seem to differ.
_NUDGES, _LARGER_NUDGES = (1, 1), (8, 128)
# In 16 bits, one unit is already a large nudge.
_COARSE = 1e-4
# In units in the last place.
_LOST_IN_A_SUM = 512
_CUTS, _REORDERINGS = 3, 2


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
        tf_accum's step agrees with plain Keras's, on 96 rows in micro-batches of 32.
          Worst: sequential/dense/kernel, whose change differs by 1.9e-06. Rounding alone moves
          plain Keras's by 2.2e-05.
        >>> assert report
    """
    _check(model)
    step = fit.step_of(model)
    batch = given_batch.as_batch(model, x, y, sample_weight)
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
    if (step := fit.step_of(model)) and step.is_global:
        raise ValueError(
            "global_batch=True gives what one device gives, and plain Keras cannot run this model "
            "on one. Verify the same model without the strategy."
        )


def _fitting(model: keras.Model, batch: Any, settings: Settings | None) -> Any:
    """As many of its rows as plain Keras has room for. This also builds the model."""
    count = total = Shape.of([batch]).rows
    if total < 2:
        raise ValueError("verify needs at least two rows, or there is nothing to cut.")
    amount = settings.memory_limit if settings else None
    with as_plain(model):
        step = fit.step_of(fit.accumulate(model))
        assert step is not None
        if model.run_eagerly and not model.built and not models.has_own(model, TRAIN):
            model(keras.utils.unpack_x_y_sample_weight(given_batch.between(batch, 0, 2))[0])
        while True:
            part = batch if count == total else given_batch.between(batch, 0, count)
            if (forecast := step.forecasters[TRAIN].forecast(part)) is None:
                if (error := step.forecasters[TRAIN].error) and not model.run_eagerly:
                    raise error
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
        ours = Snapshot(self._model, self._start)
        for key, each in self._found.items():
            each.error = self._distance(key, self._start, ours)
        for units in _NUDGES:
            self._measure_noise(units)
        found = list(self._found.values())
        doubt = self._doubt(has_moved, found)
        # A ReLU near 0 may have flipped in ours and, by chance, in none of the runs so far. And a
        # small nudge seldom changes how a large sum is rounded.
        further = [self._measure_reordering] * _REORDERINGS
        if self._epsilon < _COARSE:
            further += [functools.partial(self._measure_noise, units) for units in _LARGER_NUDGES]
        for measure in further:
            if doubt is None and any(each.excess > 1 for each in found):
                measure()
        return Report.of(found, self._rows, how, doubt, self._hint())

    def _find_start(self) -> bool:
        """Runs plain Keras's step until it moves a weight. Returns whether it has."""
        for _ in range(_MOST_IDLE_STEPS):
            self._model.reset_metrics()
            self._start = Snapshot(self._model, self._saved)
            self._train(self._batch)
            self._plain = Snapshot(self._model, self._start)
            keys = self._trained & self._start.variables.keys()
            if any(self._start.values[key] is not self._plain.values[key] for key in keys):
                return True
        return False

    def _compared(self) -> list[int]:
        """A window's metrics are over its batches, which is not what it promises to match."""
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
                models.train_on(self._model, batch)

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
        def nudge_weight(key: int, copies: np.ndarray) -> None:
            if key in self._trained:
                self._nudge(copies[:1], units)
                copies[1:] = copies[:1]

        def nudged_input(part: Any) -> Any:
            if not (isinstance(part, tf.Tensor) and part.dtype.is_floating):
                return part
            self._nudge(values := np.array(part), units)
            # A whole number may be an id, and 0 may mark padding.
            return tf.where(part == tf.round(part), part, values)

        self._start.restore(nudge_weight)
        before = Snapshot(self._model, self._start)
        x, *rest = self._batch if isinstance(self._batch, tuple) else [self._batch]
        x = tf.nest.map_structure(nudged_input, x)
        self._train((x, *rest) if isinstance(self._batch, tuple) else x)
        after = Snapshot(self._model, before)
        for key, found in self._found.items():
            found.note_noise(self._distance(key, before, after), is_sure=units == 1)

    def _measure_reordering(self) -> None:
        parts = list(filter(rows.has_rows, tf.nest.flatten(self._batch)))
        if any(isinstance(x, tf.SparseTensor) or x.shape[0] != self._rows for x in parts):
            return
        order = self._random.permutation(self._rows)
        self._start.restore()
        self._train(
            tf.nest.map_structure(
                lambda x: tf.gather(x, order) if rows.has_rows(x) else x, self._batch
            )
        )
        after = Snapshot(self._model, self._start)
        for key, found in self._found.items():
            found.note_noise(self._distance(key, self._start, after), is_sure=False)

    def _nudge(self, values: np.ndarray, units: int) -> None:
        """Moves each up or down, in place."""
        flat = values.reshape(-1)
        for piece in (flat[start : start + PIECE] for start in range(0, flat.size, PIECE)):
            piece[:] = piece * (
                1 + self._random.choice([-units, units], piece.size) * self._epsilon
            )

    def _difference(self, key: int) -> Difference:
        variable, pair = self._plain.variables[key], (self._plain, self._start)
        name, dtype = name_of(variable), optimizers.backend_variable(variable).dtype
        change = _norm(_changes(key, *pair))
        if not (dtype.is_floating and change):
            return Difference(name, change, 0, 0)
        pieces = zip(self._plain.values[key].pieces(), _changes(key, *pair), strict=True)
        floor = _epsilon_of(dtype) * _norm(after[moved != 0] for after, moved in pieces) / 2
        slack = _LOST_IN_A_SUM * _epsilon_of(sum_dtype(dtype)) * change
        return Difference(name, change, floor, slack)

    def _distance(self, key: int, before: Snapshot, after: Snapshot) -> float:
        """Between a variable's change from `before` to `after`, and that under plain Keras."""
        both = _changes(key, after, before), _changes(key, self._plain, self._start)
        return _norm(itertools.starmap(_minus, itertools.zip_longest(*both, fillvalue=np.zeros(1))))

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
        if self._has_window and settings and settings.component == "WholeBatch":
            return "WholeBatch differs if rows interact, or with dropout. Leave it out."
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


def _changes(key: int, after: Snapshot, before: Snapshot) -> Iterator[np.ndarray]:
    """Piece by piece. There are none if the variable is as it was."""
    new, old = after.values[key], before.values[key]
    return iter(()) if new is old else map(_minus, new.pieces(), old.pieces())


def _norm(pieces: Iterable[np.ndarray]) -> float:
    return math.sqrt(sum(np.square(np.abs(each).astype(np.float64)).sum() for each in pieces))
