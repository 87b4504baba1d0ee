"""Hands the batches of Keras's step functions to a `Joiner`, where that has to take them."""

import itertools
from collections.abc import Callable
from typing import Any

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import models
from tf_accum.training.joining.joiner import Joiner
from tf_accum.training.joining.whole import Pieces
from tf_accum.training.step import TrainStep
from tf_accum.training.workers import batches


def train(step: TrainStep, iterator: Any, stream: Callable[[Any], Any]) -> Any:
    """Returns the logs. `stream` is the function that adds each batch's gradient to the window."""
    joiner: Joiner = step.joiner
    if not joiner.may_take:
        return stream(iterator)
    if hasattr(iterator, "element_spec"):
        takes = joiner.takes(iterator.element_spec)
    else:  # Nothing says what shapes the later batches will have.
        first = next(iterator)
        iterator = itertools.chain([first], iterator)
        local = models.local_batches(step.model, first)[0]
        takes = joiner.takes(batches.as_tensors(local), may_vary=True)
    if not takes:
        return stream(iterator)

    def run(pieces: Pieces) -> Any:
        joiner.add(pieces)
        return joiner.logs_for(pieces)

    return _each(step, iterator, "training", run)


def test(step: TrainStep, iterator: Any) -> Any:
    return _each(step, iterator, "evaluating", step.joiner.test)


def _each(step: TrainStep, iterator: Any, activity: str, run: Callable[[Pieces], Any]) -> Any:
    model, logs = step.model, []
    peers = Peers(model.distribute_strategy)
    for _ in range(model.steps_per_execution):
        if (pieces := batches.take_whole(iterator, model, peers, activity)) is None:
            break
        logs.append(run(pieces))
    if not logs:
        raise StopIteration
    return logs[-1]
