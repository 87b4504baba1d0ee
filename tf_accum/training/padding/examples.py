"""Makes up rows that a model accepts, and in which padding that counts will show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# For a part whose width varies.
WIDTH = 8


class Examples:
    """Zeros and ones are valid ids, labels and weights alike.

    But a mean or a maximum hides padding that is like the tokens, and attention hides its weights
    if all tokens are alike. So an input gets two tokens and a third for padding, if it takes them.

    Attributes:
        rich: The places of the inputs that do.
    """

    def __init__(self, flat: Sequence[Any], inputs: int, fillers: Mapping[int, Any]) -> None:
        self._flat, self._inputs, self._fillers = flat, inputs, fillers
        self.rich: set[int] = set()

    def enrich(self, places: Sequence[int], runs: Callable[[list[Any]], bool]) -> None:
        """Finds out which of these inputs take ids up to 3."""
        for place in places:
            self.rich.add(place)
            if self._flat[place].dtype == tf.bool or not runs(self.row({place: 2}, (), flip=False)):
                self.rich.remove(place)

    def row(self, lengths: Mapping[int, int], filled: Any, *, flip: bool) -> list[Any]:
        """Parts with `lengths` have padding after those: their filler, if they are `filled`."""
        return [
            self._part(place, lengths.get(place), place in filled, flip)
            for place in range(len(self._flat))
        ]

    def _part(self, place: int, length: int | None, is_filled: bool, flip: bool) -> Any:
        part = self._flat[place]
        if not tf.is_tensor(part):
            return part
        shape = [1, *(size or WIDTH for size in part.shape[1:])][: part.shape.rank]
        if part.dtype == tf.string:
            return np.full(shape, b"1", object)
        values = np.ones(shape)
        if part.dtype.is_floating and len(shape) > 2 and place < self._inputs:
            values = np.random.default_rng(place).uniform(0.1, 0.9, shape)
        elif length is not None:
            values[:, :length:2], values[:, 1:length:2], values[:, length:] = self._ids(place, flip)
        values = values.astype(part.dtype.as_numpy_dtype)
        if is_filled:
            values[:, length:] = self._fillers[place]
        return values

    def _ids(self, place: int, flip: bool) -> Sequence[int]:
        """Two for the tokens, and one for the padding."""
        filler = self._fillers.get(place)
        if place in self.rich:
            return [each for each in (1, 2, 3, 0) if each != filler][:3]
        if filler in (0, 1):
            return [int(filler == 0)] * 3
        return (0, 0, 1) if flip else (1, 1, 0)
