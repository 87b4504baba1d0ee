"""Traces a function once, and runs none of it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_accum.compiler.trace.importer import Importer
from tf_accum.compiler.trace.markers import Markers, tensors_in, with_tensors
from tf_accum.compiler.trace.owners import Owners
from tf_accum.internals import copies, graphs

_GRAPHS: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def is_running() -> bool:
    """Whether an op made now is in a recording, which wants a layer's own ops and no others."""
    return any(graph in _GRAPHS for graph in graphs.enclosing_graphs())


def note_running() -> None:
    """Makes `is_running` true within the current graph."""
    _GRAPHS.add(tf.compat.v1.get_default_graph())


@dataclasses.dataclass
class Recording:
    """What a function does with stand-ins for a batch. Call `record` once.

    Attributes:
        for_xla: Whether to trace as for a function with `jit_compile=True`.
        traced: TensorFlow's own graph.
        graph: Its first inputs are the tensors of the batch, and the rest what it has captured.
        arguments: The tensor for each input.
        parts: How many of those are the batch's.
        result: What the function has returned.
        outputs: The tensors in that, which are the graph's outputs.
    """

    for_xla: bool = False
    markers: Markers = dataclasses.field(default_factory=Markers)
    owners: Owners = dataclasses.field(default_factory=Owners)
    traced: Any = None

    def record(self, fn: Callable[[Any], Any], data: Any) -> "Recording":
        """The stand-ins have the shapes of `data`, so `fn` does just what it would do to that."""
        outer, parts = graphs.current_graph(), tensors_in(data)
        self.is_within_xla = graphs.under_xla()

        def run(*stand_ins: tf.Tensor) -> None:
            remaining, self.traced = iter(stand_ins), graphs.current_graph()
            note_running()
            copies.continue_op_seeds(outer)
            with self.context():
                result = fn(with_tensors(data, lambda _: next(remaining)))
            self.result = with_tensors(result, self.traced.capture)

        graphs.traced_graph(run, [tf.TensorSpec(each.shape, each.dtype) for each in parts])
        self.outputs = tensors_in(self.result)
        self.graph = Importer(self.markers, self.owners).read(self.traced, self.outputs)
        self.arguments, self.parts = [*parts, *graphs.captured_by(self.traced)], len(parts)
        return self

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """That in which ops are added to `traced`."""
        is_for_xla = self.for_xla or self.is_within_xla
        with (
            # A `tf.function` that kept a trace with markers would skip their calls ever after.
            graphs.tracing_apart(),
            graphs.as_under_xla() if is_for_xla else contextlib.nullcontext(),
            self.markers.deferring_exchanges(),
        ):
            yield
