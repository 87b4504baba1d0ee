"""Windows on one device, and on replicas in sync."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.accumulators.arguments import Variables
from tf_accum.distribute.replica_windows import ReplicaWindows
from tf_accum.hooks import noise_scale
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import MicroBatch


@dataclasses.dataclass
class Contribution:
    """What one replica adds to the window in one step. No `merge_call` takes it apart.

    Attributes:
        batch: The gradients, after their hooks.
        trace: A dict for the components to fill.
        noise: The sum of the `measurement`s of the micro-batches that it was gathered from.
        is_clipped: Whether the optimizer's clipping has been done, on each replica by itself.
        sign: -1 if the loss was divided by minus the batch's weight, and else 1 or None.
    """

    batch: MicroBatch
    trace: dict[str, Any] | None = None
    noise: tf.Tensor | None = None
    is_clipped: bool = False
    sign: tf.Tensor | None = None

    def measurement(self, squared_norm: tf.Tensor, loss_scale: Any) -> tf.Tensor:
        """`squared_norm` is that of `batch`, if it asked for one."""
        if self.noise is not None:
            return self.noise
        return noise_scale.measurement(self.batch, squared_norm, loss_scale)


class Placement:
    """One device. Subclasses say what differs under a strategy.

    Attributes:
        stored: The windows that are saved and restored.
        runs_here: Whether steps run in this process, and so can call its Python.
    """

    runs_here = True

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy
        self.stored = ReplicaWindows(strategy)
        self._batch_windows: dict[int, LazyWindow] = {}

    @property
    def windows(self) -> Sequence[LazyWindow]:
        """Those that an update takes: one for each replica of this process."""
        return self.stored.all

    def start(self, variables: Variables, make: Callable[[str, int], LazyWindow]) -> None:
        """Moves any contents into new windows, each `make(device, replica)`."""
        devices = self.strategy.extended.worker_devices if self.strategy else [variables.device()]
        self.stored.attach([make(device, i) for i, device in enumerate(devices)])
        self._batch_windows = {}

    def batch_window(self, make: Callable[[str, int], LazyWindow]) -> LazyWindow:
        """In a replica: the window in which a batch's micro-batches gather. It is never stored."""
        replica = replicas.local_index()
        if replica not in self._batch_windows:
            self._batch_windows[replica] = make(self.windows[replica].spec.device, replica)
        return self._batch_windows[replica]

    def update_options(self) -> dict[str, Any]:
        """What the Update stage is told of this placement."""
        return {"strategy": self.strategy}

    def check_context(self) -> None:
        current = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        if current is not self.strategy or tf.distribute.in_cross_replica_context():
            raise RuntimeError(
                "With a distribution strategy, make the Keras optimizer in `strategy.scope()` and "
                "call `apply` inside that strategy's `run`. Nothing was accumulated."
            )

    def submit(self, own: Contribution, step: Callable[[list[Contribution]], None]) -> None:
        """In a replica: has `step` called once, with what each replica of this process submits."""
        step([own])

    def flush(self, step: Callable[[], None]) -> None:
        """From any context: has `step` called once."""
        step()

    def total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Within such a step: the sum over all replicas, given this process's values."""
        return tf.add_n(list(values))

    def regulariser_share(self) -> tf.Tensor:
        """With summed losses, the part of the weight regularisers that the next step carries."""
        return tf.cast(self.stored.counters().count == 0, tf.float64)


class Replicas(Placement):
    """Each replica keeps its own window. A branch cannot merge them, so they merge before it."""

    strategy: tf.distribute.Strategy

    def submit(self, own: Contribution, step: Callable[[list[Contribution]], None]) -> None:
        def merged(strategy: tf.distribute.Strategy, each: Any) -> None:
            step(list(strategy.experimental_local_results(each)))

        tf.distribute.get_replica_context().merge_call(merged, args=(own,))

    def flush(self, step: Callable[[], None]) -> None:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.distribute.get_replica_context().merge_call(lambda _: step())
        else:
            with self.strategy.scope():
                step()

    def total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return replicas.sum_over_replicas(self.strategy, values)
