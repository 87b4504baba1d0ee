"""Traces code for any number of rows, and notes whose code made each op."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.trace.recording import note_running
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import declared
from tf_accum.frameworks.calls.attributes import Attributes
from tf_accum.frameworks.calls.naming import name_of
from tf_accum.frameworks.calls.notes import is_composite, tensors_in
from tf_accum.internals import copies, graphs, tapes
from tf_accum.overrides import overriding
from tf_accum.rowwise import exchanges


@dataclasses.dataclass(eq=False)
class Span:
    """The ops of one call of a layer, a loss or a metric.

    Attributes:
        name: What messages call it.
        start: The place of its first op in the graph.
        stop: One past that of its last.
        outputs: What it returned, with any masks and logits.
    """

    name: str
    owner: Any
    is_trusted: bool
    start: int
    stop: int = 0
    outputs: Sequence[tf.Tensor] = ()


class Untraceable(Exception):
    """The code needs values, or a known number of rows."""

    def __init__(self, culprit: str, error: Exception) -> None:
        super().__init__(culprit)
        deed = f"cannot be traced for an unknown number of rows ({type(error).__name__})"
        self.cause = Cause(culprit, deed)


class Trace:
    """Call `record` once; then `attributes.replace` or `undo`.

    Attributes:
        graph: What was traced.
        function: Runs it. It returns the result's tensors, if `record` was told that it `runs`.
        ops: Its ops, in the order that they were made.
        inputs: Its tensors for those that were given.
        components: Those of them that make up a ragged or sparse tensor.
        spans: In the order that they began.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self.graph: Any = None
        self.spans: list[Span] = []

    def record(self, fn: Callable[..., Any], parts: Sequence[Any], *, runs: bool = False) -> Any:
        """Returns `fn(*parts)`, for stand-ins that do not know their number of rows."""
        is_built = all(layer.built for layer in models.layers_of(self._layer))
        if not is_built and any(part.shape.rank and part.shape[0] is not None for part in parts):
            # A layer's `build` may use the number of rows, where plain Keras knows it.
            with contextlib.suppress(Untraceable):
                self._record(fn, list(map(tf.type_spec_from_value, parts)), runs=False)
                self.undo()
        result = self._record(fn, [rows.spec_of(part, None) for part in parts], runs=runs)
        self.ops: list[tf.Operation] = self.graph.get_operations()
        owners = [part for part in parts for _ in tf.nest.flatten(part, expand_composites=True)]
        self.inputs: list[tf.Tensor] = self.graph.inputs[: len(owners)]
        pairs = zip(self.inputs, owners, strict=True)
        self.components = [own for own, part in pairs if is_composite(part)]
        return result

    def _record(self, fn: Callable[..., Any], specs: Sequence[Any], *, runs: bool) -> Any:
        outer, layers, results = graphs.current_graph(), models.layers_of(self._layer), []
        self.attributes, self.graph = Attributes(layers), None

        def traced(*inner: Any) -> list[tf.Tensor]:
            self.undo()  # A function that makes variables is traced twice.
            self.graph, self.spans = graphs.current_graph(), []
            note_running()
            copies.continue_op_seeds(outer)
            with exchanges.marking():
                results.append(fn(*inner))
            return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(results[-1]))) if runs else []

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(overriding(layer, call=self._noting(layer)))
            try:
                function = tf.function(traced, autograph=False)
                self.function = function.get_concrete_function(*specs)
            except Exception as error:
                self.undo()
                failed = [span.name for span in self.spans if not span.stop]
                who = failed[-1] if failed else "the model's step"
                raise Untraceable(who, error) from error
        return results[-1]

    def undo(self) -> None:
        if self.graph is not None:
            self.attributes.restore(self.graph)

    def owner_of(self, error: tf.errors.OpError) -> str:
        """Names the code whose op has failed in `function`."""
        failed = re.findall(r"\bnode ([\w./-]+)", error.message)
        place = next((i for i, op in enumerate(self.ops) if op.name in failed), -1)
        names = [span.name for span in self.spans if span.start <= place < span.stop]
        return names[-1] if names else "the model's step"

    def within(
        self, name: str, owner: Any, fn: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        """Calls `fn` as the code of `owner`."""
        if not models.in_shape_inference():
            self.attributes.note(owner)
        graph, fn = graphs.current_graph(), models.as_called(owner, fn)
        if graph is None or graph is not self.graph:
            return fn(*args, **kw)
        span = Span(name, owner, declared.is_trusted(owner), graph.num_operations())
        self.spans.append(span)
        result = fn(*args, **kw)
        span.stop, span.outputs = graph.num_operations(), tensors_in(result, graph)
        return result

    def _noting(self, layer: keras.Layer) -> Callable[..., Any]:
        call = graphs.inlined(layer.call)
        noting = functools.partial(self.within, name_of(layer), layer, call)
        wrapped = functools.wraps(call, updated=())(lambda *args, **kw: noting(*args, **kw))
        return tapes.hide_from_autograph(wrapped)
