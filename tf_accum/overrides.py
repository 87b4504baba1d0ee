"""Replaces attributes of one instance, unseen by Keras's tracking and so by its files."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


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

    vars(target)[name] = overridden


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
