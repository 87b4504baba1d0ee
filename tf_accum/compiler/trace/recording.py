"""Traces a function once, within the graph that is being built, and runs none of it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import Graph
from tf_accum.compiler.trace.importer import Importer
from tf_accum.compiler.trace.markers import Markers, tensors_in, with_tensors
from tf_accum.compiler.trace.owners import Owners
from tf_accum.internals import copies, graphs


@dataclasses.dataclass
class Recording:
    """What a function has done with stand-ins for a batch.

    Attributes:
        graph: Its first inputs are the tensors of the batch, and the rest what it has captured.
        arguments: The tensor of the enclosing graph for each input.
        parts: How many of those are the batch's.
        result: What the function returned. Its tensors are the graph's outputs.
        traced: TensorFlow's own graph.
    """

    graph: Graph
    arguments: list[tf.Tensor]
    parts: int
    result: Any
    traced: Any


def record(
    fn: Callable[[Any], Any], data: Any, markers: Markers, owners: Owners, *, for_xla: bool = False
) -> Recording:
    """The stand-ins have the shapes of `data`, so `fn` does just what it would do to that."""
    outer = graphs.current_graph()
    data = tf.nest.map_structure(_symbolic, data, expand_composites=True)
    parts, results = tensors_in(data), []

    def run(*stand_ins: tf.Tensor) -> None:
        remaining = iter(stand_ins)
        copies.continue_op_seeds(outer)
        with contextlib.ExitStack() as stack:
            stack.enter_context(graphs.as_under_xla() if for_xla else contextlib.nullcontext())
            # A `tf.function` that kept a trace with markers would skip their calls ever after.
            stack.enter_context(graphs.tracing_apart())
            stack.enter_context(markers.deferring_exchanges())
            result = fn(with_tensors(data, lambda _: next(remaining)))
        results.append(with_tensors(result, graphs.current_graph().capture))  # type: ignore[union-attr]

    traced = graphs.traced_graph(run, [tf.TensorSpec(x.shape, x.dtype) for x in parts])
    graph = Importer(markers, owners).read(traced, tensors_in(results[0]))
    arguments = [*parts, *graphs.captured_by(traced)]
    return Recording(graph, arguments, len(parts), results[0], traced)


def _symbolic(part: Any) -> Any:
    return (
        tf.identity(part)
        if isinstance(part, tf.Tensor) and not tf.is_symbolic_tensor(part)
        else part
    )
