"""An accumulator for a whole model."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.accumulators.base import Accumulator, operation, unconverted
from tf_accum.hooks.gradient_hooks import MICRO_BATCH, UPDATE, HasHooks, Hooks
from tf_accum.registry import ComponentSpec, Registry, declared, default_registry
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import Gradient, Kind, MicroBatch


class GradientAccumulator(Accumulator, HasHooks):
    """Accumulates the gradients of a list of variables, with one op for each micro-batch.

    Args:
        variables: TensorFlow or Keras variables, of any floating-point dtypes.
        reduction: "mean" gives sum(weight * grad) / sum(weight); "sum" gives the numerator.
        component: The name of a component to use in place of the registry's choice.
        registry: Where to choose from.

    Example:
        >>> accumulator = tf_accum.GradientAccumulator(model.trainable_variables)
        >>> for x, y in micro_batches:
        ...     accumulator.apply_grads(gradients(x, y), weight=len(x))
        >>> optimizer.apply(accumulator.take_grads(), model.trainable_variables)
    """

    def __init__(
        self,
        variables: Iterable[Any],
        *,
        reduction: str = "mean",
        component: str | type | None = None,
        registry: Registry = default_registry,
    ) -> None:
        self._variables = arguments.Variables(variables)
        self._own_hooks = Hooks()
        spec = ComponentSpec(
            "GradientAccumulator",
            "Accumulate",
            tensors=self._variables.specs,
            device=self._variables.device(),
            options={"reduction": arguments.reduction(reduction)},
        )
        state = declared.DeclaredState()
        super().__init__(LazyWindow(spec, registry, arguments.component_name(component), state))
        self._track_trackable(state, declared.NAME)

    @unconverted
    def apply_grads(
        self,
        grads: Iterable[Any],
        *,
        weight: Any = 1.0,
        local_step: Any = None,
        trace: dict[str, Any] | None = None,
    ) -> tf.Operation | None:
        """Adds one micro-batch. If anything is wrong with it, none of it is added.

        Args:
            grads: For each variable, a tensor, `tf.IndexedSlices` or None.
            weight: What the micro-batch's loss was divided by. Weight 0 adds nothing, even NaN.
            local_step: The global step at which the weights were read. If that has since moved
                on, the micro-batch is dropped and counted.
            trace: A dict for the component to fill with what it did.
        """
        weight, step = arguments.real("weight", weight), arguments.local_step(local_step)
        grads = self._own_hooks.transform(self._variables.gradients(grads), self._variables.index)
        added = self._window.add(MicroBatch(grads, weight, local_step=step), trace)
        self._own_hooks.call(MICRO_BATCH, lambda: [added.count], when=lambda: added.accepted)
        return operation(added.count, None)

    @unconverted
    def take_grads(self, num_required: Any = 1, *, timeout: Any = None) -> list[Gradient]:
        """Waits for `num_required` micro-batches, then returns all that is there and clears it.

        A variable that had only None gives None, and one that had only sparse gradients gives
        `tf.IndexedSlices` with sorted, distinct indices. A graph fixes these forms when it is
        traced, from all gradients applied or traced until then; one that is missing from a
        window is then zeros.

        Raises:
            tf.errors.DeadlineExceededError: `timeout` seconds have passed.
            tf.errors.OutOfRangeError: The accumulator is closed and empty.
        """
        seen = self._window.seen
        kinds = None if tf.executing_eagerly() else seen if any(seen) else [Kind.DENSE] * len(seen)
        required = arguments.integer("num_required", num_required)
        taken = self._window.take(kinds, required, arguments.timeout(timeout))
        self._own_hooks.call(UPDATE, lambda: [taken.count])
        return taken.grads

    def _hooks(self) -> Hooks:
        return self._own_hooks

    def _check_hooked(self, variable: Any) -> None:
        self._variables.index(variable)
