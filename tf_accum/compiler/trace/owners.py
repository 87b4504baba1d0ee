"""Notes whose code made each op, so that messages can name a layer, a loss or a metric."""

import collections
import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tf_accum.internals import graphs

STEP = "the model's step"
# How a tape begins the names of its ops.
BACKWARD = "gradient_tape/"


class Owners:
    """Those of one trace.

    Attributes:
        failed: The innermost whose code has raised an error, if any has.
    """

    def __init__(self) -> None:
        # For each graph, in the order that they began: a name, its first op and one past its last.
        self._spans: dict[tf.Graph, list[list]] = collections.defaultdict(list)
        self.failed: str | None = None

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        if (graph := graphs.current_graph()) is None:
            yield
            return
        span = [name, graph.num_operations(), None]
        self._spans[graph].append(span)
        try:
            yield
        except Exception:
            self.failed = self.failed or name
            raise
        finally:
            span[2] = graph.num_operations()

    def of_ops(self, graph: tf.Graph) -> list[str | None]:
        """For each op of a graph in turn, the innermost name."""
        names: list[str | None] = [None] * len(graph.get_operations())
        for name, start, stop in self._spans.get(graph, ()):
            names[start:stop] = [name] * (stop - start)
        return names
