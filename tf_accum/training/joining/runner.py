"""Runs a step on a batch of which every process has all the rows."""

from typing import Any

import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.shares import share_of
from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import overriding
from tf_accum.training.repeatable import TracedShapes
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.step import TrainStep
from tf_accum.training.step_graphs import StepGraphs
from tf_accum.training.survey import specs_of
from tf_accum.training.workers import logs


class BatchRunner:
    """For "train" or "test". As under Keras, a graph has a batch's own shapes until they vary."""

    def __init__(self, owner: TrainStep, kind: str, shapes: TracedShapes, purpose: str) -> None:
        """`shapes` has those of its graphs under the name `purpose`."""
        self._owner, self._kind, self._shapes, self._purpose = owner, kind, shapes, purpose
        self._strategy = strategy = owner.model.distribute_strategy
        self._graphs, self._peers = StepGraphs(owner, kind, self._on_replicas), Peers(strategy)
        local = strategy.num_replicas_in_sync // self._peers.count
        self._own = slice(self._peers.index * local, (self._peers.index + 1) * local)
        self._composites: Any = None
        # The form of the latest shares that have run, and the specs of this process's.
        self._latest: tuple[Any, Any] = None, None

    def shares_of(self, batch: Any) -> list[Any]:
        """One for each replica of the cluster."""
        count = self._strategy.num_replicas_in_sync
        if count == 1 or self._owner.is_global:
            return [batch] * count
        return [share_of(batch, replica, replica + 1, count) for replica in range(count)]

    def error_in_tracing(self, shares: list[Any]) -> Exception | None:
        """What the model's own code raises for such a batch. Its forecast needs that trace too."""
        if self._is_like_latest(shares):
            return None
        forecaster = self._owner.forecasters[f"{self._kind}_step"]
        forecaster.trace(shares[0], self._specs_for(shares)[0])
        return forecaster.error

    def run(self, shares: list[Any]) -> Any:
        """Returns the logs."""
        is_known = self._is_like_latest(shares)
        specs = self._latest[1] if is_known else self._specs_for(shares)[self._own]
        own = shares[self._own]

        def run(way: Way) -> Any:
            return self._graphs.get(way, specs)(own)

        with overriding(self._owner, has_runner=True):
            sizer = self._graphs.sizer
            logs = (
                sizer.run(own, run, specs[0]) if sizer else self._peers.together(lambda: run(Way()))
            )
        self._latest = _form_of(shares), specs
        return logs

    def _is_like_latest(self, shares: list[Any]) -> bool:
        """Finding its specs again would take as long as a short step."""
        return self._latest[0] is not None and _form_of(shares) == self._latest[0]

    def _specs_for(self, shares: list[Any]) -> list[Any]:
        if self._peers.count > 1 and not self._owner.is_global:
            # All workers must take one plan, and trace it at the same times.
            for share in shares:
                self._composites = rows.common_specs(specs_of(share), self._composites)
            return [self._composites] * len(shares)
        self._composites = rows.common_specs(specs_of(shares[0]), self._composites)
        given = shares[:1] if self._owner.is_global else shares
        specs = self._shapes.specs_for(self._purpose, given, self._composites)
        return specs * (len(shares) // len(given))

    def _on_replicas(self, shares: list[Any]) -> Any:
        model, strategy = self._owner.model, self._strategy
        step = getattr(model, f"{self._kind}_step")
        if self._owner.is_global:  # All replicas have the same logs.
            found = strategy.run(tf.autograph.experimental.do_not_convert(lambda: step(shares[0])))
            return strategy.experimental_local_results(found)[0]
        if self._peers.count > 1:
            return logs.of_all_replicas(model, step, replicas.batch_of(strategy, shares))
        return models.train_on_replicas(model, shares)


def _form_of(shares: list[Any]) -> Any:
    """None unless all their parts are dense."""
    if all(part is None or isinstance(part, tf.Tensor) for part in tf.nest.flatten(shares)):
        return tf.nest.map_structure(lambda x: x if x is None else (x.dtype, *x.shape), shares)
    return None
