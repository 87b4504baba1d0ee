"""The graph in which a step runs, and what becomes of a step that leaves it."""

import contextlib
from collections.abc import Iterator

from tf_accum.internals import graphs


class CannotSplit(ValueError):
    """What the step does cannot be taken out of it. The message says why."""


class Scope:
    """What a step does inside a branch, a loop or a `tf.function` cannot be taken out of it."""

    def __init__(self) -> None:
        self._graph = graphs.current_graph()
        self._refusal: CannotSplit | None = None

    def require(self, action: str) -> None:
        """Ends the trace of any inner graph, which a `tf.function` would otherwise keep."""
        if graphs.current_graph() is not self._graph:
            self._refusal = CannotSplit(
                f"the model's step {action} inside a tf.cond, a loop or a tf.function of its own"
            )
            raise self._refusal

    @contextlib.contextmanager
    def unwrapping(self) -> Iterator[None]:
        """Keras and AutoGraph change the exceptions that pass through them."""
        try:
            yield
        except Exception:
            if self._refusal is None:
                raise
            raise self._refusal from None
