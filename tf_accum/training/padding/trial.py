"""Checks that a step ignores padding, by running one made-up row both whole and cut.

The user's first batch would be a weaker test: it may have little padding, or none.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.training.padding import fillers, layout
from tf_accum.training.padding.comparison import Comparison, tolerance_of
from tf_accum.training.padding.examples import WIDTH, Examples
from tf_accum.training.padding.layout import Layout
from tf_accum.training.padding.probe import FIXED_LENGTH, Fails, StepProbe
from tf_accum.training.sizing.decisions import Room

NO_MASK = Cause(
    "the model", 'has no mask. Use mask_zero=True, a Masking layer or an input "padding_mask"'
)
# A guess that saves so little has as a rule cut a mask, and not its tokens.
_MOST_FIXED = 0.95
_REFUSES = "fails on a made-up row of zeros and ones"


class Trial:
    """Use it eagerly. Its methods raise `Fails`.

    Attributes:
        fillers: As from `fillers.find`.
    """

    def __init__(
        self,
        model: keras.Model,
        name: str,
        data: Any,
        shaken: Sequence[Any] | None,
        room: Room | None = None,
    ) -> None:
        """Of `data`, only the shapes and dtypes are used. The rest is as for a `StepProbe`."""
        self._model, self._name, self._data, self._room = model, name, data, room
        self._flat: list[Any] = tf.nest.flatten(data)
        if any(tf.is_tensor(x) and not _is_dense(x) for x in self._flat):
            raise Fails(Cause("the batch", "has a part that is ragged, sparse or of unknown rank"))
        self._inputs = len(tf.nest.flatten(keras.utils.unpack_x_y_sample_weight(data)[0]))
        self._shaken, self._masks = shaken, fillers.masks_in(model, data)
        self._comparison = Comparison(tolerance_of(model))
        self._whole = StepProbe(model, name, data, self._shaken, (), room)
        self.fillers = fillers.find(data, self._masks, self._whole.inputs)
        self._examples = Examples(self._flat, self._inputs, self.fillers)

    def guesses(self) -> Iterator[Layout]:
        """A part may be as wide as the sequences by chance, so the largest guess is only first."""
        widths = {i: x.shape[1] for i, x in enumerate(self._flat) if fillers.is_sequence(x)}
        marked = dict.fromkeys(widths[place] for place in self.fillers)
        seen = []
        for chosen in [marked, *([width] for width in marked)]:
            own = {i: value for i, value in self.fillers.items() if widths[i] in chosen}
            beside = [i for i, width in widths.items() if width in chosen and i not in own]
            for sides in itertools.product((True, False), repeat=2):
                cut = sorted([*own, *(i for i in beside if sides[i >= self._inputs])])
                if own and cut not in seen:
                    seen.append(cut)
                    yield Layout(own, cut, self._inputs)

    def run(self) -> Layout:
        guesses = list(self.guesses())
        inputs = {i for guess in guesses for i in guess.cut if i < self._inputs}
        self._examples.enrich(sorted(inputs - set(self._masks)), self._runs)
        causes = []
        for guess in guesses:
            try:
                return self._loosened(guess)
            except Fails as failure:
                causes.append(failure.cause)
        # A wrong guess fails on shapes, so a result that differs says more.
        telling = [cause for cause in causes if not cause.reason.startswith(FIXED_LENGTH)]
        raise Fails([*telling, *causes, NO_MASK][0])

    def _runs(self, row: list[Any]) -> bool:
        try:
            self._whole.run(row, _REFUSES)
        except Fails:
            return False
        return True

    def _loosened(self, guess: Layout) -> Layout:
        """Without fillers that do not matter: the targets' under a mask, or ids' beside one."""
        probe = StepProbe(self._model, self._name, self._data, self._shaken, guess.cut, self._room)
        found, masks = self._checked(guess, probe), set(self._masks) & set(guess.fillers)
        for place in sorted(guess.fillers, reverse=True):
            rest = {i: value for i, value in found.fillers.items() if i != place}
            if rest and (place >= self._inputs or (masks and place in self._examples.rich)):
                with contextlib.suppress(Fails):
                    found = self._checked(dataclasses.replace(guess, fillers=rest), probe)
        return found

    def _checked(self, guess: Layout, probe: StepProbe) -> Layout:
        """At the shortest length, where padding shows most, and at the longest that is cut."""
        widths = {place: self._flat[place].shape[1] or WIDTH for place in guess.cut}
        last = int(layout.last_level(widths.values()))
        if last == 1:
            raise Fails(Cause("the batch", "has sequences that are too short to cut"))

        def share_at(level: int, *, flip: bool) -> tuple[float, float]:
            """That of the tokens, and that of the activations."""
            lengths = {i: int(layout.length_at(level, n)) for i, n in widths.items()}
            row = self._examples.row(lengths, guess.fillers, flip=flip)
            return min(lengths[i] / widths[i] for i in widths), self._compared(probe, row, lengths)

        # Memory is convex in the length, so this line lies above it.
        kept, share = share_at(1, flip=False)
        fixed = max((share - kept) / (1 - kept), 0)
        share_at(1, flip=True)
        share_at(last - 1, flip=False)
        if fixed > _MOST_FIXED:
            raise Fails(Cause("the model", "does hardly any work on the padding"))
        return dataclasses.replace(guess, fixed=float(fixed))

    def _compared(self, probe: StepProbe, row: list[Any], lengths: dict[int, int]) -> float:
        """Checks the model on the short row, then the trimmed step. Returns the share of memory."""
        short = [x[:, : lengths[i]] if i in lengths else x for i, x in enumerate(row)]
        whole, cut = self._whole.run(row, _REFUSES), probe.run(short, FIXED_LENGTH)
        if not self._comparison.agree(whole.outputs, cut.outputs, in_part=True):
            if self._room:  # To name the layer, all their results would have to be held.
                raise Fails(Cause("the model", "depends on the padding"))
            calls = self._whole.calls(row, _REFUSES), probe.calls(short, FIXED_LENGTH)
            raise Fails(self._comparison.culprit(self._whole.spans, *calls))
        self._comparison.check(whole.results, probe.run_trimmed(row, lengths))
        return cut.size / whole.size


def _is_dense(part: Any) -> bool:
    return isinstance(part, tf.Tensor) and part.shape.rank is not None
