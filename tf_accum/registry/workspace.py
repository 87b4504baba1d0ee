"""The state that a chain of components shares."""

from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")


class Workspace:
    """Named state, which later components can read, and scratch, which is shared by type."""

    def __init__(self) -> None:
        self._named: dict[str, Any] = {}
        self._inherited: frozenset[str] = frozenset()
        self._scratch: dict[type, Any] = {}

    def declare(self, name: str, value: T) -> T:
        """Adds state, or raises `tf.errors.AlreadyExistsError`.

        Variables and other trackables, also in a nest, are stored with the optimizer or
        accumulator that chose the component.
        """
        if name in self._named:
            raise tf.errors.AlreadyExistsError(None, None, f"State {name!r} is already declared.")
        self._named[name] = value
        return value

    def lookup(self, name: str) -> Any:
        """Returns declared state, or raises `tf.errors.NotFoundError`."""
        if name not in self._named:
            message = f"No component has declared state {name!r}. Declared: {list(self._named)}."
            raise tf.errors.NotFoundError(None, None, message)
        return self._named[name]

    def declared(self) -> dict[str, Any]:
        """Returns the state that was declared here, and not before a `branch`."""
        return {name: value for name, value in self._named.items() if name not in self._inherited}

    def scratch(self, kind: type[T]) -> T:
        """Returns the one `kind()` of this workspace. It is never stored in a checkpoint."""
        if kind not in self._scratch:
            self._scratch[kind] = kind()
        return self._scratch[kind]

    def branch(self) -> "Workspace":
        """Returns a workspace with the same contents, whose new declarations stay its own."""
        other = Workspace()
        other._named, other._scratch = dict(self._named), self._scratch
        other._inherited = frozenset(self._named)
        return other
