"""`trim_padding`: joins a model's three steps to what is known of their padding."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.causes import Cause
from tf_accum.frameworks import kinds
from tf_accum.padding.layout import Layout
from tf_accum.padding.trimming import Trimming
from tf_accum.plans.trimmed import TrimmedPieces
from tf_accum.sources.survey import Survey
from tf_accum.training.accumulation import Settings
from tf_accum.training.automatic import STEPS, TRAIN
from tf_accum.training.explanation import TITLES


class Padding:
    """Lasts until the model is compiled or given to `accumulate` again."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self._settings, told = settings, set[Cause]()
        self._could_trim = not kinds.is_keras2(model)
        self._steps = {name: Trimming(model, name, told) for name in STEPS}

    def cutter(
        self,
        name: str,
        data: Any,
        found: Survey,
        size: rows.Size,
        *,
        compiles: bool,
        obstacle: Cause | None = None,
    ) -> Callable[[], TrimmedPieces] | None:
        """Returns None if the batch cannot be trimmed."""
        step = self._steps[name]
        if (layout := step.layout_for(data, found, obstacle)) is None:
            return None

        def cut() -> TrimmedPieces:
            by_tokens = self._settings.micro_batch_size == rows.AUTO
            pieces = TrimmedPieces(data, size, layout, compiles=compiles, by_tokens=by_tokens)
            step.count(layout, tf.nest.flatten(data), pieces.tokens)
            return pieces

        return cut

    def trims(self, name: str) -> bool:
        return self._settings.trim_padding and isinstance(self._steps[name].verdict, Layout)

    def watch(self, data: Any) -> None:
        """For a training batch that keeps its padding."""
        if self._could_trim:
            self._steps[TRAIN].watch(data)

    def describe(self) -> list[str]:
        if not self._settings.trim_padding:
            shares = self._steps[TRAIN].shares()
            if not (shares and self._steps[TRAIN].would_help()):
                return []
            return [
                f"Only {shares[0]:.0%} of the positions have held tokens, and the model ignores "
                "the rest. trim_padding=True would skip most of them."
            ]
        lines = []
        for name, step in self._steps.items():
            if isinstance(step.verdict, Cause):
                lines.append(f"{TITLES[name]} keeps its padding, because {step.verdict}.")
            elif shares := step.shares():
                lines.append(
                    f"{TITLES[name]} is trimmed: it has computed {shares[1]:.0%} of the positions, "
                    f"and {shares[0]:.0%} held tokens."
                )
        return lines
