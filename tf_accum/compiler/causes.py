"""The reasons that `explain` and the warnings give."""

from typing import Any, NamedTuple


class Cause(NamedTuple):
    """A reason to need the whole batch.

    Attributes:
        culprit: Such as "the loss 'info_nce'".
        reason: Such as "compares rows".
        is_certain: Whether micro-batches are known to give something else.
        layer: The culprit, if it is one.
    """

    culprit: str
    reason: str
    is_certain: bool = False
    layer: Any = None

    def __str__(self) -> str:
        return f"{self.culprit} {self.reason}"
