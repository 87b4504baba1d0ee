"""Takes the place of Keras's step functions, which cannot reduce logs over workers."""

import functools
from typing import Any

import keras

from tf_accum import replicas, rows
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.shares import share_of
from tf_accum.frameworks import models
from tf_accum.frameworks.keras3 import workers
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.step import TrainStep
from tf_accum.training.step_graphs import StepGraphs
from tf_accum.training.workers import batches, logs

_ACTIVITIES = {"train": "training", "test": "evaluating"}


class StepFunction:
    """For "train", "test" or "predict". Its graphs take any number of rows, as shares vary."""

    def __init__(self, owner: TrainStep, kind: str, peers: Peers) -> None:
        self._model, self._strategy = owner.model, owner.model.distribute_strategy
        self._kind, self._peers = kind, Peers(None) if kind == "predict" else peers
        self._graphs = StepGraphs(owner, kind, self._on_replicas)
        self._spec: Any = None

    def on_iterator(self, iterator: Any) -> Any:
        spec = batches.spec_of(iterator) if hasattr(iterator, "element_spec") else None
        found = []
        for _ in range(self._model.steps_per_execution):
            shares = batches.take(iterator, self._model, self._peers, _ACTIVITIES[self._kind])
            if shares is None:
                break
            found.append(self._run(shares, spec))
        if not found:
            raise StopIteration
        return found[-1]

    def on_list(self, given: list[Any]) -> Any:
        """This worker's replicas predict all the rows."""
        count, outputs = len(self._strategy.extended.worker_devices), []
        for batch in map(batches.as_tensors, given):
            outputs += self._run([share_of(batch, i, i + 1, count) for i in range(count)], None)
        return keras.tree.map_structure(lambda *parts: workers.concat(parts), *outputs)

    def _run(self, shares: list[Any], spec: Any) -> Any:
        if models.has_own(self._model, name := f"make_{self._kind}_function"):
            raise ValueError(
                f"Model {self._model.name!r} has its own {name}, which cannot be used under "
                f"MultiWorkerMirroredStrategy. Override {self._kind}_step instead."
            )
        if spec is None:
            spec = rows.common_specs(rows.specs_of(shares[0], any_rows=True), self._spec)
            self._spec = spec

        def run(way: Way) -> Any:
            return self._graphs.get(way, [spec] * len(shares))(shares)

        if sizer := self._graphs.sizer:
            return sizer.run(shares, run, spec)
        return self._peers.together(functools.partial(run, Way()))

    def _on_replicas(self, shares: list[Any]) -> Any:
        strategy, step = self._strategy, getattr(self._model, f"{self._kind}_step")
        batch = replicas.batch_of(strategy, shares)
        if self._kind == "predict":
            return list(strategy.experimental_local_results(strategy.run(step, args=(batch,))))
        return logs.of_all_replicas(self._model, step, batch)
