"""Runs each call of a layer in tiles by itself, where a step cannot be compiled as a whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.compiler import differentiable
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.schedule.findings import Findings, findings_of
from tf_accum.compiler.trace import recording as recordings
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import attributes, tiled
from tf_accum.frameworks.calls.naming import name_of, naming
from tf_accum.frameworks.calls.notes import Arguments, tensors_in
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.internals import copies, graphs, tapes
from tf_accum.overrides import Shared, overriding
from tf_accum.runtime import shelved


class Splitter:
    """A call that cannot be traced runs as it is, and the calls within it are tried in turn.

    Attributes:
        causes: For the calls so far that have had the whole batch.
        findings: For those that have been split, by the layer's name.
        splittable: Gives the context in which to run the layer on micro-batches, in any way.
    """

    def __init__(self, layer: keras.Layer, tiles: Tiles) -> None:
        self.tiles, self._layer = tiles, layer
        self.causes: dict[str, Cause] = {}
        self.findings: dict[str, Findings] = {}
        splittable = functools.partial(models.splittable, layer)
        self.splittable = Shared(contextlib.nullcontext if tiles.size == rows.ALL else splittable)
        self._overridden = Shared(self._overrides)

    @property
    def is_in_use(self) -> bool:
        return self.splittable.users > 0

    @contextlib.contextmanager
    def splitting(self) -> Iterator[None]:
        with self.splittable(), self._overridden(), shelved.step(self.tiles.shelf):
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
        arguments = Arguments(args, kwargs)
        if self.tiles.size != rows.ALL and _can_split() and self._is_large(arguments.parts):
            with overriding(layer, call=call):
                attempt = _Attempt(layer, arguments, self.tiles)
            if attempt.obstacle is None:
                self.findings.setdefault(name_of(layer), attempt.findings)
                return attempt.run()
            self.causes.setdefault(str(attempt.obstacle), attempt.obstacle)
        return models.as_called(layer, call)(*args, **kwargs)

    def _is_large(self, parts: list[Any]) -> bool:
        """A replica with few rows must do its exchanges in the order that the others do."""
        least = 1 if callable(self.tiles.size) else self.tiles.size
        counts = [each.shape[0] for each in parts]
        return any(count is None or count > least or replicas.count() > 1 for count in counts)


def _can_split() -> bool:
    """An observer of ops, as saved-tensor hooks have, would miss the emitted ones."""
    is_aside = models.in_shape_inference() or models.in_stateless_scope()
    is_seen = tapes.op_observers() or graphs.is_being_vectorized()
    return not (is_aside or is_seen or recordings.running())


class _Attempt:
    """One call, traced.

    Attributes:
        obstacle: Why it cannot be split, if it cannot. The trace has then been undone.
    """

    def __init__(self, layer: keras.Layer, arguments: Arguments, tiles: Tiles) -> None:
        self._parts, self._tiles = arguments.parts, tiles
        self._recording = recording = tiles.recording()
        self._left = attributes.Attributes(models.layers_of(layer))

        def call(parts: list[Any]) -> list[tf.Tensor]:
            with naming(layer, recording.owners, self._left):
                self._result = arguments.call(layer.call, parts)
            return tensors_in(
                [self._result, self._left.tensors(recording.traced)], recording.traced
            )

        generators = attributes.python_generators()
        try:
            recording.record(call, self._parts)
        except Exception as error:  # If it is the layer's own, the plain call raises it again.
            reason: str | None = f"cannot be traced ({type(error).__name__})"
        else:
            reason = self._scheduled()
        self.obstacle = None if reason is None else Cause(name_of(layer), reason)
        if reason is not None:
            self._left.restore(recording.traced)
            attributes.set_python_generators(generators)

    def _scheduled(self) -> str | None:
        recording = self._recording
        if kind := attributes.foreign_type(self._result):
            return f"gives out a {kind.__name__}"
        if reason := tiled.obstacle_to(recording, self._left):
            return reason
        if not differentiable.is_repeatable(recording.graph):
            return "has side effects in a branch or a loop"
        if copies.has_tangents(recording.arguments):
            return "is differentiated in forward mode"
        self._schedule = self._tiles.schedule(recording.graph, recording.parts)
        self.findings = findings_of(self._schedule, recording.parts)
        return (
            "calls layers in a loop or a branch"
            if tiled.leaves_layers_whole(self._schedule)
            else None
        )

    def run(self) -> Any:
        recording, graph = self._recording, self._recording.traced
        tiled.carry_on_from(recording)
        emitter = functools.partial(self._tiles.emit, self._parts)
        results = differentiable.run(recording, self._schedule, self._tiles.schedule, emitter)
        wholes = {own.name: each for own, each in zip(recording.outputs, results, strict=True)}

        def whole(tensor: Any) -> Any:
            is_own = tf.is_symbolic_tensor(tensor) and tensor.graph is graph
            return wholes.get(tensor.name) if is_own else tensor

        for own in recording.outputs:
            models.set_notes(whole(own), *map(whole, models.notes_of(own)))
        self._left.replace(graph, whole)
        return attributes.substituted(self._result, graph, whole)
