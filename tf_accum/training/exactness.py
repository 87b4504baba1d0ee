"""Says so, once, where the user's settings cannot give the large batch's weights."""

import warnings


class InexactWarning(UserWarning):
    """Accumulation may not give the large batch's weights. The message says why, and what to do."""


class Exactness:
    """The warnings about one model."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(f"Not exactly the large batch: {message}", InexactWarning, stacklevel=3)
