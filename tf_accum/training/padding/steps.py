"""`trim_padding`: joins a model's three steps to what is known of their padding."""

from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.frameworks import kinds
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.training.accumulation import Settings
from tf_accum.training.automatic import STEPS, TRAIN
from tf_accum.training.explanation import TITLES
from tf_accum.training.padding.bands import Sorted, by_input
from tf_accum.training.padding.layout import Layout
from tf_accum.training.padding.trimming import Trimming
from tf_accum.training.plans.compiled import Trimmed


class Padding:
    """Lasts until the model is compiled or given to `accumulate` again."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self._settings, told = settings, set[Cause]()
        self._could_trim = not kinds.is_keras2(model)
        self._steps = {name: Trimming(model, name, told) for name in STEPS}

    def trimmed(self, name: str, data: Any, tiles: Tiles, obstacle: Cause | None) -> Trimmed | None:
        """Returns None, and warns, if the batch cannot be trimmed."""
        step, flat = self._steps[name], tf.nest.flatten(data)
        if (layout := step.layout_for(data, obstacle, tiles.room)) is None:
            return None

        def bands() -> Bands:
            size = tiles.size() if callable(tiles.size) else tiles.size
            by_tokens = self._settings.micro_batch_size == rows.AUTO
            own = Sorted(flat, size, layout, compiles=tiles.compiles, by_tokens=by_tokens)
            step.count(layout, flat, own.tokens)
            return own.bands

        return Trimmed(list(by_input(flat, dict.fromkeys(layout.cut))), bands)

    def refuse(self, name: str, cause: Cause) -> None:
        self._steps[name].refuse(cause)

    def trims(self, name: str) -> bool:
        return self._settings.trim_padding and isinstance(self._steps[name].verdict, Layout)

    def watch(self, data: Any, tiles: Tiles) -> None:
        """For a training batch that keeps its padding."""
        if self._could_trim:
            self._steps[TRAIN].watch(data, tiles.room)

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
