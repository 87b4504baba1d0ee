"""Gives a micro-batch that runs the model's own code its part of the batch's random numbers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.emit.draws import of_rows
from tf_accum.compiler.rules.movement import DRAWS
from tf_accum.internals import graphs, tapes

OPS = DRAWS


@contextlib.contextmanager
def replacing(by_row: Sequence[bool], start: Any, count: Any) -> Iterator[None]:
    """Has the code that runs meanwhile draw as `of_rows` does.

    Args:
        by_row: For each of its draws in turn, whether that has numbers for each row.
        start: The rows of the batch that come before this micro-batch.
        count: Those of the micro-batch.
    """
    graph, remaining, is_busy = graphs.current_graph(), iter(by_row), False

    def observe(op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        nonlocal is_busy
        op = tf.compat.as_str(op)
        if op not in OPS or is_busy or graphs.current_graph() is not graph:
            return outputs
        if not next(remaining, False):
            return outputs
        is_busy = True
        try:
            own = of_rows(op, inputs, outputs[0], start, count)
            own.set_shape(outputs[0].shape)
        finally:
            is_busy = False
        if graph is not None:
            return [own]
        # Eagerly, an observer cannot replace a result. But nothing has read this one yet.
        tf.raw_ops.InplaceUpdate(x=outputs[0], i=tf.range(own.shape[0]), v=own)
        return outputs

    with tapes.observe_ops(observe) if any(by_row) else contextlib.nullcontext():
        yield
