"""Calls code that is row-wise on someone's word, as one op that the compiler does not look into.

The code is traced for any number of rows, so that op can run on a tile. Its gradient is another
such op, which runs the code again.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.effects import Effect, effect_of
from tf_accum.compiler.graph import Graph
from tf_accum.compiler.trace import ties
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, graphs, tapes

_NAME = "tf_accum_row_wise"
# Running these twice does no more than running them once.
_IDEMPOTENT = frozenset({"ResourceScatterMax", "ResourceScatterMin"})


class Declared(NamedTuple):
    """What is known of such an op.

    Attributes:
        inputs: How many of its first inputs have rows.
        outputs: Likewise. Its other outputs are sums over the rows.
        body: Its graph, which serves only to work out sizes.
    """

    inputs: int
    outputs: int
    body: Graph | None


def counts_of(op: tf.Operation) -> tuple[int, int] | None:
    """The first two of those, if it is such an op."""
    found = re.search(rf"{_NAME}\.(\d+)\.(\d+)\.(_\d+)?/\w*PartitionedCall$", op.name)
    return (int(found[1]), int(found[2])) if found else None


def trace(fn: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor]) -> Any:
    specs = [rows.spec_of(each, None) for each in tensors]
    return tf.function(fn, autograph=False).get_concrete_function(*specs)


def can_be_trusted(function: Any) -> bool:
    """A declaration says nothing of state, of random numbers, or of a sparse gradient's slices."""
    graph = function.graph
    for op in copies.ops_within(graph.get_operations()):
        has_state = effect_of(op) > Effect.CALLS_OUT and not copies.inner_graphs(op)
        is_lookup = op.type == "ResourceGather" or (
            op.type == "GatherV2" and op.inputs[0].op.type == "ReadVariableOp"
        )
        if (has_state and op.type not in _IDEMPOTENT) or is_lookup or "Random" in op.type:
            return False
    return all(x.shape.rank != 0 and not (x.shape.rank and x.shape[0]) for x in graph.outputs)


def call(function: Any, tensors: Sequence[tf.Tensor], with_rows: int) -> list[tf.Tensor]:
    """Runs what `trace` gave, of whose results the first `with_rows` have rows."""
    with tapes.stop_recording(), tf.name_scope(f"{_NAME}.{len(tensors)}.{with_rows}."):
        results = list(function(*tensors))
    for result in results[:with_rows]:
        if result.shape.rank:
            result.set_shape([tensors[0].shape[0], *result.shape[1:]])
    copies.watch_variables(function.graph)
    given = [*tensors, *map(tf.compat.v1.get_default_graph().capture, function.captured_inputs)]
    places = [i for i, each in enumerate(given) if is_differentiable(each)]

    def backward(grads: list[Any], wanted: Sequence[bool]) -> list[Any]:
        seeds = {i: tf.convert_to_tensor(g) for i, g in enumerate(grads) if g is not None}
        seeded_rows = [i for i in seeds if i < with_rows]
        for i in seeded_rows:
            seeds[i].set_shape(results[i].shape)
        asked = [place for place, is_wanted in zip(places, wanted, strict=True) if is_wanted]
        reached: list[int] = []

        def gradients(*parts: tf.Tensor) -> list[tf.Tensor]:
            inner = [*parts[: len(tensors)], *given[len(tensors) :]]
            own = seeds | dict(zip(seeded_rows, parts[len(tensors) :], strict=True))
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources := [inner[place] for place in asked])
                outputs = graphs.call_with_captures(function, inner)
            found = tape.gradient([outputs[i] for i in own], sources, list(own.values()))
            pairs = [(place, g) for place, g in zip(asked, found, strict=True) if g is not None]
            reached[:] = [place for place, _ in pairs]
            return [_shaped(g, inner[place]) for place, g in pairs]

        parts = [*tensors, *(seeds[i] for i in seeded_rows)]
        traced = trace(gradients, parts) if seeds and asked else None
        count = sum(place < len(tensors) for place in reached)
        found = dict(zip(reached, call(traced, parts, count) if reached else [], strict=True))
        return [found.get(place) for place in places]

    return ties.tied(results, [given[place] for place in places], backward)


def _shaped(grad: Any, source: tf.Tensor) -> tf.Tensor:
    grad = tf.convert_to_tensor(grad)
    if source.dtype != tf.resource:
        grad.set_shape(source.shape)
    return grad
