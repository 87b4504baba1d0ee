"""The reasons that `explain` and the warnings give."""

from typing import NamedTuple


class Cause(NamedTuple):
    """A reason to need the whole batch.

    Attributes:
        culprit: Such as "the loss 'info_nce'".
        reason: Such as "compares rows".
        is_certain: Whether micro-batches are known to give something else.
    """

    culprit: str
    reason: str
    is_certain: bool = False

    def __str__(self) -> str:
        return f"{self.culprit} {self.reason}"
