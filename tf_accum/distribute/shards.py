"""A window that is spread over parameter servers, each part beside its variables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.registry import ComponentSpec
from tf_accum.windows import gpu_check, stored
from tf_accum.windows.accumulate import Accumulate
from tf_accum.windows.native import NativeWindow, host_of
from tf_accum.windows.window import Added, Counters, Kind, MicroBatch, Stored, Taken, Window


class ShardedAccumulator(Accumulate):
    """Its spec has the option "devices": that of each variable."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return None

    def make_window(self, spec: ComponentSpec) -> Window:
        return ShardedWindow(spec)


class ShardedWindow(Window):
    """Each shard is atomic, but the whole is not: see `all_hold`.

    Attributes:
        shards: A native window for each device.
    """

    def __init__(self, spec: ComponentSpec) -> None:
        self._specs = spec.tensors
        self._indices: dict[str, list[int]] = {}
        for i, device in enumerate(spec.options["devices"]):
            if "GPU" in device and gpu_check.objection(device):
                device = host_of(device)
            self._indices.setdefault(device, []).append(i)
        self.shards = {
            device: NativeWindow(
                dataclasses.replace(
                    spec, tensors=tuple(self.part(spec.tensors, device)), device=device
                )
            )
            for device in self._indices
        }
        self._never_none = [False] * len(self._specs)

    def part(self, values: Sequence[Any], device: str) -> list[Any]:
        """Of one value for each variable, those of a device's variables."""
        return [values[i] for i in self._indices[device]]

    def _whole(self, parts: Sequence[Sequence[Any]]) -> list[Any]:
        places = [i for indices in self._indices.values() for i in indices]
        values = dict(zip(places, (value for part in parts for value in part), strict=True))
        return [values[i] for i in range(len(values))]

    def all_hold(self, count: int) -> bool:
        return all(int(shard.counters().count) == count for shard in self.shards.values())

    def add(self, batch: MicroBatch) -> Added:
        self._never_none = [grad is not None for grad in batch.grads]
        added = []
        for device, shard in self.shards.items():
            with tf.device(device):
                added.append(shard.add(batch._replace(grads=self.part(batch.grads, device))))
        return added[0]._replace(squared_norm=tf.add_n([each.squared_norm for each in added]))

    def take(self, kinds: Sequence[Kind] | None, num_required: Any, timeout: Any) -> Taken:
        taken, held = [], []
        for device, shard in self.shards.items():
            with tf.device(device):
                taken.append(shard.take(kinds and self.part(kinds, device), num_required, timeout))
                # What is known now spares the update a branch for that variable.
                known = self.part(self._never_none, device)
                held.append([1 if k else taken[-1].held_kinds[i] for i, k in enumerate(known)])
        grads = self._whole([each.grads for each in taken])
        return taken[0]._replace(grads=grads, held_kinds=self._whole(held))

    def counters(self) -> Counters:
        return next(iter(self.shards.values())).counters()

    def set_global_step(self, step: Any) -> None:
        for shard in self.shards.values():
            shard.set_global_step(step)

    def close(self) -> None:
        for shard in self.shards.values():
            shard.close()

    def export(self) -> Stored:
        parts = [
            stored.decode(shard.export(), self.part(self._specs, device))
            for device, shard in self.shards.items()
        ]
        sums = self._whole([part.sums for part in parts])
        return stored.encode(dataclasses.replace(parts[0], sums=sums), self._specs)

    def load(self, fields: Stored) -> None:
        contents = stored.decode(fields, self._specs)
        for device, shard in self.shards.items():
            own = dataclasses.replace(contents, sums=self.part(contents.sums, device))
            shard.load(stored.encode(own, self.part(self._specs, device)))
