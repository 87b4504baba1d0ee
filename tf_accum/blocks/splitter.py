"""Takes over the calls of a layer, and of the layers in it, to run them as blocks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.blocks import shelved
from tf_accum.blocks.program import Program
from tf_accum.blocks.shelf import Shelf
from tf_accum.blocks.summary import Summary
from tf_accum.blocks.sweep import Means
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.frameworks import models
from tf_accum.internals import copies, graphs, tapes
from tf_accum.overrides import Shared, overriding
from tf_accum.rowwise import attributes, trace
from tf_accum.rowwise.analysis import Analysis
from tf_accum.rowwise.trace import Trace, Untraceable


class Splitter:
    """A call that cannot be traced runs as it is, and the calls within it are tried in turn.

    Attributes:
        causes: For the parts of the calls so far that have had the whole batch.
        staged: For the blocks that have run in stages, by the layer that was called.
        shelf: Takes what those keep past a limit, if there is one.
        splittable: Gives the context in which to run the layer on micro-batches, in any way.
    """

    def __init__(
        self,
        layer: keras.Layer,
        size: rows.Size,
        *,
        compiles: bool = False,
        shelf: Shelf | None = None,
    ) -> None:
        self.size, self.causes, self.shelf = size, dict[str, Cause](), shelf
        self.staged: dict[str, list[Summary]] = {}
        self._layer, self._compiles = layer, compiles
        splittable = functools.partial(models.splittable, layer)
        self.splittable = Shared(contextlib.nullcontext if size == rows.ALL else splittable)
        self._overridden = Shared(self._overrides)

    @property
    def is_in_use(self) -> bool:
        return self.splittable.users > 0

    @contextlib.contextmanager
    def splitting(self) -> Iterator[None]:
        with self.splittable(), self._overridden(), shelved.step(self.shelf):
            yield

    @contextlib.contextmanager
    def _overrides(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in models.layers_of(self._layer):
                stack.enter_context(overriding(layer, call=self._in_place_of(layer)))
            yield

    def _in_place_of(self, layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        @tapes.hide_from_autograph
        @functools.wraps(call, updated=())
        def split(*args: Any, **kwargs: Any) -> Any:
            return self.call(layer, call, args, kwargs)

        return split

    def call(self, layer: keras.Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Returns `call(*args, **kwargs)`, which is the layer's."""
        parts = self._parts_of([args, kwargs]) if self.size != rows.ALL and _can_split() else []
        if not parts:
            return models.as_called(layer, call)(*args, **kwargs)
        with overriding(layer, call=call):
            attempt = _Attempt(layer, args, kwargs, parts)
        for cause in attempt.causes:
            self.causes.setdefault(str(cause), cause)
        if attempt.analysis is None:
            return models.as_called(layer, call)(*args, **kwargs)
        keeping = functools.partial(shelved.place, self.shelf)
        size = self.size() if callable(self.size) else self.size
        means = Means(size, self._compiles and not tf.executing_eagerly(), keeping)
        noted = shelved.remember(self.shelf, attempt.moved()) if self.shelf else []
        with tf.control_dependencies(noted):
            result = attempt.run(means)
        if staged := [each for each in attempt.summaries if each.forward > 1]:
            self.staged.setdefault(trace.name_of(layer), staged)
        return result

    def _parts_of(self, arguments: Any) -> list[Any]:
        """The tensors that may have more rows than a micro-batch, and their masks."""
        given = tf.nest.flatten(arguments)
        tensors = [x for x in given if isinstance(x, tf.Tensor) or trace.is_composite(x)]
        tensors += [mask for each in tensors if (mask := models.mask_of(each)) is not None]
        tensors = [each for each in tensors if each.shape.rank]
        least = 1 if callable(self.size) else self.size
        large = [x for x in tensors if x.shape[0] is None or x.shape[0] > least]
        if replicas.count() > 1 and not large:
            # One with few rows must do its exchanges in the order that the others do.
            large = [each for each in tensors if each.shape[0] == tensors[0].shape[0]]
        return list({id(each): each for each in large}.values())


def _can_split() -> bool:
    """An observer of ops, such as saved-tensor hooks or one pass has, would miss a block's."""
    is_aside = models.in_shape_inference() or models.in_stateless_scope() or trace.is_running()
    return not (is_aside or tapes.op_observers() or graphs.is_being_vectorized())


class _Attempt:
    """One call, traced.

    Attributes:
        analysis: None if the trace cannot be run, and has been undone.
        summaries: Those of its blocks, once it has run.
    """

    def __init__(self, layer: keras.Layer, args: Any, kwargs: Any, parts: list[Any]) -> None:
        self._parts, self._trace = parts, Trace(layer, in_one_pass=False)
        self.analysis: Analysis | None = None
        self.causes: list[Cause] = []
        self.summaries: list[Summary] = []

        def call(*inner: Any) -> Any:
            stand_ins = {id(part): own for part, own in zip(parts, inner, strict=True)}
            for part, own in zip(parts, inner, strict=True):
                mask = models.mask_of(part)
                models.set_notes(own, stand_ins.get(id(mask), mask), models.logits_of(part))
            own_args, own_kwargs = keras.tree.map_structure(
                lambda each: stand_ins.get(id(each), each), (args, kwargs)
            )
            return layer.call(*own_args, **own_kwargs)

        try:
            self._result = self._trace.record(call, parts)
        except Untraceable as error:
            self.causes.append(error.cause)
            return
        if kind := attributes.foreign_type([self._result, self._trace.attributes.values()]):
            self.causes.append(Cause(trace.name_of(layer), f"gives out a {kind.__name__}"))
            self._trace.undo()
            return
        graph = self._trace.graph
        left = self._trace.attributes.tensors(graph)
        self._exposed = trace.tensors_in([self._result, left], graph)
        analysis = Analysis.of(self._trace, self._exposed)
        for step in analysis.results(self._exposed):
            has_rows = any(x.name in analysis.rows for x in [*step.op.inputs, *step.op.outputs])
            if step.cause and has_rows and not step.pooling:
                self.causes.append(step.cause)
        self._values = self._given()
        if analysis.opaque or not self._can_run(analysis):
            self.causes += filter(None, [analysis.opaque])
            self._trace.undo()
        else:
            self.analysis = analysis

    def _given(self) -> dict[str, tf.Tensor]:
        graph = self._trace.graph
        inner = [*self._trace.inputs, *graph.internal_captures]
        outer = [*tf.nest.flatten(self._parts, expand_composites=True), *graph.external_captures]
        return {own.name: value for own, value in zip(inner, outer, strict=True)}

    def _can_run(self, analysis: Analysis) -> bool:
        # Eagerly, the seeds that a trace gives to stateful random ops would be the same each time.
        draws = any(step.effect == Effect.DRAWS for step in analysis.steps.values())
        return not (
            (draws and tf.executing_eagerly())
            or self._trace.graph.deferred_internal_captures
            or copies.has_tangents(list(self._values.values()))
        )

    def moved(self) -> list[tf.Tensor]:
        """The handles of the resources that a run may change."""
        assert self.analysis is not None
        ops = [step.op for step in self.analysis.steps.values() if step.effect > Effect.CHECKS]
        names = dict.fromkeys(x.name for op in ops for x in op.inputs if x.dtype == tf.resource)
        return [self._values[name] for name in names if name in self._values]

    def run(self, means: Means) -> Any:
        assert self.analysis is not None
        graph = self._trace.graph
        copies.watch_variables(graph)
        copies.continue_op_seeds(graph)
        most = tf.reduce_max([rows.count(part) for part in self._parts])
        program = Program(self.analysis, self._values, most, means)
        results, self.summaries = program.run(self._exposed), program.summaries
        wholes = {own.name: each for own, each in zip(self._exposed, results, strict=True)}

        def whole(tensor: Any) -> Any:
            is_own = tf.is_symbolic_tensor(tensor) and tensor.graph is graph
            return wholes.get(tensor.name) if is_own else tensor

        for own in self._exposed:
            models.set_notes(whole(own), *map(whole, models.notes_of(own)))
        self._trace.attributes.replace(graph, whole)
        return attributes.substituted(self._result, graph, whole)
