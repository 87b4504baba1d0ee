"""How the wrapper was called, so that the update can call the wrapped optimizer in the same way.

A subclass may override `apply_gradients` as well as `apply`, and give either more arguments.
"""

import dataclasses
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks.keras3 import optimizers


@dataclasses.dataclass(frozen=True)
class OptimizerCall:
    """A call without its gradients. The default is the one that Keras's own step makes.

    Attributes:
        method: "apply_gradients" or "apply".
        variables: Those that were passed, or None for all.
        args, kwargs: Any further arguments.
    """

    method: str = "apply_gradients"
    variables: list[Any] | None = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def has_tensors(self) -> bool:
        """Whether a further argument is a value of this batch, such as its loss."""
        given = tf.nest.flatten([self.args, self.kwargs])
        return any(isinstance(each, tf.Tensor | tf.IndexedSlices) for each in given)

    def check(self, optimizer: Any, *, spans_batches: bool) -> None:
        """Refuses now what would fail only at the update."""
        if not (self.args or self.kwargs):
            return
        name = f"{type(optimizer).__name__}.{self.method}"
        try:
            signature = inspect.signature(getattr(optimizer, self.method))
            signature.bind(*self._first_arguments([], []), *self.args, **self.kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}. Nothing was accumulated.") from None
        if spans_batches and self.has_tensors:
            raise TypeError(
                f"{name} was given a tensor beside the gradients, and a window of several batches "
                "cannot know its value for them all. Pass a variable, or pass one large batch to "
                "accumulate(model) with no steps. Nothing was accumulated."
            )

    def repeat(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Makes the call with a window's gradients, of which there is one for each variable."""
        pairs = list(zip(grads, variables, strict=True))
        if self.variables is not None and optimizers.has_own_apply(optimizer):
            # It gets the variables that it was passed, in that order, and no None for the others.
            places = {_identity(each): i for i, each in enumerate(self.variables)}
            pairs = [(g, v) for g, v in pairs if g is not None or _identity(v) in places]
            pairs.sort(key=lambda pair: places.get(_identity(pair[1]), len(places)))
        self.make(optimizer, [g for g, _ in pairs], [v for _, v in pairs])

    def make(self, optimizer: Any, grads: Any, variables: Any, *, of_class: bool = False) -> None:
        """`of_class` passes over a method that was set on the instance."""
        given = *self._first_arguments(grads, variables), *self.args
        if of_class:
            getattr(type(optimizer), self.method)(optimizer, *given, **self.kwargs)
        else:
            getattr(optimizer, self.method)(*given, **self.kwargs)

    def _first_arguments(self, grads: Any, variables: Any) -> list[Any]:
        if self.method == "apply":
            return [grads, variables]
        return [list(zip(grads, variables, strict=True))]


class OptimizerCalls:
    """The latest call on each replica."""

    def __init__(self) -> None:
        self._latest: dict[int, OptimizerCall] = {}
        # The threads that are in `repeat`. Each replica has its own.
        self._repeating: set[int] = set()

    def note(self, call: OptimizerCall) -> None:
        self._latest[replicas.local_index()] = call

    @property
    def latest(self) -> OptimizerCall:
        return self._latest.get(replicas.local_index(), OptimizerCall())

    def repeat(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        call = self.latest
        self._repeating.add(threading.get_ident())
        try:
            call.repeat(optimizer, grads, variables)
        finally:
            self._repeating.discard(threading.get_ident())

    @property
    def is_repeating(self) -> bool:
        return threading.get_ident() in self._repeating


def _identity(variable: Any) -> int:
    return id(optimizers.backend_variable(variable))
