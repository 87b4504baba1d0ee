"""Checks a place in the data that was stored with a `map` and a `batch` fused into one step.

The first release let tf.data fuse them. Restored with another batch size, such a step crashes or
gives rows of uninitialized memory. It does not store that size, but its half-made batches show it.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_accum.internals import datasets
from tf_accum.resuming.bundle import Bundle


@dataclasses.dataclass
class _FusedStep:
    """What one such step has stored.

    Attributes:
        sizes: Those of the batches that it had begun, but for any at the data's end.
        rows: The rows that it will have asked for, once those batches are made.
        to_come: Those of them that its last batch still waits for.
    """

    sizes: set[int]
    rows: int
    to_come: int

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "_FusedStep":
        def field(batch: int, name: str) -> Any:
            # Some names come after the step's own, and some do not.
            key = f"batch_results_{batch}_{name}"
            return next((value for each, value in stored.items() if each.endswith(key)), None)

        begun = range(stored["batch_results_size"])
        to_come = [int(field(batch, "num_calls")) for batch in begun]
        # The mark of the data's end is empty text.
        whole = [batch for batch in begun if field(batch, "end_of_input") in (None, 0)]
        sizes = {to_come[batch] + int(field(batch, "num_elements")) for batch in whole}
        return cls(sizes, int(stored["call_counter"]) + sum(to_come), sum(to_come))

    def suits(self, size: int) -> bool:
        """It begins a batch at each multiple of the size, and would leave that one waiting."""
        return self.sizes <= {size} and self.rows % size == 0 and self.to_come < size


def misfit(prefix: str, dataset: tf.data.Dataset) -> str | None:
    """Says why the iterator in the checkpoint `prefix` would go wrong on `dataset`, if it would."""
    with tf.device("/device:CPU:0"):
        stored = datasets.stored_steps(Bundle(prefix).iterator_state(), "MapAndBatch")
        steps = list(map(_FusedStep.of, stored))
    batches = list(datasets.batch_sizes(dataset))
    misfits = [step for step in steps if not any(step.suits(size) for size, _ in batches)]
    # The batches that are trained on must not pass for those of an earlier step.
    for size, is_fused in batches[:1]:
        if is_fused and not any(step.suits(size) for step in steps):
            misfits = misfits or steps
    if not misfits:
        return None
    sizes = " or ".join(map(str, sorted(set[int]().union(*(step.sizes for step in misfits)))))
    return f"it was stored with {f'batches of {sizes}' if sizes else 'another batch size'}"
