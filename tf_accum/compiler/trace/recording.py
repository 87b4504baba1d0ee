"""Traces a function once, and runs none of it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.graph import Graph
from tf_accum.compiler.rules.dims import Symbol
from tf_accum.compiler.trace.importer import Importer
from tf_accum.compiler.trace.markers import Markers, tensors_in, with_tensors
from tf_accum.compiler.trace.owners import Owners
from tf_accum.internals import copies, graphs

_RECORDINGS: weakref.WeakKeyDictionary[tf.Graph, Any] = weakref.WeakKeyDictionary()


def running() -> "Recording | None":
    """The one that an op made now would be in. It wants a layer's own ops, and no others."""
    return next((_RECORDINGS[x]() for x in graphs.enclosing_graphs() if x in _RECORDINGS), None)


@dataclasses.dataclass
class Recording:
    """What a function does with stand-ins for a batch. Call `record` once.

    Attributes:
        for_xla: Whether to trace as for a function with `jit_compile=True`.
        is_of_step: Whether the function takes its gradients itself.
        traced: TensorFlow's own graph.
        arguments: The tensor for each of its inputs: the batch's, and then what it has captured.
        parts: How many of those are the batch's.
        result: What the function has returned.
        outputs: The tensors in that.
    """

    for_xla: bool = False
    is_of_step: bool = False
    markers: Markers = dataclasses.field(default_factory=Markers)
    owners: Owners = dataclasses.field(default_factory=Owners)
    traced: Any = None

    def record(
        self, fn: Callable[[Any], Any], data: Any, trimmed: Collection[int] = ()
    ) -> "Recording":
        """The stand-ins have the shapes of `data`, so `fn` does just what it would do to that.

        Args:
            trimmed: The places of the tensors whose second axis is to have any size all the same.
        """
        outer, parts = graphs.current_graph(), tensors_in(data)
        self.is_within_xla = graphs.under_xla()
        self._widths = {place: parts[place].shape[1] for place in trimmed}

        def run(*stand_ins: tf.Tensor) -> None:
            remaining, self.traced = iter(stand_ins), graphs.current_graph()
            _RECORDINGS[self.traced] = weakref.ref(self)
            copies.continue_op_seeds(outer)
            with self.context():
                result = fn(with_tensors(data, lambda _: next(remaining)))
            self.result = with_tensors(result, self.traced.capture)

        specs = [
            tf.TensorSpec([x.shape[0], None, *x.shape[2:]] if i in trimmed else x.shape, x.dtype)
            for i, x in enumerate(parts)
        ]
        graphs.traced_graph(run, specs)
        self.outputs = tensors_in(self.result)
        self.arguments, self.parts = [*parts, *graphs.captured_by(self.traced)], len(parts)
        return self

    @functools.cached_property
    def graph(self) -> Graph:
        return self.read(self.outputs)

    def read(self, outputs: Sequence[tf.Tensor]) -> Graph:
        """A new graph, of the effects and of whatever those outputs need."""
        graph = Importer(self.markers, self.owners).read(self.traced, outputs)
        symbols: dict[Any, Symbol] = {}
        for place, size in self._widths.items():
            value = graph.inputs[place]
            width = symbols.setdefault(size or value, Symbol(value, 1))
            width.width, value.dims = width, (None, width.dim, *[None] * (value.shape.rank - 2))
        return graph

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
