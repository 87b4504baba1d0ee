"""A training loop that can be killed at any moment and resumed exactly."""

import contextlib
import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tqdm

from tf_accum import flags, tracing
from tf_accum.accumulators import arguments
from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.models import own_method
from tf_accum.internals import graphs
from tf_accum.registry import Registry
from tf_accum.replicas import process_of
from tf_accum.trainer.coordinator import ParameterServerRunner, check_options
from tf_accum.trainer.divergence import Divergence
from tf_accum.trainer.feed import Feed, Source
from tf_accum.trainer.run_folder import RunFolder
from tf_accum.trainer.runner import Runner
from tf_accum.trainer.stops import Stops
from tf_accum.training import fit
from tf_accum.training.automatic import TRAIN
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, check_backend
from tf_accum.training.weights import survey
from tf_accum.training.window_size import Steps


class Trainer:
    """Trains a model in micro-batches, under the distribution strategy that it was made in.

    It compiles the model and runs its `train_step`, weighed as by `accumulate`. Given a
    `checkpoint_dir`, it resumes from the newest whole checkpoint there when it is made.

    Args:
        model: A Keras model.
        optimizer: A Keras optimizer, or its name.
        loss: As for `model.compile`.
        dataset: Batches for the whole run, with all its epochs, as `fit` takes them. A
            `tf.data.Dataset`'s are split among the replicas. A function from a
            `tf.distribute.InputContext` gives each worker its own, each for one replica.
            They go through a KerasHub task's preprocessor.
        steps: The batches in a window, or a function from the number of updates to that.
        micro_batch_size: Split each batch into micro-batches of this many rows on a replica.
            "auto", the default without `steps` and `weight_per_update`, is as for `accumulate`.
            Checkpoints hold the sizes that it has chosen.
        memory_limit: As for `accumulate`.
        trim_padding: Likewise.
        merge_rows: Likewise.
        weight_per_update: Update once the window has this much weight, as for `accumulate`.
        metrics: As for `model.compile`.
        weighted_metrics: Likewise.
        loss_weights: Likewise.
        eval_dataset: What `evaluate` uses, in either form that `dataset` may have.
        evaluate_every: Evaluate after this many updates, as well as at the end.
        log_every: Record the metrics after this many updates, and reset them.
        checkpoint_dir: Where to save. All workers must see the same folder, and no other run
            may train in it meanwhile.
        checkpoint_every: Save after this many batches, as well as at the start, at the end
            and on SIGTERM.
        keep: The number of checkpoints to keep.
        extra_state: More to put in each checkpoint, by name: variables, hooks or any trackable.
        backup_workers: Under ParameterServerStrategy, how many gradients beyond `steps` may be
            begun for one update. The late ones are dropped.
        noise_scale: Log "gradient_norm", "noise_scale" and "suggested_steps".
        component: The name of a component to use in place of the registry's choice.
        registry: Where to choose from.
        jit_compile: As for `model.compile`.
        progress: Whether to show a progress bar.

    Example:
        >>> trainer = tf_accum.Trainer(model, "adamw", "mse", dataset)
        >>> logs = trainer.train()
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: Any,
        loss: Any,
        dataset: Source,
        steps: Steps = None,
        *,
        micro_batch_size: int | str | None = None,
        memory_limit: int | str | None = None,
        trim_padding: bool = False,
        merge_rows: bool = False,
        weight_per_update: float | None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        loss_weights: Any = None,
        eval_dataset: Source | None = None,
        evaluate_every: int | None = None,
        log_every: int = 10,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        keep: int = 3,
        extra_state: Mapping[str, Any] | None = None,
        backup_workers: int = 0,
        noise_scale: bool = False,
        component: str | type | None = None,
        registry: Registry | None = None,
        jit_compile: bool | str = "auto",
        progress: bool = True,
    ) -> None:
        check_backend()
        if not isinstance(model, keras.Model):
            raise TypeError(f"model must be a Keras 3 model, but is a {type(model).__name__}.")
        _check_counts(1, log_every=log_every, checkpoint_every=checkpoint_every, keep=keep)
        flags.check(progress=progress, jit_compile=jit_compile != "auto" and jit_compile)
        _check_counts(0, backup_workers=backup_workers)
        if evaluate_every is not None:
            _check_counts(1, evaluate_every=evaluate_every)
            if eval_dataset is None:
                raise ValueError("evaluate_every needs an eval_dataset.")
        shared = fit.Options(
            steps,
            weight_per_update,
            micro_batch_size,
            memory_limit,
            trim_padding,
            merge_rows,
            noise_scale,
            component,
            registry,
        )
        strategy = model.distribute_strategy
        on_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        if on_servers:
            name = arguments.component_name(component)
            check_options(weight_per_update, name, jit_compile)
            jit_compile = False
        elif backup_workers:
            raise ValueError("backup_workers needs a model made under ParameterServerStrategy.")
        self.model = model
        self._log_every, self._evaluate_every = log_every, evaluate_every
        self._checkpoint_every = checkpoint_every
        self._shows_progress = progress and process_of(strategy)[0] == 0
        self._feed = Feed("dataset", dataset, model, is_saved=checkpoint_dir is not None)
        self._eval_feed = (
            None if eval_dataset is None else Feed("eval_dataset", eval_dataset, model)
        )

        # A subclass's own `compile` may take few arguments, so it gets only those that were given.
        options = dict(
            metrics=metrics, weighted_metrics=weighted_metrics, loss_weights=loss_weights
        )
        with strategy.scope():
            model.compile(optimizer, loss, **{k: v for k, v in options.items() if v is not None})
            if jit_compile != "auto":
                model.jit_compile = jit_compile
            self._step = fit.prepare(model, shared)
            _build(model, self._feed.spec)
            if not model.trainable_weights:
                raise ValueError(f"Model {model.name!r} has no trainable weights.")
            self.optimizer.build(model.trainable_weights)
        if on_servers:
            self._runner: Runner = ParameterServerRunner(self._step, self._feed, backup_workers)
        else:
            self._runner = Runner(self._step, self._feed)

        self._stops = Stops(self._runner, catches_sigterm=checkpoint_dir is not None)
        self._divergence, self._has_reported = Divergence(model), False
        # The number of updates before a step that failed, and is not known to have counted.
        self._failed_after: int | None = None
        self._used = self._resumed_after = 0
        self._folder: RunFolder | None = None
        if checkpoint_dir is not None:
            # The checkpoint may have none of the infinities with which a weight starts.
            self._divergence.before_training()
            self._folder = RunFolder(
                checkpoint_dir, model, self._feed, extra_state or {}, keep, self._step.automatic
            )
            self._used, self._runner.dropped = self._folder.restore() or (0, 0)
            self._resumed_after = self._used
        self._saved_at = self._used, self._sizes

    @property
    def optimizer(self) -> AccumulatingOptimizer:
        """Where hooks are registered."""
        return self.model.optimizer

    @property
    def updates(self) -> int:
        """The number of updates made, in this run and those that it resumes."""
        return int(self.optimizer.iterations.numpy())

    def train(self, updates: int | None = None) -> list[dict[str, float]]:
        """Trains until the data ends, or until there have been `updates` updates in all.

        At the data's end it applies what is left in the window, and any moving average. On
        SIGTERM it saves, then raises `SystemExit`. Ctrl-C takes effect between two batches, so
        that another call goes on exactly. Weights that have become NaN or infinite give a
        warning, and are not saved.

        Returns:
            The logs of this call, each with "update", the metrics, and any "val_" metrics.
        """
        if updates is not None:
            _check_counts(0, updates=updates)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stops.holding_back())
            stack.enter_context(self._runner.explaining_errors())
            if self._folder:
                stack.enter_context(self._folder.explaining_errors())
                stack.enter_context(self._folder.writing())
            bar = stack.enter_context(self._progress_bar(updates))
            runner, history = self._runner, []
            self._begin()
            done, unlogged, used_before = self.updates, False, self._used
            while updates is None or done < updates:
                used, before = self._take_step(done), done
                if not used:
                    if self._folder and self._used == self._resumed_after > 0:
                        self._folder.warn_of_no_data()
                    self.optimizer.finalize_variable_values(self.model.trainable_weights)
                    break
                if self._step.automatic and self._used == used_before:
                    self._check_random_ops()  # Only a batch shows which graph is to run.
                self._used, done, unlogged = self._used + used, self.updates, True
                bar.update(used if updates is None else done - before)
                evaluates = _crossed(before, done, self._evaluate_every)
                if evaluates or _crossed(before, done, self._log_every):
                    history.append(self._log(trained=True, evaluates=evaluates))
                    bar.set_postfix({k: v for k, v in history[-1].items() if k != "update"})
                    unlogged = False
                if self._save_is_due and not runner.must_stop:
                    self._save()
                if runner.must_stop:
                    break
            runner.settle()
            stop = self._stops.agreed()
            # On several devices a save changes the rounding, so Ctrl-C adds none.
            if self._save_is_due or not isinstance(stop, KeyboardInterrupt):
                self._save()
            if stop := stop or self._stops.agreed():
                raise stop
            last = history.pop() if history and history[-1]["update"] == self.updates else {}
            evaluates = self._eval_feed is not None
            history.append(last | self._log(trained=unlogged, evaluates=evaluates))
            if stop := self._stops.agreed():
                raise stop
        return history

    def evaluate(self) -> dict[str, float]:
        """Returns the loss and the metrics over `eval_dataset`."""
        if self._eval_feed is None:
            raise ValueError("There is nothing to evaluate: give the Trainer an eval_dataset.")
        self._runner.settle()
        self.model.reset_metrics()
        self._eval_feed.restart()
        self._runner.test(self._eval_feed)
        return self._take_metrics()

    def _progress_bar(self, updates: int | None) -> tqdm.tqdm:
        return tqdm.tqdm(
            total=self._feed.length() if updates is None else updates,
            initial=self._used if updates is None else self.updates,
            unit="batch" if updates is None else "update",
            disable=not self._shows_progress,
        )

    def _begin(self) -> None:
        self._warn_of_failed_step()
        self.model.reset_metrics()
        self._divergence.before_training()
        self._has_reported = False
        self._step.settle()
        if self._eval_feed:
            self._runner.expect_test(self._eval_feed)
        if self._folder is None:
            return
        if not self._step.automatic:
            self._check_random_ops()
        # A run that is killed before its first periodic save then keeps its initial weights.
        if self._used == 0 or self._save_is_due:
            self._save()

    def _take_step(self, done: int) -> int:
        self._divergence.note_step()
        try:
            return self._runner.step()
        except BaseException as error:
            counted = self._runner.recover(error)
            self._used, self._failed_after = self._used + counted, None if counted else done
            raise

    def _warn_of_failed_step(self) -> None:
        failed_after, self._failed_after = self._failed_after, None
        if failed_after != self.updates:
            return
        fate = "Training goes on without the data that it had taken."
        if self._runner.again:
            fate = "Its batch runs again, so seeds and moving statistics may move twice."
        way_out = " A new Trainer resumes exactly, from the checkpoint." if self._folder else ""
        warnings.warn(f"The last call of train failed within a step. {fate}{way_out}", stacklevel=4)

    def _check_random_ops(self) -> None:
        if self._folder and (ops := self._runner.unsaved_random_ops()):
            warnings.warn(
                f"The model uses {', '.join(sorted(ops))}, whose state no checkpoint holds, so a "
                "resumed run will differ. Draw from a keras.random.SeedGenerator instead.",
                stacklevel=3,
            )

    @property
    def _sizes(self) -> Any:
        return (
            self._step.automatic.sizers[TRAIN].decisions.summary if self._step.automatic else None
        )

    @property
    def _save_is_due(self) -> bool:
        """Also if training has chosen a size that a resumed run might not choose again."""
        used, sizes = self._saved_at
        is_due = _crossed(used, self._used, self._checkpoint_every) or sizes != self._sizes
        return is_due and self._folder is not None

    def _save(self) -> None:
        if self._runner.again:
            return  # The data's place is past a batch that has yet to count.
        found = self._divergence.find()
        if self._runner.any_process(found is not None)[0]:
            self._report(found or "another worker holds NaN or infinity")
        elif self._folder:
            with self._runner.saving():
                self._folder.save(self._used, self._runner.dropped)
        self._saved_at = self._used, self._sizes

    def _report(self, found: str) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        message = f"Training is no longer finite: after update {self.updates}, {found}."
        if self._folder:
            message += " No checkpoint is saved while that lasts"
            message += f", and {self._folder.latest} stays." if self._folder.latest else "."
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _log(self, *, trained: bool, evaluates: bool) -> dict[str, float]:
        self._step.check()
        logs: dict[str, float] = {"update": self.updates}
        if trained:
            logs |= self._take_metrics()
            # The next save may be far off.
            is_suspect = not (self._has_reported or np.isfinite(logs.get("loss", 0)).all())
            if is_suspect and (found := self._divergence.find()):
                self._report(found)
        if accumulation_of(self.optimizer).noise:
            logs |= self.optimizer.statistics()
        if isinstance(self._runner, ParameterServerRunner):
            logs["dropped"] = self._runner.dropped
        if evaluates:
            logs |= {f"val_{name}": value for name, value in self.evaluate().items()}
        return logs

    def _take_metrics(self) -> dict[str, float]:
        with self.model.distribute_strategy.scope():
            results = self.model.get_metrics_result()
            if own := self._runner.logs:
                # The metrics cover all micro-batches and replicas, but a step may ignore some.
                for metric in self.model.metrics:
                    if isinstance(metric, keras.metrics.Mean) and metric.count.numpy() == 0:
                        results.pop(metric.name, None)
                results = own | results
            self.model.reset_metrics()
        return {name: np.asarray(value).tolist() for name, value in results.items()}


def _build(model: keras.Model, spec: Any) -> None:
    """A checkpoint needs all weights before the first step."""
    is_whole = all(layer.built for layer in models.layers_of(model))
    if not is_whole and own_method(model, "train_step") == "compute_loss":
        # That may call layers which the model does not, such as a tower for the targets.
        survey.of_training(model, tracing.stand_ins(spec))
    elif model.built and graphs.is_default(model.distribute_strategy):
        return
    models.build_symbolically(model, spec)


def _crossed(before: int, after: int, period: int | None) -> bool:
    return period is not None and after // period > before // period


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
            raise ValueError(
                f"{name} must be a whole number of at least {least}, but is {count!r}."
            )
