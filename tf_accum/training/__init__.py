"""The training step, and the two ways into it: `accumulate` and `AccumulatingOptimizer`."""

from typing import Any

import tf_accum
from tf_accum.sources.exactness import InexactWarning
from tf_accum.training.fit import accumulate, explain
from tf_accum.training.optimizer import AccumulatingOptimizer

__all__ = ["AccumulatingOptimizer", "InexactWarning", "accumulate", "explain"]


def __getattr__(name: str) -> Any:
    """Released programs may import these from here."""
    if name in ("Trainer", "serve"):
        return getattr(tf_accum, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
