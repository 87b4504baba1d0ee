"""The types of the Accumulate stage."""

from tf_accum.windows.window import (
    NEVER_STALE,
    Added,
    Counters,
    Gradient,
    Kind,
    MicroBatch,
    Stored,
    Taken,
    Window,
    invalid,
    kinds_of,
    label,
    widest,
)

__all__ = [
    "NEVER_STALE",
    "Added",
    "Counters",
    "Gradient",
    "Kind",
    "MicroBatch",
    "Stored",
    "Taken",
    "Window",
    "invalid",
    "kinds_of",
    "label",
    "widest",
]
