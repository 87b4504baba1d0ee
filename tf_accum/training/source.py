"""Runs a model's own step, and takes the gradients that it hands to the optimizer."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.trace.owners import Owners
from tf_accum.frameworks import metrics, models
from tf_accum.internals import graphs, tapes
from tf_accum.training.losses.terms import Share, Term
from tf_accum.training.losses.watcher import LossRecord, LossWatcher
from tf_accum.windows.window import Gradient


@dataclasses.dataclass(frozen=True)
class _Untouched:
    """Carries a value through a trace, which would copy a dict."""

    value: Any


class Applied(NamedTuple):
    """One call of the optimizer.

    Attributes:
        grads: One for each of the optimizer's variables.
        weight: What the caller gave as `weight=`, if anything.
        terms: Those of the loss that led up to it.
        trace: What the caller gave as `trace=`.
    """

    grads: Sequence[Gradient]
    weight: Any
    terms: Sequence[Term]
    trace: _Untouched


# Is given a call of the optimizer as it is made, and the step's rows.
AtOnce = Callable[[Applied, tf.Tensor], None]


class Report(NamedTuple):
    """A batch's rows as a float64, and the step's calls of the optimizer and its result."""

    rows: tf.Tensor
    applied: list[Applied]
    logs: Any


@dataclasses.dataclass
class Receiver:
    """Takes the optimizer's place while a step runs.

    Attributes:
        at_once: Without one, the calls are only noted.
        has_tensors: Whether one has had further tensors, which cannot be taken out of the step.
    """

    record: LossRecord
    at_once: AtOnce | None
    applied: list[Applied] = dataclasses.field(default_factory=list)
    has_tensors: bool = False

    def receive(
        self, grads: Sequence[Gradient], weight: Any, trace: Any, has_tensors: bool = False
    ) -> None:
        record, self.has_tensors = self.record, self.has_tensors or has_tensors
        reachable = record.reachable_terms()
        terms = reachable[sum(len(each.terms) for each in self.applied) :]
        self.applied.append(Applied(grads, weight, terms, _Untouched(trace)))
        if self.at_once:
            self.at_once(self.applied[-1], record.rows)


@dataclasses.dataclass
class GradientSource:
    """Runs a model's step with the optimizer's calls diverted, so it moves no weight.

    Attributes:
        name: "train_step" or "test_step". Only the first gives gradients.
        step: That method, as it was before it was overridden.
        summing: Whether the window adds up summed losses.
        diverting: Gives the context in which the optimizer's calls go to a receiver.
    """

    model: keras.Model
    name: str
    step: Callable[[Any], Any]
    losses: LossWatcher
    summing: bool = False
    diverting: Callable[[Receiver], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @property
    def compiles(self) -> bool:
        wanted = bool(self.model.jit_compile) or graphs.asks_for_xla(self.step)
        return wanted and not (tf.executing_eagerly() or graphs.under_xla())

    def run(self, data: Any, share: Share | None) -> Report:
        """Without a `share`, the loss is just as Keras computes it."""
        return tracing.call(lambda inner: self._run(inner, share), data, jit_compile=self.compiles)

    def run_through(self, data: Any, share: Share | None, at_once: AtOnce | None) -> Any:
        """Has `at_once` update the weights from within the step, and returns the logs."""
        return self._run(data, share, at_once).logs

    def run_unwatched(self, data: Any, at_once: AtOnce | None = None) -> Any:
        """Likewise, with the loss just as Keras computes it, and with no XLA."""
        record = LossRecord(_counts_of(data), self.summing, Share())
        with self.diverting(Receiver(record, at_once)):
            return graphs.inlined(self.step)(data)

    def run_plainly(self, data: Any) -> Any:
        return tracing.call(graphs.inlined(self.step), data, jit_compile=self.compiles)

    def needs_update_within(self, data: Any) -> bool:
        """Whether the step may do more than hand over its gradients. Only a trace can say no."""
        return models.has_own(self.model, self.name) and (not self.compiles or self.build(data))

    def build(self, data: Any) -> bool:
        """In a graph: traces the step, which builds all that it needs, and does not run it.

        Returns:
            Whether it uses a variable, other than a metric's, after it has called the optimizer.
            Or whether it makes that call in an inner graph, which no gradient can leave.
        """
        owners, ends, are_inner = Owners(), list[int](), list[bool]()

        def named(metric: Any) -> dict[str, Any]:
            methods = {name: getattr(metric, name) for name in ("update_state", "result")}
            return {name: _within(owners, each) for name, each in methods.items()}

        def run(inner: Any) -> bool:
            graph: Any = graphs.current_graph()

            def note(*_: Any) -> None:
                are_inner.append(graphs.current_graph() is not graph)
                ends.append(graph.num_operations())

            with (
                graphs.tracing_apart(),
                metrics.overriding_each(self.model, named),
                self._receiving(inner, None, note) as receiver,
            ):
                graphs.inlined(self.step)(inner)
            ops = list(zip(graph.get_operations(), owners.of_ops(graph), strict=True))
            later = [op for op, owner in ops[min(ends, default=len(ops)) :] if not owner]
            looks_back = any(x.dtype == tf.resource for op in later for x in op.inputs)
            return looks_back or receiver.has_tensors or any(are_inner)

        return tracing.Traced(run, data, jit_compile=self.compiles).template

    def _run(self, data: Any, share: Share | None, at_once: AtOnce | None = None) -> Report:
        with self._receiving(data, share, at_once) as receiver:
            result = graphs.inlined(self.step)(data)
        if graphs.under_xla():
            result = tf.nest.map_structure(_as_tensor, result)
        return Report(receiver.record.rows, receiver.applied, result)

    @contextlib.contextmanager
    def _receiving(
        self, data: Any, share: Share | None, at_once: AtOnce | None
    ) -> Iterator[Receiver]:
        record = LossRecord(_counts_of(data), self.summing, share or Share())
        watching = contextlib.nullcontext() if share is None else self.losses.recording(record)
        with watching, self.diverting(receiver := Receiver(record, at_once)):
            yield receiver


def _as_tensor(leaf: Any) -> Any:
    """Reads a variable, which no graph can return."""
    return tf.convert_to_tensor(leaf) if isinstance(leaf, tf.Variable | keras.Variable) else leaf


def _counts_of(data: Any) -> list[tf.Tensor]:
    """The rows of each part, the targets' first."""
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        data = [data[1], data[0]]
    parts = [part for part in tf.nest.flatten(data) if len(getattr(part, "shape", ())) > 0]
    return [tf.cast(rows.count(part), tf.float64) for part in parts] or [tf.constant(1, tf.float64)]


def _within(owners: Owners, method: Callable[..., Any]) -> Callable[..., Any]:
    @tapes.hide_from_autograph
    def run(*args: Any, **kwargs: Any) -> Any:
        with owners.naming("a metric"):
            return method(*args, **kwargs)

    return run
