"""Where a tensor can wait for the backward pass in less memory: on the shelf, or as bits."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.compiler.graph import PACK_BITS, SHELVE, UNPACK_BITS, UNSHELVE, Value
from tf_accum.compiler.memory.buffers import COPIES_TO_PACK_BITS
from tf_accum.compiler.nest import timing
from tf_accum.compiler.nest.tasks import Action, Again, Task, Tasks, value_in
from tf_accum.compiler.rules import dims

_BITS_IN_A_BYTE, _BITS_IN_A_WORD = 8, 64
# How often packing or unpacking reads or writes as many bytes as the mask has.
_PASSES_OVER_A_MASK = 5
# A smaller one is drawn again in less time than those ops take to start.
_LEAST_MASK_BYTES = 32 << 10


class Trip(NamedTuple):
    """The actions that put a tensor away, and bring it back."""

    there: Action
    back: Action


class Trips:
    """For the values of some tasks, and for their `Again`s.

    Args:
        small: A tensor of no more bytes than this is not worth a trip to the shelf.
        largest_mask: In bytes. A larger one is not packed, because that takes copies of it.
    """

    def __init__(self, tasks: Tasks, small: float, largest_mask: float) -> None:
        self._tasks, self._small, self._largest_mask = tasks, small, largest_mask
        self._made: dict[Any, Trip] = {}

    def bytes_to_keep(self, value: Value) -> float:
        """Without the shelf."""
        return self._tasks.bytes[value] / (_BITS_IN_A_BYTE if self._is_packed(value) else 1)

    def find(self, own: Any, held: float, *, shelves: bool) -> Trip | None:
        """`held` is what keeping it would take. That may be nothing, as for a view of an input."""
        is_packed = self._is_packed(value := value_in(own))
        is_plain = value.dtype not in (tf.resource, tf.string, tf.variant)
        is_worth_it = held > 0 if is_packed else shelves and is_plain and held > self._small
        if own in self._tasks.lasting or not is_worth_it:
            return None
        if own not in self._made:
            there, back = self._to_bits(value) if is_packed else self._to_shelf(value)
            self._made[own] = Trip(
                Action(there, [own], there.outputs), Action(back, back.inputs, [Again(value)])
            )
        return self._made[own]

    def _is_packed(self, value: Value) -> bool:
        size = self._tasks.bytes[value]
        return value.dtype == tf.bool and _LEAST_MASK_BYTES <= size <= self._largest_mask

    def _to_shelf(self, value: Value) -> tuple[Task, Task]:
        size, receipt = self._tasks.bytes[value], dataclasses.replace(value, own_dtype=tf.variant)
        return (
            Task(SHELVE, [value], [receipt], timing.SHELF_SECONDS * size, views={receipt: []}),
            Task(UNSHELVE, [receipt], [value], 0, scratch=size),
        )

    def _to_bits(self, mask: Value) -> tuple[Task, Task]:
        size, sizes = self._tasks.bytes[mask], self._tasks.bytes
        words, shape = (
            dataclasses.replace(mask, own_dtype=tf.int64, dims=(length,), contents=None)
            for length in (dims.over(dims.times(*mask.dims), _BITS_IN_A_WORD), len(mask.dims))
        )
        sizes[words], sizes[shape] = self.bytes_to_keep(mask), 0
        seconds = _PASSES_OVER_A_MASK * (timing.OP_SECONDS + timing.BYTE_SECONDS * size)
        scratch = COPIES_TO_PACK_BITS * size
        return (
            Task(PACK_BITS, [mask], [words, shape], seconds, scratch),
            Task(UNPACK_BITS, [words, shape], [mask], seconds, scratch),
        )
