"""An optimizer's windows, one for each replica, and the one window that is stored for them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_accum.gradients import sum_dtype
from tf_accum.replicas import per_replica, spans_processes, sum_over_replicas
from tf_accum.windows import stored
from tf_accum.windows.batches import KeptBatches
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import Counters, Kind, Stored


class ReplicaWindows:
    """Holds a restored window until the optimizer is built and there are windows to put it in.

    Attributes:
        batches: Those that are kept in place of their gradients. Each process has them all.
        loads: How many times a window has been restored.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self.all: Sequence[LazyWindow] = []
        self.batches, self.loads = KeptBatches(), 0
        self._strategy = strategy
        self._waiting: Stored | None = None

    def attach(self, windows: Sequence[LazyWindow]) -> None:
        """Moves the contents into `windows`. If they do not fit, nothing changes."""
        with tf.init_scope():
            fields = self._export_sums()
            if self.all or len(fields["dtypes"]):
                self._fill(windows, fields)
        self.all, self._waiting = windows, None

    def counters(self) -> Counters:
        if self.batches.count and tf.executing_eagerly():
            fields: Stored = self.batches.counters()
        elif self.all:
            return self.all[0].counters()
        else:
            fields = self._export_sums()
        return Counters(*(fields[name] for name in Counters._fields))

    def export(self) -> Stored:
        if self.batches.is_in_use and not tf.executing_eagerly():
            return stored.export_eagerly(self.export)
        return {**self._export_sums(), **(self.batches.export() if self.batches.count else {})}

    def _export_sums(self) -> Stored:
        if not self.all:
            with tf.init_scope():
                return self._waiting or stored.encode(stored.Contents([]), [])
        if len(self.all) == 1 and not spans_processes(self._strategy):
            return self.all[0].export()
        return stored.export_eagerly(self._merged)

    def load(self, fields: Stored) -> tf.Operation | None:
        return stored.load_eagerly(self._load, fields)

    def clear(self) -> None:
        if tf.executing_eagerly() or not self.all:
            self.load(stored.encode(stored.Contents([]), []))
            return
        self.drop_sums()

    def drop_batches(self) -> None:
        self.batches = self.batches.successor()

    def drop_sums(self) -> None:
        for window in self.all:
            window.reset()

    def _load(self, fields: Stored) -> None:
        batches, arrays = KeptBatches.taken_from(fields)
        self.loads += 1
        if not self.all:
            self._waiting = {name: tf.constant(array) for name, array in arrays.items()}
        elif len(arrays["dtypes"]) == 0 and arrays["count"] == 0:  # Saved before it was built.
            specs = self.all[0].spec.tensors
            self._fill(self.all, stored.encode(stored.Contents([None] * len(specs)), specs))
        else:
            self._fill(self.all, arrays)
        batches.is_in_use, self.batches = self.batches.is_in_use, batches

    def _fill(self, windows: Sequence[LazyWindow], fields: Stored) -> None:
        """The first replica of all gets the sums, and the others only the counters."""
        strategy = self._strategy
        holds_first = not spans_processes(strategy) or strategy.extended.should_checkpoint  # type: ignore[union-attr]
        if holds_first:
            windows[0].load(fields)
        if others := windows[holds_first:]:
            specs = windows[0].spec.tensors
            contents = stored.decode(fields, specs)
            blank = dataclasses.replace(contents, sums=[None] * len(specs), total_weight=0.0)
            for window in others:
                window.load(stored.encode(blank, specs))
                window.note_kinds([stored.kind_of(total) for total in contents.sums])

    def _merged(self) -> Stored:
        specs = self.all[0].spec.tensors
        contents = stored.merge([stored.decode(window.export(), specs) for window in self.all])
        if contents.count and spans_processes(self._strategy):
            contents = _sum_over_processes(self._strategy, contents, specs)
        return stored.encode(contents, specs)


def _sum_over_processes(
    strategy: tf.distribute.Strategy, own: stored.Contents, specs: Sequence[tf.TensorSpec]
) -> stored.Contents:
    """Every process must call this at the same point."""
    spare = len(strategy.extended.worker_devices) - 1

    def total(array: np.ndarray) -> np.ndarray:
        parts = [tf.constant(array)] + [tf.zeros_like(array)] * spare
        return np.asarray(sum_over_replicas(strategy, parts))

    def gathered(array: np.ndarray) -> np.ndarray:
        parts = [tf.constant(array)] + [tf.constant(array[:0])] * spare
        return strategy.gather(per_replica(strategy, parts), axis=0).numpy()

    def census(part: stored.Sum) -> list[int]:
        rows = len(part.indices) if isinstance(part, stored.Rows) else 0
        return [stored.kind_of(part) == Kind.DENSE, stored.kind_of(part) == Kind.SPARSE, rows]

    sums: list[stored.Sum] = []
    found = total(np.array(list(map(census, own.sums)), np.int64))
    for spec, part, (dense, sparse, rows) in zip(specs, own.sums, found, strict=True):
        dtype = sum_dtype(spec.dtype).as_numpy_dtype
        if dense:
            sums.append(total(np.asarray(stored.add([np.zeros(spec.shape, dtype), part]))))
        elif sparse:
            if not isinstance(part, stored.Rows):
                part = stored.Rows(np.zeros([0], np.int64), np.zeros([0, *spec.shape[1:]], dtype))
            sums.append(stored.add([stored.Rows(*map(gathered, part))]) if rows else part)
        else:
            sums.append(None)
    return dataclasses.replace(
        own, sums=sums, total_weight=total(np.array(own.total_weight)).item()
    )
