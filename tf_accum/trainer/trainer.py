"""A training loop that can be killed at any moment and resumed exactly."""

import contextlib
import functools
import numbers
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tqdm

from tf_accum import flags, tracing
from tf_accum.accumulators import arguments
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks.calls.naming import record_aside
from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.models import is_all_built, own_method
from tf_accum.internals import graphs
from tf_accum.registry import Registry
from tf_accum.replicas import process_of
from tf_accum.resuming.divergence import Divergence
from tf_accum.trainer.callbacks import Callbacks
from tf_accum.trainer.coordinator import ParameterServerRunner, check_options
from tf_accum.trainer.feed import Feed, Source
from tf_accum.trainer.runner import Runner
from tf_accum.trainer.saves import Saves
from tf_accum.trainer.stops import Stops
from tf_accum.training import fit, python_data
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, check_backend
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
        global_batch: Likewise.
        weight_per_update: Update once the window has this much weight, as for `accumulate`.
        metrics: As for `model.compile`.
        weighted_metrics: Likewise.
        loss_weights: Likewise.
        class_weight: As for `model.fit`.
        callbacks: Keras callbacks, which checkpoints hold too. To them, an epoch is
            `evaluate_every` updates, or else `log_every`.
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
        global_batch: bool = False,
        weight_per_update: float | None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        loss_weights: Any = None,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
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
            global_batch,
            noise_scale,
            component,
            registry,
        )
        strategy = model.distribute_strategy
        on_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        if on_servers:
            name = arguments.component_name(component)
            check_options(weight_per_update, name, jit_compile, global_batch)
            jit_compile = False
        elif backup_workers:
            raise ValueError("backup_workers needs a model made under ParameterServerStrategy.")
        self.model = model
        self._log_every, self._evaluate_every = log_every, evaluate_every
        self._epoch_length = evaluate_every or log_every
        self._callbacks = Callbacks(callbacks, model)
        self._shows_progress = progress and process_of(strategy)[0] == 0
        self._feed = Feed(
            "dataset",
            dataset,
            model,
            class_weight=class_weight,
            is_saved=checkpoint_dir is not None,
        )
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
        # The number of updates before a step that failed, and is not known to have counted.
        self._failed_after: int | None = None
        self._saves = None
        if checkpoint_dir is not None:
            parts = self._step, self._runner, self._feed
            self._saves = Saves(checkpoint_dir, *parts, extra_state or {}, keep, checkpoint_every)
        self._folder = self._saves.folder if self._saves else None
        self._divergence = Divergence(model, self._folder)
        self._used, self._metrics_from = 0, None
        if self._saves:
            # The checkpoint may have none of the infinities with which a weight starts.
            self._divergence.before_training()
            if (saved := self._saves.restore()) and self._callbacks.resume_from(saved):
                self._metrics_from = saved
            self._used = self._saves.resumed_after

    @property
    def optimizer(self) -> AccumulatingOptimizer:
        """Where hooks are registered."""
        return self.model.optimizer

    @property
    def updates(self) -> int:
        """The number of updates made, in this run and those that it resumes."""
        return int(self.optimizer.iterations.numpy())

    def train(self, updates: int | None = None) -> list[dict[str, float]]:
        """Trains until the data ends, a callback stops it, or there have been `updates` in all.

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
            feeds = filter(None, [self._feed, self._eval_feed])
            stack.enter_context(python_data.while_reading(feed.dataset for feed in feeds))
            if self._saves:
                stack.enter_context(self._saves.writing())
            bar = stack.enter_context(self._progress_bar(updates))
            self._prepare()
            epochs = sys.maxsize if updates is None else -(-updates // self._epoch_length)
            stack.enter_context(self._callbacks.training(self._folder, epochs))
            # A run that is killed before its first periodic save then keeps its initial weights.
            if self._saves and (self._used == 0 or self._save_is_due):
                self._save()
            return self._finish(self._run(updates, bar))

    def _run(self, updates: int | None, bar: tqdm.tqdm) -> list[dict[str, float]]:
        runner, callbacks, history = self._runner, self._callbacks, []
        done, used_before = self.updates, self._used
        while (updates is None or done < updates) and not callbacks.position.has_stopped:
            callbacks.begin_batch()
            used, before = self._take_step(done), done
            if not used:
                if self._saves and self._used == self._saves.resumed_after > 0:
                    self._saves.place.warn_of_no_data()
                runner.finalize()
                break
            if self._saves and self._step.automatic and self._used == used_before:
                self._saves.warn_of_unsaved_draws()  # Only a batch shows which graph is to run.
            self._used, done = self._used + used, self.updates
            bar.update(used if updates is None else done - before)
            callbacks.end_batch(self._batch_logs)
            evaluates = _crossed(before, done, self._evaluate_every)
            if evaluates or _crossed(before, done, self._log_every):
                history.append(self._log(evaluates=evaluates))
                bar.set_postfix({k: v for k, v in history[-1].items() if k != "update"})
            if _crossed(before, done, self._epoch_length):
                callbacks.end_epoch()
            if self._save_is_due and not runner.must_stop:
                self._save()
            if runner.must_stop:
                break
        if callbacks.position.has_stopped:
            runner.finalize()
        return history

    def _finish(self, history: list[dict[str, float]]) -> list[dict[str, float]]:
        self._runner.settle()
        stop = self._stops.agreed()
        if self._save_is_due or not isinstance(stop, KeyboardInterrupt):
            self._save()
        if stop := stop or self._stops.agreed():
            raise stop
        last = history.pop() if history and history[-1]["update"] == self.updates else {}
        history.append(last | self._log(evaluates=self._eval_feed is not None))
        if self._callbacks.end_epoch():
            self._save()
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

    def _prepare(self) -> None:
        self._warn_of_failed_step()
        # What callbacks see of the metrics must not depend on where the run was stopped.
        if self._saves and self._metrics_from:
            self._saves.contents.restore_metrics(self._metrics_from)
        elif not (self._callbacks and self._callbacks.position.is_unlogged):
            self.model.reset_metrics()
            self._callbacks.position.is_unlogged = False
        self._metrics_from = None
        self._divergence.before_training()
        self._step.settle()
        if self._eval_feed:
            self._runner.expect_test(self._eval_feed)
        if self._saves and not self._step.automatic:
            self._saves.warn_of_unsaved_draws()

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

    @property
    def _save_is_due(self) -> bool:
        return self._saves is not None and self._saves.is_due(self._used)

    def _save(self) -> None:
        """Without a folder, it only checks that training is finite."""
        if self._runner.again:
            return  # The data's place is past a batch that has yet to count.
        is_finite = self._divergence.allows_saving()
        if self._saves:
            if is_finite:
                self._saves.save(self._used, self._callbacks.export())
            self._saves.note_save(self._used)

    def _log(self, *, evaluates: bool) -> dict[str, float]:
        self._step.check()
        logs: dict[str, float] = {"update": self.updates}
        if self._callbacks.position.is_unlogged:
            logs |= self._take_metrics()
            if not np.isfinite(logs.get("loss", 0)).all():
                self._divergence.warn_if_found()  # The next save may be far off.
        if accumulation_of(self.optimizer).noise:
            logs |= self.optimizer.statistics()
        if isinstance(self._runner, ParameterServerRunner):
            logs["dropped"] = self._runner.dropped
        if evaluates:
            results = self._callbacks.evaluating(self.evaluate)
            logs |= {f"val_{name}": value for name, value in results.items()}
        self._callbacks.note_entry(logs)
        return logs

    def _take_metrics(self) -> dict[str, float]:
        results = self._read_metrics()
        with self.model.distribute_strategy.scope():
            self.model.reset_metrics()
        return results

    def _batch_logs(self) -> dict[str, float]:
        """Until a window of kept batches has run, the metrics hold nothing."""
        if self._step.joiner.is_waiting and models.has_empty_metrics(self.model):
            return _as_lists(self._runner.logs_of_kept())
        return self._read_metrics()

    def _read_metrics(self) -> dict[str, float]:
        with self.model.distribute_strategy.scope():
            results = self.model.get_metrics_result()
            if own := self._runner.logs:
                # The metrics cover all micro-batches and replicas, but a step may ignore some.
                for metric in self.model.metrics:
                    if isinstance(metric, keras.metrics.Mean) and metric.count.numpy() == 0:
                        results.pop(metric.name, None)
                results = own | results
        return _as_lists(results)


def _as_lists(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in logs.items()}


def _build(model: keras.Model, spec: Any) -> None:
    """A checkpoint needs all weights before the first step."""
    if not is_all_built(model) and own_method(model, "train_step") == "compute_loss":
        # That may call layers which the model does not, such as a tower for the targets.
        with contextlib.suppress(Exception):  # The step will raise it again.
            record_aside(
                model, Recording(), functools.partial(_loss_of, model), tracing.stand_ins(spec)
            )
    elif model.built and graphs.is_default(model.distribute_strategy):
        return
    models.build_symbolically(model, spec)


def _loss_of(model: keras.Model, batch: Any) -> Any:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    predicted = models.forward(model, x, training=True)
    return models.loss_of(model, x, y, predicted, weights, training=True)


def _crossed(before: int, after: int, period: int | None) -> bool:
    return period is not None and after // period > before // period


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
            raise ValueError(
                f"{name} must be a whole number of at least {least}, but is {count!r}."
            )
