"""Finds a gradient that counts on another optimizer's update, which a window puts off.

In a GAN's step the generator faces a critic that has just moved. In a window, the critic has not
moved before the last micro-batch. Only a graph shows what a gradient has come from.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tf_accum import replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.internals import graphs
from tf_accum.training.accumulation import Accumulation
from tf_accum.windows.window import Gradient

# For each graph, replica and optimizer: the number of ops that there were after each of its calls.
_Ends = weakref.WeakKeyDictionary[Accumulation, list[int]]
_CALLS: weakref.WeakKeyDictionary[tf.Graph, dict[int, _Ends]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def taking(
    accumulation: Accumulation, grads: Sequence[Gradient], warn: Callable[[str], None]
) -> Iterator[None]:
    """Goes around a call of the optimizer."""
    graph = graphs.current_graph()
    if (
        graph is None
        or accumulation.settings.size.steps == 1
        or not accumulation.placement.runs_here
    ):
        yield
        return
    calls = _CALLS.setdefault(graph, {}).setdefault(replicas.local_index(), _Ends())
    own = calls.setdefault(accumulation, [])
    for other, ends in calls.items():
        is_ahead = len(ends) > len(own)
        if is_ahead and (
            name := _variable_behind(grads, other, graph.get_operations()[ends[-1] :])
        ):
            warn(
                f"Not exactly the large batch: a gradient uses {name!r} after another optimizer "
                "has been called for it, and that one updates only when its window is full. "
                "Give the model to tf_accum.accumulate, with steps or a micro_batch_size, and "
                "with plain optimizers in place of each AccumulatingOptimizer."
            )
    yield
    own.append(graph.num_operations())


def _variable_behind(
    grads: Sequence[Gradient], other: Accumulation, ops: Sequence[tf.Operation]
) -> str | None:
    """The name of one of the other's variables that `ops` read, on the way to a gradient."""
    graph = tf.compat.v1.get_default_graph()
    reached = {
        graph.capture(optimizers.backend_variable(variable).handle).name: spec.name
        for variable, spec in zip(other.variables.all, other.variables.specs, strict=True)
    }
    for op in ops:
        sources = [reached[each.name] for each in op.inputs if each.name in reached]
        if sources and op.type != "VariableShape":
            reached.update((each.name, sources[0]) for each in op.outputs)
    parts = tf.nest.flatten(list(grads), expand_composites=True)
    found = (reached.get(each.name) for each in parts if tf.is_symbolic_tensor(each))
    return next(filter(None, found), None)
