"""Windows on parameter servers (Chen et al. 2016).

Each server holds a window for its own variables. A gradient reaches them only after a gate, on the
first server, has admitted it: at most once, only for the current step, and only while the window
has room. The update begins when the window has no room, and the gate's step moves on when the
update is whole, so no admitted gradient has seen half of one.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.accumulators.arguments import Variables
from tf_accum.distribute.placement import Contribution, Placement
from tf_accum.distribute.shards import ShardedAccumulator
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.native import raw_ops
from tf_accum.registry import Registry
from tf_accum.windows import stored
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.native import NativeWindow

# The gate's verdicts.
ADMITTED, LATE, REPEATED = range(3)


@dataclasses.dataclass
class Ticket:
    """What a worker shows the gate, as int64 scalars; and what became of its gradients.

    Attributes:
        step: That of the weights which the worker was told to read.
        identity: The job's, which a retry keeps.
        capacity: The number of gradients that the window has room for.
        outcomes: For each gradient: the verdict, the gradient, and its squared norm if measured.
    """

    step: tf.Tensor
    identity: tf.Tensor
    capacity: tf.Tensor
    outcomes: list[tuple[tf.Tensor, Contribution, tf.Tensor]] = dataclasses.field(
        default_factory=list
    )


class ParameterServers(Placement):
    """Workers only add. The coordinator asks for the update, and holds what is restored."""

    strategy: tf.distribute.Strategy
    runs_here = False
    _ticket: Ticket | None = None

    def start(self, variables: Variables, make: Callable[[str, int], LazyWindow]) -> None:
        if (gpus := self.strategy.num_replicas_in_sync) > 1:
            raise ValueError(
                f"Each worker has {gpus} GPUs, but under ParameterServerStrategy tf_accum takes "
                "one gradient from a worker at a time. Start one worker for each GPU, with its own "
                "port in the cluster and CUDA_VISIBLE_DEVICES set to that GPU; or use "
                "MultiWorkerMirroredStrategy."
            )
        spec = make("", 0).spec
        devices = [optimizers.backend_variable(variable).device for variable in variables.all]
        registry = Registry()
        registry.register(ShardedAccumulator)
        spec = dataclasses.replace(spec, options={**spec.options, "devices": devices})
        self._window = LazyWindow(spec, registry, None)
        self._restored = stored.Contents([None] * len(devices))

    @property
    def windows(self) -> Sequence[LazyWindow]:
        return [self._window]

    @functools.cached_property
    def gate(self) -> NativeWindow:
        """The first use makes it, and the shards, on the servers."""
        first = next(iter(self._window.window().shards))
        return NativeWindow(dataclasses.replace(self._window.spec, tensors=(), device=first))

    def batch_window(self, make: Callable[[str, int], LazyWindow]) -> LazyWindow:
        """One graph runs on every worker, so each run of it makes a window of its own."""
        return LazyWindow.native_in_graph(make("", 0).spec)

    def update_options(self) -> dict[str, Any]:
        return {"strategy": None, "servers": self.strategy}

    @contextlib.contextmanager
    def presenting(self, ticket: Ticket) -> Iterator[None]:
        """The context in which to trace a worker's step."""
        self._ticket = ticket
        try:
            yield
        finally:
            self._ticket = None

    def check_context(self) -> None:
        if self._ticket is None:
            raise RuntimeError(
                "Under ParameterServerStrategy, windows need a coordinator. Use tf_accum.Trainer."
            )
        super().check_context()

    def submit(self, own: Contribution, step: Callable[[list[Contribution]], None]) -> None:
        ticket = self._ticket
        assert ticket is not None
        # The step vouches for the weights only if they have all been read by now.
        ready = [gradients.values_of(grad) for grad in own.batch.grads if grad is not None]
        with tf.control_dependencies(ready):
            verdict = raw_ops.AccumulatorAdmit(
                handle=self.gate.handle,
                local_step=ticket.step,
                gradient_id=ticket.identity,
                capacity=ticket.capacity,
            )
        norm = tf.cond(
            verdict == ADMITTED,
            lambda: self._window.add(own.batch._replace(local_step=ticket.step)).squared_norm,
            lambda: tf.constant(0, tf.float64),
        )
        ticket.outcomes.append((verdict, own, norm))

    def flush(self, step: Callable[[], None]) -> None:
        """Nothing waits between the coordinator's updates."""

    def regulariser_share(self) -> tf.Tensor:
        self.check_context()
        assert self._ticket is not None
        return 1 / tf.cast(self._ticket.capacity, tf.float64)

    def all_hold(self, count: int) -> bool:
        return self._window.window().all_hold(count)

    def adopt_restored(self) -> int:
        """Takes over a half-filled window from a checkpoint, and returns its count."""
        specs = self._window.spec.tensors
        self._restored = stored.Contents([None] * len(specs))
        if int(self.stored.counters().count):
            self._restored = stored.decode(self.stored.export(), specs)
            self._reset(advance=0)
            self.stored.load(stored.encode(stored.Contents([]), []))
        return self._restored.count

    def discard(self) -> None:
        """Forgets this step's gradients, and refuses any of them that are still on their way."""
        self._reset(advance=1)

    def _reset(self, advance: int) -> None:
        step = int(self.gate.counters().global_step) + advance
        contents = dataclasses.replace(self._restored, global_step=step)
        self._window.load(stored.encode(contents, self._window.spec.tensors))
