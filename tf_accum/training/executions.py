"""`steps_per_execution` with automatic sizes: many batches in one graph, and still a retry.

The graph takes batches from the iterator while they are no larger than one that fits whole. It
hands any other back to Python, which costs a split step next to nothing. Before each step it stores
the batch and the journal's variables, which copies nothing, so that a step which runs out of memory
can be undone and run again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.devices import HOST, shape_of
from tf_accum.internals import copies, graphs
from tf_accum.training.sizing.attempts import CannotUndo
from tf_accum.training.sizing.decisions import Decision, Way
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.sizing.sizer import Sizer

_Optional = tf.experimental.Optional


class Progress(NamedTuple):
    """What a run of the graph has done.

    Attributes:
        steps: Those that have counted.
        logs: The latest one's, unless it has been undone.
        left: A batch that it has taken, and that has yet to run.
    """

    steps: int
    logs: Any
    left: Any


def has_plain_batches(iterator: Any) -> bool:
    """Whether a graph can tell its batches' sizes, which it takes from their shapes alone."""
    specs = tf.nest.flatten(getattr(iterator, "element_spec", None))
    return isinstance(iterator, tf.data.Iterator) and all(
        isinstance(each, tf.TensorSpec) and each.dtype != tf.string and each.shape.rank is not None
        for each in specs
    )


class Executions:
    """For one of a model's steps. `graph_for(way, spec)` gives the graph of a single batch."""

    def __init__(self, sizer: Sizer, graph_for: Callable[[Way, Any], Any]) -> None:
        self._sizer, self._graph_for = sizer, graph_for
        self._loops: dict[Any, _Loop] = {}

    def run(self, iterator: Any, most: int) -> Any:
        """Returns the last logs of up to `most` batches."""
        done, logs, spec = 0, None, iterator.element_spec

        def step(batch: Any, way: Way) -> Any:
            return self._graph_for(way, spec)(batch)

        while done < most:
            decision = self._sizer.settled
            if decision and decision.way == Way():
                steps, latest, batch = self._many(iterator, most - done, decision)
                done, logs = done + steps, logs if latest is None else latest
            else:
                optional = iterator.get_next_as_optional()
                batch = optional.get_value() if optional.has_value() else None
            if batch is None:
                break
            done, logs = done + 1, self._sizer.run([batch], functools.partial(step, batch), spec)
        if not done:
            raise StopIteration
        return logs

    def _many(self, iterator: Any, most: int, decision: Decision) -> Progress:
        journal, running = self._sizer.attempts.journal, list[_Loop]()

        def steps(way: Way) -> Progress:
            graph = self._graph_for(way, iterator.element_spec)
            key = graph, tuple(map(id, journal.handles))
            if key not in self._loops:
                self._loops[key] = _Loop(graph, iterator.element_spec, journal.handles)
            loop = self._loops[key]
            try:
                return loop.run(iterator, most, decision)
            except tf.errors.OpError:
                if loop.is_within_step():
                    running.append(loop)
                    journal.go_back_to(loop.state())
                else:  # The data has failed, and there is nothing to undo.
                    journal.go_back_to(list(map(copies.read, journal.handles)))
                raise

        try:
            return self._sizer.attempts.run(decision, steps)
        except (tf.errors.ResourceExhaustedError, CannotUndo) as error:
            if not running:
                raise error.__cause__ or error from None
            batch = running[0].batch()
            self._sizer.after_failure(
                Shape.of([batch]), decision, error, [batch], iterator.element_spec
            )
            return Progress(running[0].steps(), None, batch)


class _Loop:
    """Runs one graph on many batches. `handles` are those of the variables to store."""

    def __init__(self, graph: Any, spec: Any, handles: list[tf.Tensor]) -> None:
        self._graph, self._spec, self._handles = graph, spec, handles
        with tf.device(HOST):
            self._parts = [graphs.holder(each.dtype) for each in tf.nest.flatten(spec)]
            # Twice the steps that are over, and one more while one is running.
            self._progress = graphs.local_variable(0, tf.int32)
            self._has_left = graphs.local_variable(False, tf.bool)
        self._state = []
        for handle in handles:
            with tf.device(handle.device):
                self._state.append(graphs.holder(copies.variable_dtype(handle)))
        self._function: Any = None

    def run(self, iterator: Any, most: int, decision: Decision) -> Progress:
        bounds = tf.constant([most, decision.shape.rows, *decision.shape.extents], tf.int64)
        if self._function is None:
            function = tf.function(self._trace, autograph=False)
            self._function = function.get_concrete_function(iterator, bounds)
        found, logs = graphs.call_flat(self._function, tf.nest.flatten([iterator, bounds], True))
        steps, has_left = found.numpy().tolist()
        return Progress(
            steps, logs.get_value() if steps else None, self.batch() if has_left else None
        )

    def steps(self) -> int:
        return int(self._progress) // 2

    def is_within_step(self) -> bool:
        return int(self._progress) % 2 == 1

    def batch(self) -> Any:
        return tf.nest.pack_sequence_as(self._spec, [each.read_value() for each in self._parts])

    def state(self) -> list[tf.Tensor]:
        return [each.read_value() for each in self._state]

    def _trace(self, iterator: Any, bounds: tf.Tensor) -> Any:
        """The condition fetches. A branch around the step would cost an op for each variable."""
        most = tf.cast(bounds[0], tf.int32)

        def store(batch: Any) -> tf.Tensor:
            parts = tf.nest.flatten(batch)
            with tf.control_dependencies(_assigned(zip(self._parts, parts, strict=True))):
                is_sized = _is_within(parts, bounds[1:])
                return _after(self._has_left.assign(~is_sized, read_value=False), is_sized)

        def fetch() -> tf.Tensor:
            taken = iterator.get_next_as_optional()
            return tf.cond(taken.has_value(), lambda: store(taken.get_value()), lambda: False)

        def goes_on(steps: tf.Tensor, _logs: Any) -> tf.Tensor:
            between = self._progress.assign(2 * steps, read_value=False)
            return tf.cond(_after(between, steps < most), fetch, lambda: False)

        def turn(steps: tf.Tensor, _logs: Any) -> Any:
            batch = tf.nest.map_structure(_shaped, self.batch(), self._spec)
            pairs = zip(self._state, map(copies.read, self._handles), strict=True)
            with tf.control_dependencies(_assigned(pairs)):
                begun = self._progress.assign(2 * steps + 1, read_value=False)
            with tf.control_dependencies([begun]):
                return steps + 1, _Optional.from_value(self._graph(batch))

        spec = tf.nest.map_structure(tf.type_spec_from_value, self._graph.structured_outputs)
        first = _after(self._has_left.assign(False, read_value=False), 0)
        # One turn at a time, so that a step is over before the next batch is taken.
        steps, logs = tf.while_loop(
            goes_on, turn, (first, _Optional.empty(spec)), parallel_iterations=1
        )
        with tf.control_dependencies([steps]):
            return tf.stack([steps, tf.cast(self._has_left, tf.int32)]), logs


def _after(op: tf.Operation, value: Any) -> tf.Tensor:
    with tf.control_dependencies([op]):
        return tf.identity(value)


def _shaped(part: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    part.set_shape(spec.shape)
    return part


def _assigned(pairs: Any) -> list[tf.Operation]:
    return [holder.assign(value, read_value=False) for holder, value in pairs]


def _is_within(parts: list[tf.Tensor], bounds: tf.Tensor) -> tf.Tensor:
    """As `Decision.covers`. `bounds` has the most rows, and then the most of each extent."""
    shapes = [shape_of(part, tf.int64) for part in parts if part.shape.rank]
    rows = functools.reduce(tf.maximum, [shape[0] for shape in shapes])
    sizes = tf.stack([rows, *(tf.reduce_prod(shape[1:]) for shape in shapes)])
    return tf.reduce_all(sizes <= bounds)
