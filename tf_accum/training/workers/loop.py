"""Keeps the workers in step between one batch and the next."""

import threading
from typing import Any

import tensorflow as tf

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import models, workers
from tf_accum.overrides import override
from tf_accum.replicas import spans_processes
from tf_accum.training.fit_callbacks import FitCall
from tf_accum.training.step import TrainStep
from tf_accum.training.workers import batches, callbacks, files
from tf_accum.training.workers.functions import StepFunction


def serve(step: TrainStep) -> "Workers | None":
    """None if all of the model's replicas are in this process."""
    return Workers(step) if spans_processes(step.model.distribute_strategy) else None


class Workers:
    """Overrides methods on one model instance, around those of `KerasLoop`."""

    def __init__(self, step: TrainStep) -> None:
        self._step, self._model = step, step.model
        self._peers = Peers(step.model.distribute_strategy)
        self._predicting = threading.RLock()
        for name, method in (
            ("fit", self._fit),
            ("predict", self._predict),
            ("train_on_batch", self._train_on_batch),
            ("save", self._save),
            ("save_weights", self._save),
            (models.BUILD_METHOD, self._build),
            (models.LAST_LOGS_METHOD, self._last_logs),
        ):
            override(step.model, name, method)
        for name in ("fit", "evaluate", "train_on_batch", "test_on_batch", "save", "save_weights"):
            override(step.model, name, self._explained)

    def make(self, kind: str) -> Any:
        """Sets the model's function for "train", "test" or "predict"."""
        function = StepFunction(self._step, kind, self._peers)
        run = function.on_list if kind == "predict" else function.on_iterator
        setattr(self._model, f"{kind}_function", run)
        return run

    def _explained(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._peers.explaining_errors():
            return original(*args, **kwargs)

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = FitCall(original, args, kwargs)
        if not self._peers.meet("starting to fit", call.given is not None)[1]:
            return call.run()
        with callbacks.for_cluster(call.callbacks, self._model, self._peers) as own:
            return call.run(own)

    def _predict(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, tf.distribute.DistributedDataset) for x in (*args, *kwargs.values())):
            raise TypeError(
                "Each worker predicts by itself, so predict takes no distributed dataset. Pass "
                "the dataset itself, or this worker's shard of it."
            )
        with self._predicting, workers.with_whole_batches(self._model):
            return original(*args, **kwargs)

    def _train_on_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        logs = original(*args, **kwargs)
        self._take_state_from_chief()
        return logs

    def _build(self, original: Any, iterator: Any = None, data_batch: Any = None) -> None:
        length = 0
        if iterator is not None:
            # Reading a batch would lose those of a generator that are read ahead.
            data_batch = batches.spec_of(workers.choose_data(iterator))
            length = iterator.num_batches or 0
        least, most = self._peers.meet("starting on some data", length)
        if least != most:
            raise ValueError(
                f"One worker's data has {int(most)} batches, and another's "
                f"{int(least) or 'an unknown number'}. {batches.SAME_DATA}"
            )
        original(data_batch=data_batch)

    def _last_logs(self, original: Any, logs: Any) -> Any:
        self._peers.meet("at the end of its data")
        self._take_state_from_chief()
        return original(logs)

    def _take_state_from_chief(self) -> None:
        """So that all workers validate, predict and save with the same model."""
        if variables := workers.moving_state(self._model):
            values = self._peers.from_chief([variable.numpy() for variable in variables])
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def _save(self, original: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        accumulation = self._step.accumulation
        if accumulation and int(accumulation.placement.stored.counters().count):
            self._peers.meet("saving a window that is not empty")
        overwrites = args[0] if args else kwargs.get("overwrite", True)
        with files.renamed_when_whole(filepath, overwrites=overwrites) as path:
            return original(path, *args, **kwargs)
