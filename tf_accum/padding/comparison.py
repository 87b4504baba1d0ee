"""Compares what a row gives whole and cut, and names what differs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.frameworks import metrics, models
from tf_accum.padding.probe import Fails, Reading
from tf_accum.rowwise.trace import Span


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
    whole: Reading
    cut: Reading
    tolerance: float

    def outputs_agree(self, *, in_part: bool) -> bool:
        """`in_part` compares only the tokens that both have."""
        return self._agree(self.whole.outputs, self.cut.outputs, in_part=in_part)

    def culprit(self, spans: Sequence[Span]) -> Cause:
        """The first call that differs, then the first within it. Some differ within, harmlessly."""
        found: Span | None = None
        cleared = 0
        for span, whole, cut in zip(spans, self.whole.calls, self.cut.calls, strict=False):
            if span.start < cleared or (found and span.start >= found.stop):
                continue
            if self._agree(whole, cut, in_part=True):
                cleared = span.stop
            else:
                found = span
        name = found.name if found else "the model"
        return Cause(name, "gives another result without the padding")

    def stretched(
        self, ratios: Mapping[int, float], known: Mapping[Any, int] | None
    ) -> dict[Any, int]:
        """Checks the losses and metrics, and returns those that divide by the padded length.

        Args:
            ratios: For each part that was cut, its width over its length.
            known: The result for a shorter row, in which such a divisor shows more clearly.
        """
        found: dict[Any, int] = {}
        for key, name, agrees, may_stretch in self._checks():
            options = [None, *reversed(list(ratios))] if may_stretch else [None]
            options = options if known is None else [known.get(key)]
            if not (fitting := [i for i in options if agrees(1 if i is None else ratios[i])]):
                raise Fails(Cause(name, "counts the padding"))
            if fitting[0] is not None:
                found[key] = fitting[0]
        return found

    def _checks(self) -> Iterator[tuple[Any, str, Callable[[float], bool], bool]]:
        whole, cut = self.whole, self.cut
        for place, ((term, value), (own, own_value)) in enumerate(
            zip(whole.terms, cut.terms, strict=True)
        ):
            powers = [1, 0 if term.summed else -1]
            agrees = self._check([term.divisor, value], [own.divisor, own_value], powers)
            yield place, term.name, agrees, True
        agrees = self._check(whole.penalties, cut.penalties, [0] * len(cut.penalties))
        yield None, "an activity regulariser", agrees, False
        for (metric, state), (_, own_state) in zip(whole.states, cut.states, strict=True):
            agrees = self._check(state, own_state, [-1] * len(own_state))
            yield metric, f"the metric {metric.name!r}", agrees, metrics.wraps_function(metric)

    def _check(self, whole: Any, cut: Any, powers: Sequence[int]) -> Callable[[float], bool]:
        """Whether they agree once those of the cut row are multiplied by powers of a ratio."""
        expected, found = ([np.asarray(each, float) for each in side] for side in (whole, cut))
        return lambda ratio: self._agree(
            expected, [each * float(ratio) ** n for each, n in zip(found, powers, strict=True)]
        )

    def _agree(self, whole: Sequence[Any], cut: Sequence[Any], *, in_part: bool = False) -> bool:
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
