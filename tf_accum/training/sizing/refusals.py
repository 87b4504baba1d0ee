"""Says what takes the memory when no size will do, and what would help."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.compiler.memory.profile import Peak
from tf_accum.frameworks import models, optimizers
from tf_accum.memory import in_words
from tf_accum.training.sizing.limit import Limit

_ROW, _BATCH, _SUMS = "one row's activations", "tensors of the whole batch", "the gradients"
_REMEDIES = {
    _ROW: "use smaller rows",
    _BATCH: "use a smaller batch",
    _SUMS: "freeze layers, or use LoRA",
    "the optimizer": "use an optimizer with less state",
    "the parameters": "use a smaller model",
}


@dataclasses.dataclass
class Account:
    model: keras.Model
    limit: Limit

    def too_many_gradients(self, count: int) -> str | None:
        """If `count` bytes of them cannot fit, whatever becomes of the activations."""
        if count <= self.limit.utmost:
            return None
        most, remedies = self._advice({_SUMS: count}, count)
        return (
            f"The model does not fit with any batch, mostly because of {most}: {_SUMS} alone need "
            f"{in_words(count)}. {self}. To make room for them, {remedies}."
        )

    def too_large(self, peak: Peak, rows: int, held_where: str | None) -> str:
        """`peak` is the least that has been predicted. `held_where` says what takes all rows."""
        row, held = (peak.tiles, peak.held) if rows > 1 else (peak.tiles + peak.held, 0)
        sizes = {_ROW: row, _BATCH: held, _SUMS: peak.sums}
        listed = ", ".join(f"{name} {in_words(size)}" for name, size in sizes.items() if size)
        most, remedies = self._advice(sizes, peak.total)
        where = f" The whole batch is held where {held_where}." * bool(
            most == _BATCH and held_where
        )
        return (
            f"The batch does not fit even one row at a time, mostly because of {most}. With tiles "
            f"and recomputation, a step would need {in_words(peak.total)}: {listed}.{where} "
            f"{self}. To make it fit, {remedies}."
        )

    def _advice(self, sizes: dict[str, int], total: int) -> tuple[str, str]:
        """What takes most, and the changes that would each be enough."""
        is_given = self.limit.utmost < self.limit.spare
        if not is_given:  # They then take from what is free.
            sizes["the parameters"], sizes["the optimizer"] = resident_bytes(self.model)
        most, lack = max(sizes, key=sizes.__getitem__), total - self.limit.utmost
        helping = sorted((x for x in sizes if sizes[x] > lack), key=sizes.__getitem__, reverse=True)
        remedies = [_REMEDIES[name] for name in helping]
        if is_given and total <= self.limit.spare:
            remedies.append(f"raise memory_limit above {in_words(total)}")
        elif not is_given or not remedies:
            more = in_words(total - self.limit.spare)
            remedies.append(f"give {self.limit.whose} {more} more")
        return most, "; or ".join(remedies)

    def ran_out(self) -> Exception:
        return exhausted(
            f"The batch does not fit even one row at a time: {_ROW} ran out of memory, though no "
            f"prediction had shown that. {self}. No weight has moved."
        )

    def not_undone(self, why: str) -> Exception:
        return exhausted(f"The step ran out of memory, and cannot run again: {why}. {self}.")

    def __str__(self) -> str:
        parameters, optimizer = map(in_words, resident_bytes(self.model))
        return (
            f"The parameters take {parameters}, and the optimizer {optimizer}. Beside those, "
            f"{self.limit}"
        )


def resident_bytes(model: keras.Model) -> tuple[int, int]:
    """Those of the parameters, and of the optimizer."""
    own = filter(None, tf.nest.flatten(getattr(model, "optimizer", None)))
    states = (bytes_of(optimizers.variables_of(each)) for each in own)
    return bytes_of(models.weights_of(model)), sum(states)


def bytes_of(variables: Sequence[Any]) -> int:
    own = map(optimizers.backend_variable, variables)
    return sum(each.shape.num_elements() * each.dtype.size for each in own)


def exhausted(message: str) -> Exception:
    return tf.errors.ResourceExhaustedError(None, None, message)
