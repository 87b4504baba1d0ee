"""Says what takes the memory, when no size will do."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks import models, optimizers
from tf_accum.memory import in_words
from tf_accum.training.sizing.limit import Limit

_ROW, _BATCH = "one row's activations", "the whole batch's activations"
_REMEDIES = {
    "the parameters": "Use a smaller model",
    "the optimizer": "Use an optimizer with less state, or freeze layers",
    "the window": "Freeze layers, or use LoRA",
    _ROW: "Use smaller rows, mixed precision or saved-tensor hooks",
    _BATCH: "Use a smaller batch",
}


@dataclasses.dataclass
class Account:
    """`window` is in bytes."""

    model: keras.Model
    limit: Limit
    window: int

    def too_large(self, row: float | None, held: float | None) -> Exception:
        """`row` is None if it was the device that refused."""
        text, sizes = str(self), {"the window": float(self.window)}
        if not self.limit.is_given:
            sizes["the parameters"], sizes["the optimizer"] = resident_bytes(self.model)
        if row is None:
            text += f", and {_ROW} ran out of memory"
            sizes[_ROW] = self.limit.bytes - self.window
        elif row:
            text += f", and {_ROW} {in_words(int(row))}"
            sizes[_ROW] = row
        if held:
            text += f". What is held for the whole batch takes {in_words(int(held))}"
            sizes[_BATCH] = held
        most = max(sizes, key=sizes.__getitem__)
        remedy = _REMEDIES[most] + ", or raise memory_limit" * self.limit.is_given
        return _exhausted(
            f"The batch does not fit even one row at a time, mostly because of {most}. {text}. "
            f"{remedy}. No weight has moved."
        )

    def not_undone(self, why: str) -> Exception:
        return _exhausted(f"The step ran out of memory, and cannot run again: {why}. {self}.")

    def __str__(self) -> str:
        parameters, optimizer = map(in_words, resident_bytes(self.model))
        return (
            f"The parameters take {parameters}, and the optimizer {optimizer}. Beside those, "
            f"{self.limit}. The window of gradients takes {in_words(self.window)}"
        )


def resident_bytes(model: keras.Model) -> tuple[int, int]:
    """Those of the parameters, and of the optimizer."""
    own = filter(None, tf.nest.flatten(getattr(model, "optimizer", None)))
    return _bytes(models.weights_of(model)), sum(_bytes(optimizers.variables_of(x)) for x in own)


def _bytes(variables: Sequence[Any]) -> int:
    own = map(optimizers.backend_variable, variables)
    return sum(each.shape.num_elements() * each.dtype.size for each in own)


def _exhausted(message: str) -> Exception:
    return tf.errors.ResourceExhaustedError(None, None, message)
