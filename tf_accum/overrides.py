"""Replaces attributes of one instance, unseen by Keras's tracking and so by its files."""

import contextlib
import functools
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

_MARK = "_tf_accum_override"


@contextlib.contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes on one instance for a while."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def override(target: Any, name: str, method: Any) -> None:
    """Has `target.name(...)` call `method(original, ...)` from now on."""
    original = getattr(target, name)

    @functools.wraps(original)
    def overridden(*args: Any, **kwargs: Any) -> Any:
        return method(original, *args, **kwargs)

    vars(overridden)[_MARK] = overridden  # Another's `wraps` copies this, but is not it.
    vars(target)[name] = overridden


@contextlib.contextmanager
def without_overrides(target: Any, keeping: Container[str] = ()) -> Iterator[None]:
    """Meanwhile, what `override` has replaced is back. Any new overrides then go."""

    def strip() -> dict[str, Any]:
        found = {x: own[x] for x in own if x not in keeping and _is_override(own[x])}
        for name, method in found.items():
            while _is_override(method):
                method = method.__wrapped__
            if getattr(method, "__func__", None) is getattr(type(target), name, False):
                del own[name]
            else:
                own[name] = method
        return found

    own = vars(target)
    before = strip()
    try:
        yield
    finally:
        strip()
        own.update(before)


def _is_override(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and vars(value).get(_MARK) is value


class Shared:
    """A context that replicas take turns within: the first enters and the last leaves."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self.users = 0
        self._make, self._stack = make, contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if not self.users:
            self._stack.enter_context(self._make())
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self._stack.close()
