"""Lets a configurable parser keep the class-level `inference_fn` of the interface."""

import types
from collections.abc import Callable
from typing import Any


class class_or_instance_method:
    """A method that, called on the class, runs on an instance with default settings.

    A plain classmethod would ignore the settings of the instance it was called on, and so prepare
    inputs differently from those that the model was trained on.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        if instance is not None:
            return types.MethodType(self._method, instance)

        def with_defaults(inputs: Any) -> Any:
            return self._method(owner(), inputs)

        with_defaults.__doc__ = self.__doc__
        return with_defaults
