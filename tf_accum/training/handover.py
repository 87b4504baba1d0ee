"""What stands in the place of an `Accumulation` for an optimizer of Keras 2."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.accumulators import arguments
from tf_accum.accumulators.base import unconverted
from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks.keras2 import optimizers
from tf_accum.overrides import Shared, overriding
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.source import Receiver
from tf_accum.windows.window import Gradient, MicroBatch

Call = Callable[[Iterable[Gradient]], Any]


class Handover(Accumulation):
    """Hands each batch's gradient to the optimizer's own `apply_gradients`, as the step called it.

    Nothing is pending between batches, so the model keeps its optimizer, and saves nothing of ours.
    """

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__(model.name, model.optimizer, settings, model.distribute_strategy)
        self._model = model
        # For each replica, the calls of its latest step that have not been made yet.
        self._calls: dict[int, collections.deque[Call]] = {}
        self._latest_variables: list[Any] = []
        self._intercepting = Shared(self._intercepted)

    @property
    def is_built(self) -> bool:
        return True

    @property
    def variables(self) -> arguments.Variables:
        """Those of Keras's own step, which alone needs a window."""
        weights = self._model.trainable_weights
        if not (self._variables and list(map(id, self._variables.all)) == list(map(id, weights))):
            self._start(arguments.Variables(weights))
        assert self._variables is not None
        return self._variables

    @property
    def _needs_slices(self) -> bool:
        return not self.settings.merge_rows

    @property
    def owners(self) -> list[Any]:
        return self._latest_variables

    def hooked(self, grads: Iterable[Gradient], scale: Any) -> list[Gradient]:
        return list(grads)

    @contextlib.contextmanager
    def diverting(self, receiver: Receiver) -> Iterator[None]:
        self._calls[replicas.local_index()] = collections.deque()
        with self._intercepting(), super().diverting(receiver):
            yield

    def _intercepted(self) -> contextlib.AbstractContextManager[None]:
        own = functools.partial(self._apply_gradients, self.optimizer.apply_gradients)
        return overriding(self.optimizer, apply_gradients=own)

    @unconverted
    def _apply_gradients(self, original: Any, grads_and_vars: Any, *args: Any, **kw: Any) -> Any:
        if self.receiver is None:
            return original(grads_and_vars, *args, **kw)
        pairs = list(grads_and_vars)
        grads, variables = [grad for grad, _ in pairs], [variable for _, variable in pairs]
        self._latest_variables = variables
        optimizers.build_for(self.optimizer, grads, variables)
        self._calls[replicas.local_index()].append(
            lambda own: original(list(zip(own, variables, strict=True)), *args, **kw)
        )
        self.receiver.receive(grads, None, None)
        return self.optimizer.iterations

    def add(self, own: Contribution, gate: Callable[[Any], Any] = contextlib.nullcontext) -> None:
        strategy = self.placement.strategy

        def step(given: list[Contribution]) -> None:
            def in_replica() -> None:
                replica = replicas.local_index()
                self._calls[replica].popleft()(self._part_of_sum(given[replica].batch))

            with gate(given):
                if strategy is None:
                    in_replica()
                else:
                    strategy.extended.call_for_each_replica(in_replica)

        self._without_last_strays(own, lambda: 1.0)  # The step has undone any loss scale.
        self.placement.submit(own, step)

    def _part_of_sum(self, batch: MicroBatch) -> list[Gradient]:
        """The optimizer adds up the replicas' gradients."""
        weight, factor = batch.weight, batch.scale
        if self.summing:
            factor *= weight
        elif not tf.is_tensor(weight):
            factor /= replicas.count()
        elif replicas.count() > 1:
            factor *= tf.math.divide_no_nan(weight, *replicas.all_sum([weight]))
        is_one = not tf.is_tensor(factor) and factor == 1
        return list(batch.grads) if is_one else gradients.each_times(batch.grads, factor)
