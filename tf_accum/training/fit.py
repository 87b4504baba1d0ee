"""`accumulate`: large batches in Keras's `fit`, `evaluate` and `predict`."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_accum import flags, memory
from tf_accum.accumulators import arguments
from tf_accum.frameworks import kinds
from tf_accum.registry import Registry, default_registry
from tf_accum.rows import AUTO, checked_size
from tf_accum.training import (
    explanation,
    given_batch,
    lossy_files,
    preview,
    state_tree,
    window_lines,
)
from tf_accum.training.accumulation import Settings
from tf_accum.training.keras_loop import KerasLoop
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, check_backend
from tf_accum.training.plans.whole_batch import WholeBatch
from tf_accum.training.step import TrainStep, accumulating
from tf_accum.training.window_size import Steps, WindowSize

ATTRIBUTE = "_tf_accum_loop"


def accumulate(
    model: keras.Model,
    steps: Steps = None,
    *,
    micro_batch_size: int | str | None = None,
    memory_limit: int | str | None = None,
    trim_padding: bool = False,
    merge_rows: bool = False,
    global_batch: bool = False,
    leftover: str = "flush",
    weight_per_update: float | None = None,
    noise_scale: bool = False,
    component: str | type | None = None,
    registry: Registry | None = None,
) -> keras.Model:
    """Makes a model train as it would with enough memory for large batches.

    Pass the large batch, and it is split to fit the memory that there is. With `steps`, pass the
    batch in parts, and get what plain Keras gives for the parts joined. With `micro_batch_size`
    too, those are split further.

    The model is changed in place, and returned. Its optimizer becomes an `AccumulatingOptimizer`
    around the compiled one, now and after any later `compile`. A model that already accumulates
    keeps its window.

    Args:
        model: A Keras model. One of `tf_keras` keeps its optimizer, and makes an update with each
            batch.
        steps: The batches in a window, or a function from the number of updates to that.
        micro_batch_size: The most rows that one replica works on at once, in training, validation,
            `evaluate` and `predict`. "auto" predicts a size that fits and is fast, and is the
            default without `steps` and `weight_per_update`.
        memory_limit: Bytes, or text such as "6GiB", "6G" or "80%" of what is free: the most that a
            step may add to the model and the optimizer on one replica; by default, what is free.
            A number of rows is lowered to meet it. If even one row does not fit, its tensors are
            cut into tiles, recomputed, and at last kept on the host or in temporary files.
        trim_padding: Sort each batch's rows by length, and cut each micro-batch near its own
            longest. Results are unchanged, but dropout draws other numbers. If a trial shows that
            the model does not ignore its padding, a warning names the cause, and nothing is cut.
        merge_rows: Add up the repeated ids of a sparse gradient before the optimizer sees it, as
            for a dense gradient. That takes less time and memory, but is not what Keras does.
        global_batch: Under a distribution strategy, give what one device gives for the whole batch.
            By default each replica's loss and BatchNormalization see only its share, as in Keras.
        leftover: What becomes of a window that is not full when an epoch ends. "flush" applies
            it; "carry" goes on filling it in the next epoch, and applies it when `fit` ends.
        weight_per_update: Update once the window has this much weight, or `steps` batches if
            sooner. The unit is what the loss divides by: rows, or unmasked tokens. A KerasHub
            task's padding does not count.
        noise_scale: Log "gradient_norm", "noise_scale" and "suggested_steps".
        component: The name of a component to use in place of the registry's choice.
        registry: Where to choose from; by default where the optimizer already does.

    Example:
        >>> model.compile(optimizer="adamw", loss="mse")
        >>> model = tf_accum.accumulate(model)
        >>> model.fit(x, y, batch_size=4096)  # In the memory that there is.
    """
    check_backend()
    check_model(model)
    options = Options(
        steps,
        weight_per_update,
        micro_batch_size,
        memory_limit,
        trim_padding,
        merge_rows,
        global_batch,
        noise_scale,
        component,
        registry,
    )
    if leftover not in ("flush", "carry"):
        raise ValueError(f'leftover must be "flush" or "carry", but is {leftover!r}.')
    if kinds.is_keras2(model):
        _prepare_keras2(model, options.settings(None))
        return model
    if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
        raise ValueError(
            "Keras 3's fit does not work under ParameterServerStrategy, with accumulation or "
            "without. Use tf_accum.Trainer."
        )
    prepare(model, options, flushes=leftover == "flush")
    return model


def explain(model: keras.Model, x: Any = None, y: Any = None, sample_weight: Any = None) -> str:
    """Says how a model's batches run and why, and where their memory goes.

    Given a batch, it predicts a training step on that, and runs nothing. It only builds the model
    and the optimizer, as the first step would. Without one, it describes the steps so far.

    Args:
        model: One that `accumulate` or a Trainer has been given.
        x, y, sample_weight: One batch. Only its shapes matter, so `tf.TensorSpec`s will do. `x` may
            be a dataset, whose first batch is used.

    Example:
        >>> print(tf_accum.explain(model, x[:4096], y[:4096]))
        Training batches of 4,096 run as 16 micro-batches of 256, in one pass (OnePass).
          ...
          Peak: 8.7 MiB of the 64.0 MiB allowed.
                                  whole     planned
            layer 'dense'      66.6 MiB     4.2 MiB
            ...
    """
    check_model(model)
    if (step := step_of(model)) is None:
        return f"Model {model.name!r} runs as under plain Keras. Give it to tf_accum.accumulate."
    if x is not None:
        return preview.describe(
            step, given_batch.as_batch(model, x, y, sample_weight, only_shapes=True)
        )
    if y is not None or sample_weight is not None:
        raise ValueError("explain was given y or sample_weight, but no x.")
    runs = step.joiner.whole.split.step if step.keeps_batches else step
    if runs.automatic:
        text = runs.automatic.describe()
    else:
        text = explanation.describe(runs.settings, runs.choices)
    of_replicas = window_lines.of_replicas(step, runs.latest_specs)
    return "\n".join([*window_lines.of_window(step), text, *runs.padding.describe(), *of_replicas])


def step_of(model: keras.Model) -> TrainStep | None:
    """The owner of its steps, if it has been given to `accumulate` or a Trainer."""
    return vars(model)[ATTRIBUTE].step if ATTRIBUTE in vars(model) else None


def check_model(model: Any) -> None:
    if not kinds.is_a(model, kinds.MODEL):
        raise TypeError(f"model must be a Keras model, but is a {type(model).__name__}.")


class Options:
    """The arguments that `accumulate` and `Trainer` share, checked."""

    def __init__(
        self,
        steps: Steps,
        weight_per_update: float | None,
        micro_batch_size: Any,
        memory_limit: Any,
        trim_padding: Any,
        merge_rows: Any,
        global_batch: Any,
        noise_scale: bool,
        component: str | type | None,
        registry: Registry | None,
    ) -> None:
        if not isinstance(registry, Registry | None):
            raise TypeError(f"registry must be a tf_accum.Registry, but is {registry!r}.")
        flags.check(
            trim_padding=trim_padding,
            merge_rows=merge_rows,
            noise_scale=noise_scale,
            global_batch=global_batch,
        )
        if steps is None and weight_per_update is None:
            steps, micro_batch_size = 1, AUTO if micro_batch_size is None else micro_batch_size
        is_automatic = isinstance(micro_batch_size, str) and micro_batch_size == AUTO
        if isinstance(micro_batch_size, str) and not is_automatic:
            raise TypeError(
                f'micro_batch_size must be a whole number of rows or "auto", but is '
                f"{micro_batch_size!r}."
            )
        self.splits = micro_batch_size is not None
        if not self.splits and (memory_limit is not None or trim_padding):
            raise ValueError(
                f"{'trim_padding' if trim_padding else 'memory_limit'} applies to batches that are "
                'split. Give micro_batch_size, which may be "auto".'
            )
        self._changes: dict[str, Any] = {
            "size": WindowSize(steps, weight_per_update),
            "micro_batch_size": AUTO if is_automatic else checked_size(micro_batch_size),
            "memory_limit": memory.checked_limit(memory_limit),
            "trim_padding": trim_padding,
            "merge_rows": merge_rows,
            "global_batch": global_batch,
            "noise_scale": noise_scale,
        }
        kept = {"component": arguments.component_name(component), "registry": registry}
        self._changes |= {name: value for name, value in kept.items() if value is not None}

    def settings(self, optimizer: AccumulatingOptimizer | None) -> Settings:
        """An optimizer keeps its component and registry, unless others are given."""
        default = Settings(self._changes["size"], "MEAN", None, default_registry, False)
        before = default if optimizer is None else accumulation_of(optimizer).settings
        settings = dataclasses.replace(before, **self._changes)
        forced = settings.component and settings.registry.create(settings.component)
        if settings.global_batch and isinstance(forced, WholeBatch):
            raise ValueError(
                'component="WholeBatch" runs each share by itself, and global_batch=True asks for '
                "them together. Leave one out."
            )
        return settings


def prepare(model: keras.Model, options: Options, *, flushes: bool = True) -> TrainStep:
    """Gives a model's steps an owner, and makes its optimizer accumulate."""
    compiled = getattr(model, "optimizer", None)
    # Both of these may refuse, and so come before any change.
    settings = options.settings(None if compiled is None else accumulating(compiled))
    if ATTRIBUTE not in vars(model):
        step = TrainStep(model, settings)
        lossy_files.watch(step)  # First, so that a cluster's way of saving goes around it.
        state_tree.serve(step)
        vars(model)[ATTRIBUTE] = KerasLoop(step)
    loop = vars(model)[ATTRIBUTE]
    loop.restart(settings, flushes=flushes)
    return loop.step


def _prepare_keras2(model: Any, settings: Settings) -> None:
    from tf_accum.training import keras2_loop  # It imports tf_keras.

    keras2_loop.check(model, settings)
    if ATTRIBUTE not in vars(model):
        vars(model)[ATTRIBUTE] = keras2_loop.Keras2Loop(model, settings)
    vars(model)[ATTRIBUTE].restart(settings)
