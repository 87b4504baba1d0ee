"""Stands between a plan and the optimizer's windows, in a step that may fail or be undone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.placement import Contribution
from tf_accum.internals import copies, graphs
from tf_accum.runtime.journal import UPDATE, Journal
from tf_accum.training.accumulation import Accumulation


class Waiting:
    """Lets a gradient in only once all that came before it has run, on every replica.

    Weight decay, for one, would otherwise wait for no gradient.
    """

    def __init__(self, accumulation: Accumulation, journal: Journal) -> None:
        self.accumulation, self._journal = accumulation, journal
        self._gate: tf.Operation | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.accumulation, name)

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
            elif copies.has_effect(op):
                copies.wait_for(gate, op)

    def add(self, own: Contribution) -> None:
        with tf.name_scope(UPDATE):
            self.accumulation.add(own, self._after_all)

    @contextlib.contextmanager
    def _after_all(self, given: Sequence[Contribution]) -> Iterator[None]:
        graph, placement = graphs.current_graph(), self.accumulation.placement
        earlier = [grad for each in given for grad in each.batch.grads if grad is not None]
        with tf.control_dependencies([tf.group(earlier, copies.effects_so_far())]):
            ready = tf.no_op()
        if graph is not None and (self._gate is None or self._gate.graph is not graph):
            self._gate = ready
        if replicas.spans_processes(placement.strategy):
            ready = Peers(placement.strategy).gate([ready])
        with tf.control_dependencies([ready]):
            ready = self._journal.mark_update()
        with tf.control_dependencies([ready]):
            yield


def _shared_by(op: tf.Operation) -> set[str | None]:
    """A graph runs the users of each resource in order, and so the stateful ops that use none."""
    names: set[str | None] = set()
    for handle in (each for each in op.inputs if each.dtype == tf.resource):
        while handle.op.type == "Identity":
            handle = handle.op.inputs[0]
        names.add(handle.name)
    return names or ({None} if copies.is_stateful(op) else names)
