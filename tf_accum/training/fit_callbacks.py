"""Reads and replaces the callbacks in a call of `fit`."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import keras

from tf_accum.frameworks.keras3 import workers
from tf_accum.training.step import TrainStep


@dataclasses.dataclass(frozen=True)
class FitCall:
    fit: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def given(self) -> Any:
        """None if there are none. A subclass's own `fit` may not even take any."""
        place = _place_of_callbacks(self.fit)
        return self.args[place] if place < len(self.args) else self.kwargs.get("callbacks")

    @property
    def callbacks(self) -> list[Any]:
        return listed(self.given)

    def run(self, callbacks: list[Any] | None = None) -> Any:
        """With those in place of the ones that were given."""
        if callbacks is None:
            return self.fit(*self.args, **self.kwargs)
        own: Any = callbacks
        if isinstance(self.given, keras.callbacks.CallbackList):
            own = copy.copy(self.given)
            own.callbacks = callbacks
            workers.call_in_this_thread(own)
        if (place := _place_of_callbacks(self.fit)) >= len(self.args):
            return self.fit(*self.args, **{**self.kwargs, "callbacks": own})
        return self.fit(*self.args[:place], own, *self.args[place + 1 :], **self.kwargs)


class FitWrapper(keras.callbacks.Callback):
    """A callback that must also see and change the call of `fit` that it is given to."""

    def run_fit(self, step: TrainStep, call: FitCall, callbacks: list[Any]) -> Any:
        """`callbacks` are the ones to run `call` with, this one among them."""
        raise NotImplementedError


def listed(given: Any) -> list[Any]:
    """The callbacks in any form that `fit` takes them in."""
    if isinstance(given, keras.callbacks.CallbackList):
        return list(given.callbacks)
    return keras.tree.flatten(given or [])


def _place_of_callbacks(fit: Any) -> int:
    """Their place among the positional arguments of `fit`. If they have none, one past all."""
    named = inspect.getfullargspec(inspect.unwrap(fit))
    if named.varargs and "callbacks" not in (*named.args, *named.kwonlyargs):
        return _place_of_callbacks(keras.Model.fit)
    return named.args.index("callbacks") - 1 if "callbacks" in named.args else sys.maxsize
