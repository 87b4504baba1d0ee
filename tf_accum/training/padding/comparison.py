"""Compares what a row gives whole and cut, and names what differs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.frameworks import models
from tf_accum.training.padding.probe import GRADIENT, Fails, Results, Span


def tolerance_of(model: keras.Model) -> float:
    """Sums of another length round otherwise. A GPU multiplies float32 at float16's precision."""
    dtypes = {layer.compute_dtype for layer in models.layers_of(model)}
    if "bfloat16" in dtypes:
        return 6e-2
    rounds = tf.config.list_logical_devices("GPU")
    rounds = rounds and tf.config.experimental.tensor_float_32_execution_enabled()
    return 1e-2 if rounds or "float16" in dtypes else 2e-4


@dataclasses.dataclass
class Comparison:
    tolerance: float

    def culprit(self, spans: Sequence[Span], whole: Sequence[Any], cut: Sequence[Any]) -> Cause:
        """The first call that differs, then the first within it. Some differ within, harmlessly."""
        found: Span | None = None
        cleared = 0
        for span, expected, own in zip(spans, whole, cut, strict=False):
            if span.start < cleared or (found and span.start >= found.stop):
                continue
            if self.agree(expected, own, in_part=True):
                cleared = span.stop
            else:
                found = span
        name = found.name if found else "the model"
        return Cause(name, "gives another result without the padding")

    def check(self, whole: Results, trimmed: Results) -> None:
        for name in {**whole, **trimmed}:
            expected, found = whole.get(name, []), trimmed.get(name, [])
            if name == GRADIENT:
                (norm, *expected), (_, *found) = expected, found
                agrees = np.allclose(found, expected, 0, self.tolerance * norm, equal_nan=True)
            else:
                agrees = self.agree(expected, found)
            if not agrees:
                raise Fails(Cause(name, "counts the padding"))

    def agree(self, whole: Sequence[Any], cut: Sequence[Any], *, in_part: bool = False) -> bool:
        """`in_part` compares only the tokens that both have."""
        if len(whole) != len(cut):
            return False
        for expected, found in zip(map(np.asarray, whole), map(np.asarray, cut), strict=True):
            if in_part and expected.ndim == found.ndim:
                expected = expected[tuple(map(slice, found.shape))]
            if expected.shape != found.shape or not self._is_near(found, np.asarray(expected)):
                return False
        return True

    def _is_near(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if expected.dtype.kind in "biuOS":
            return np.array_equal(found, expected)
        wide = np.complex64 if expected.dtype.kind == "c" else np.float32
        found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
        # Not the largest, which may be a masked logit.
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        typical = np.median(sizes) if sizes.size else 0
        return np.allclose(found, expected, self.tolerance, self.tolerance * typical + 1e-6)
