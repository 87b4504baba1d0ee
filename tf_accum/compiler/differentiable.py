"""Runs a recording in tiles under any tape, for code that is not traced with its backward pass.

Each gradient that is asked for is added to the same traced graph, and is scheduled and run in turn.
It computes the activations again, but takes variables, random numbers and sums over rows from the
run before. So state moves once. The gradient of that gradient is made in the same way.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.effects import UNKEPT, Effect
from tf_accum.compiler.graph import ROW_WISE, VARIANCE, Graph, Node
from tf_accum.compiler.rules.factor import REDUCED
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.trace import ties
from tf_accum.compiler.trace.importer import Importer, Past
from tf_accum.compiler.trace.recording import Recording
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, graphs, tapes

# Schedules a graph, whose first so many inputs have rows.
Scheduler = Callable[[Graph, int], Schedule]
# Emits a schedule, given its graph's inputs, and returns its outputs.
Emitter = Callable[[Schedule, Sequence[tf.Tensor]], list[tf.Tensor]]


def is_repeatable(graph: Graph) -> bool:
    """The gradient of a branch or a loop runs it again, which must not repeat its effects."""
    return not any(
        node.bodies
        and node.effect > Effect.CHECKS
        and any(is_differentiable(x.tensor) for x in node.outputs)
        for node in graph.nodes
    )


def run(
    recording: Recording, schedule: Schedule, scheduler: Scheduler, emitter: Emitter
) -> list[tf.Tensor]:
    """Returns the recording's outputs, as the tapes would have seen them made."""
    pairs = zip(recording.traced.inputs, recording.arguments, strict=True)
    given = {own.ref(): _captured(outer) for own, outer in pairs}
    parts = list(given)[: recording.parts]
    forward = _Run(recording, scheduler, emitter, given, parts, Past())
    return forward.emit(schedule, recording.arguments, recording.outputs)


@dataclasses.dataclass
class _Run:
    """A forward or backward pass. Tensors of the traced graph go by their `ref`s.

    Attributes:
        given: The tensors that its results are functions of, each with its value.
        parts: Those of them that have rows.
        past: What the runs before it have computed and done.
    """

    recording: Recording
    scheduler: Scheduler
    emitter: Emitter
    given: dict[Any, tf.Tensor]
    parts: list[Any]
    past: Past

    def emit(
        self, schedule: Schedule, arguments: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        graph, cuts = schedule.graph, schedule.tiling.cuts
        effects = [x for x in graph.nodes if x.effect and x not in cuts and not _runs_again(x)]
        noted = [value for node in effects for value in node.outputs]
        noted += [
            x
            for own in schedule.loops
            for x in own.exits
            if schedule.tiling.layout_of(x) in REDUCED
        ]
        noted += [node.outputs[0] for node in graph.nodes if node.kind == VARIANCE]
        noted = [value for value in noted if value.key]
        graph.outputs += noted
        read = {
            x for node in graph.nodes if node.effect and node not in effects for x in node.inputs
        }
        with tapes.stop_recording():
            held = _variables_in(
                [x for own, x in zip(graph.inputs, arguments, strict=True) if own in read]
            )
            results = self.emitter(schedule, arguments)
        values = dict(zip((value.key for value in noted), results[len(outputs) :], strict=True))
        past = Past(self.past.values | values, self.past.effects | {node.key for node in effects})
        later = dataclasses.replace(self, given=dict(self.given), parts=list(self.parts), past=past)
        return later.tied(outputs, results[: len(outputs)], held)

    def tied(
        self, outputs: Sequence[tf.Tensor], results: Sequence[tf.Tensor], held: Any
    ) -> list[tf.Tensor]:
        """A tape may be asked for one output's gradient by another, so each is tied in its turn."""
        values = dict(zip((each.ref() for each in outputs), results, strict=True))
        for group in _in_order_of_use([x for x in outputs if x.ref() not in self.given]):
            before = dataclasses.replace(self, given=dict(self.given), parts=list(self.parts))
            sources = [each for each in self.given if is_differentiable(each.deref())]

            def backward(
                grads: Any, wanted: Any, run: _Run = before, own: Any = (group, sources)
            ) -> Any:
                asked = [x for x, is_wanted in zip(own[1], wanted, strict=True) if is_wanted]
                with _as_they_were(held):
                    found = dict(zip(asked, run.gradients(own[0], grads, asked), strict=True))
                return [found.get(each) for each in own[1]]

            tied = ties.tied(
                [values[x.ref()] for x in group], [self.given[x] for x in sources], backward
            )
            for output, result in zip(group, tied, strict=True):
                self._give(output, result)
        return [self.given[each.ref()] for each in outputs]

    def _give(self, tensor: tf.Tensor, value: tf.Tensor) -> None:
        self.given[tensor.ref()] = value
        if any(tensor.shape.rank and tensor.shape[:1] == x.deref().shape[:1] for x in self.parts):
            self.parts.append(tensor.ref())

    def gradients(
        self, outputs: Sequence[tf.Tensor], grads: Sequence[Any], asked: list[Any]
    ) -> list[Any]:
        recording, traced = self.recording, self.recording.traced
        live = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]
        start, stops = traced.num_operations(), [each.deref() for each in self.given]
        # A custom gradient may use a tape of its own.
        with tapes.resume_recording(), traced.as_default(), recording.context():
            seeds = [copies.placeholder_like(x) for x, _ in live]
            found = graphs.gradients([x for x, _ in live], [x.deref() for x in asked], seeds, stops)
            parts = [
                _parts_of(grad, source.deref()) for grad, source in zip(found, asked, strict=True)
            ]
        flat = [part for each in parts for part in each]
        if not flat:
            return [None] * len(asked)
        backward = dataclasses.replace(self, given=dict(self.given), parts=list(self.parts))
        for outer, own in zip(traced.external_captures, traced.internal_captures, strict=True):
            backward.given.setdefault(own.ref(), outer)
        for (_, grad), seed in zip(live, seeds, strict=True):
            backward._give(seed, tf.convert_to_tensor(grad))
        results = iter(backward._compute(flat, start))
        parts = [[next(results) for _ in each] for each in parts]
        return [
            tf.IndexedSlices(*each) if len(each) > 1 else next(iter(each), None) for each in parts
        ]

    def _compute(self, outputs: Sequence[tf.Tensor], start: int) -> list[tf.Tensor]:
        """`start` is the place of the first op that no run has had."""
        order = list(dict.fromkeys([*self.parts, *self.given]))
        importer = Importer(self.recording.markers, self.recording.owners, self.past)
        graph = importer.read_part(
            self.recording.traced, [x.deref() for x in order], outputs, start
        )
        arguments = [self.given[each] for each in order]
        arguments += [self.past.values[value.key] for value in graph.inputs[len(order) :]]
        # The backward pass of a compiled function is compiled too, without having said so.
        is_unmarked = self.recording.is_within_xla and not (
            tf.executing_eagerly() or graphs.under_xla()
        )
        with graphs.as_under_xla() if is_unmarked else contextlib.nullcontext():
            return self.emit(self.scheduler(graph, len(self.parts)), arguments, outputs)


def _captured(tensor: tf.Tensor) -> tf.Tensor:
    """The gradient of a loop or a branch can use only what its forward graph has captured."""
    return tf.compat.v1.get_default_graph().capture(tensor) if tf.inside_function() else tensor


def _runs_again(node: Node) -> bool:
    """Whether a gradient may need more of it than its outputs."""
    return bool(node.bodies or node.kind == ROW_WISE) and node.effect <= Effect.CHECKS


def _in_order_of_use(outputs: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
    """Groups them, so that each depends only on those of earlier groups."""
    distinct = {each.name: each for each in outputs}
    depths: dict[tf.Operation, int] = {}
    for op in copies.in_order([each.op for each in distinct.values()]):
        earlier = (depths[x.op] + (x.name in distinct and is_differentiable(x)) for x in op.inputs)
        depths[op] = max(earlier, default=0)
    levels = sorted({depths[each.op] for each in distinct.values()})
    return [[x for x in distinct.values() if depths[x.op] == level] for level in levels]


def _parts_of(grad: Any, source: tf.Tensor) -> list[tf.Tensor]:
    """Copies, so that none is a tensor that has a meaning already."""
    if isinstance(grad, tf.IndexedSlices):
        return list(map(tf.identity, [grad.values, grad.indices, grad.dense_shape]))
    if grad is not None and source.dtype != tf.resource:
        grad.set_shape(source.shape)
    return [] if grad is None else [tf.identity(grad)]


def _variables_in(tensors: Sequence[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The handle and the value of each variable among them."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return []  # No step updates them, and other workers share them.
    dtypes = [(_captured(each), copies.variable_dtype(each)) for each in tensors]
    return copies.snapshot(handle for handle, dtype in dtypes if dtype)


@contextlib.contextmanager
def _as_they_were(held: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> Iterator[None]:
    """A step may update a variable and then ask an earlier tape for another gradient."""
    with tapes.stop_recording():
        latest = copies.snapshot(handle for handle, _ in held)
    try:
        _assign(held)
        yield
    finally:
        _assign(latest)


def _assign(values: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> None:
    with tf.name_scope(UNKEPT):
        copies.restore(values)
