"""Stand between a plan and the optimizer's windows, in a step that may fail or be undone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.placement import Contribution
from tf_accum.internals import copies, graphs
from tf_accum.runtime.journal import UPDATE, Journal
from tf_accum.training.accumulation import Accumulation
from tf_accum.windows.window import Gradient, MicroBatch

BYPASSED = (
    "train_step calls the optimizer in a tf.function that is compiled by XLA or is no method of a "
    "layer, and so cannot be measured. Remove that decorator, since Keras traces the step anyway; "
    "or define the function again, and give micro_batch_size a number. No weight has moved."
)


class _Gate:
    def __init__(self, accumulation: Accumulation) -> None:
        self.accumulation = accumulation

    def __getattr__(self, name: str) -> Any:
        return getattr(self.accumulation, name)


class Waiting(_Gate):
    """Lets a gradient in only once all that came before it has run, on every replica.

    Weight decay, for one, would otherwise wait for no gradient.
    """

    def __init__(self, accumulation: Accumulation, journal: Journal | None = None) -> None:
        super().__init__(accumulation)
        self._journal = journal
        self._gate: tf.Operation | None = None

    def wait_for_the_rest(self) -> None:
        """Once the step is traced: has the update wait for what follows it but needs nothing of it.

        Those are as a rule the metrics. A failure there then finds the weights unmoved.
        """
        gate, graph = self._gate, graphs.current_graph()
        if gate is None or graph is None or gate.graph is not graph:
            return
        ops = graph.get_operations()
        needing, used = {gate}, set[str | None]()
        for op in ops[ops.index(gate) + 1 :]:
            shared = _shared_by(op)
            earlier = [*op.control_inputs, *(each.op for each in op.inputs)]
            if UPDATE in op.name or shared & used or not needing.isdisjoint(earlier):
                needing.add(op)
                used |= shared
            elif _has_effect(op):
                copies.wait_for(gate, op)

    def add(self, own: Contribution) -> None:
        with tf.name_scope(UPDATE):
            self.accumulation.add(own, self._after_all)

    @contextlib.contextmanager
    def _after_all(self, given: Sequence[Contribution]) -> Iterator[None]:
        graph, placement = graphs.current_graph(), self.accumulation.placement
        earlier = [grad for each in given for grad in each.batch.grads if grad is not None]
        with tf.control_dependencies([tf.group(earlier, effects_so_far())]):
            ready = tf.no_op()
        if graph is not None and (self._gate is None or self._gate.graph is not graph):
            self._gate = ready
        if replicas.spans_processes(placement.strategy):
            ready = Peers(placement.strategy).gate([ready])
        if self._journal:
            with tf.control_dependencies([ready]):
                ready = self._journal.mark_update()
        with tf.control_dependencies([ready]):
            yield


class Closed(_Gate):
    """For a rehearsal: gradients are computed, and reach no hook and no lasting window.

    Attributes:
        dense_bytes: Those of the latest gradient.
        graph: That of the step, or None if it is eager.
        is_bypassed: Whether a gradient has come from a function that will keep its trace.
    """

    def __init__(self, accumulation: Accumulation) -> None:
        super().__init__(accumulation)
        self.dense_bytes, self.is_bypassed = 0, False
        self.graph: tf.Graph | None = None

    def regulariser_share(self) -> tf.Tensor:
        return tf.constant(1, tf.float64)

    def hooked(self, grads: Sequence[Gradient], scale: Any) -> list[Gradient]:
        return list(grads)

    def contribution(self, batch: MicroBatch, trace: Any) -> Contribution:
        return Contribution(batch)

    def announce_micro_batch(self, after: tf.Tensor, when: Any) -> None:
        pass

    def add(self, own: Contribution) -> None:
        if graphs.is_in_function_within(self.graph):
            # That function keeps its trace, which must not pass for a step and make no update.
            # An error in it would be as bad, for it would leave the function half made.
            self.is_bypassed = True
            tf.raw_ops.Assert(condition=False, data=[BYPASSED])
        grads = [grad for grad in own.batch.grads if grad is not None]
        self.dense_bytes = max(self.dense_bytes, gradients.dense_bytes(grads))
        # A graph computes only what an op with an effect needs.
        firsts = [tf.reshape(gradients.values_of(grad), [-1])[:1] for grad in grads]
        numbers = tf.concat([[0.0], *(tf.cast(each, tf.float32) for each in firsts)], 0)
        tf.raw_ops.Assert(condition=True, data=[numbers])


def effects_so_far() -> list[tf.Operation]:
    """The ops of the current graph that run though nothing uses them. Eagerly, all have run."""
    graph = graphs.current_graph()
    return [] if graph is None else list(filter(_has_effect, graph.get_operations()))


def _has_effect(op: tf.Operation) -> bool:
    return copies.is_stateful(op) and op.type != "ReadVariableOp"


def _shared_by(op: tf.Operation) -> set[str | None]:
    """A graph runs the users of each resource in order, and so the stateful ops that use none."""
    names: set[str | None] = set()
    for handle in (each for each in op.inputs if each.dtype == tf.resource):
        while handle.op.type == "Identity":
            handle = handle.op.inputs[0]
        names.add(handle.name)
    return names or ({None} if copies.is_stateful(op) else names)
