"""Reads how much memory a replica's device has free, and how much of it some work takes."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import tensorflow as tf

from tf_accum import host, memory
from tf_accum.internals import graphs

_SAMPLING_SECONDS = 0.001
# What the resident size moves by when nothing happens.
NOISE = 1 << 20
# The C library's gaps grow over many steps, and one step shows only some of them.
_GAPS = 1.2


class Cost(NamedTuple):
    """`peak` is in bytes on one replica, above what was held before."""

    peak: int
    seconds: float


class Meter:
    """For GPUs, whose allocators count.

    Args:
        devices: Those of this process's replicas, such as "GPU:0".
    """

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices

    def free(self) -> tuple[int, str]:
        """The bytes for one replica, and whose they are."""
        capacities = graphs.device_capacities()
        return min(capacities[each] - _info(each)["current"] for each in self._devices), "the GPU"

    def overhead(self, variables: int) -> int:
        """What the process holds of that memory outside tensors, given its variables' bytes."""
        return 0

    def cost(self, run: Callable[[], Any]) -> Cost:
        for device in self._devices:
            tf.config.experimental.reset_memory_stats(device)
        before = {device: _info(device)["current"] for device in self._devices}
        seconds = self.seconds(run)
        return Cost(max(_info(each)["peak"] - held for each, held in before.items()), seconds)

    def seconds(self, run: Callable[[], Any]) -> float:
        """Without the cost of watching memory."""
        return _seconds(lambda: self._to_the_end(run))

    def _to_the_end(self, run: Callable[[], Any]) -> None:
        """A call returns once its kernels are queued."""
        run()
        for device in self._devices:
            with tf.device(device):
                tf.raw_ops.SyncDevice()


class HostMeter(Meter):
    """The replicas share the host.

    The plain allocator counts nothing. oneDNN's counts only large tensors, and never gives their
    memory back. So a cost is what is counted, and what else the resident size grows by.
    """

    # The most that this process's allocator has held. Reading a new peak resets its own figure.
    _pool = 0

    def __init__(self, replicas: int) -> None:
        super().__init__(["CPU:0"])
        self._replicas = replicas

    def free(self) -> tuple[int, str]:
        memory.give_back()
        free, whose = host.free()
        pool, held = self._counted() or (0, 0)
        return (free + pool - held) // self._replicas, whose

    def overhead(self, variables: int) -> int:
        memory.give_back()
        pool, _ = self._counted() or (variables * self._replicas, 0)
        return (psutil.Process().memory_info().rss - pool) // self._replicas

    def cost(self, run: Callable[[], Any]) -> Cost:
        before, counted = self._counted(), [0]
        counting = functools.partial(super().cost, run)
        resident, seconds = _resident_cost(
            (lambda: counted.append(counting().peak)) if before else run
        )
        # What the allocator has had to take from the system is in both figures.
        taken = after[0] - before[0] if before and (after := self._counted()) else 0
        peak = counted[-1] + int(_GAPS * max(resident - taken, 0))
        return Cost(peak // self._replicas, seconds)

    def _counted(self) -> tuple[int, int] | None:
        """What the allocator has taken from the system, and what of that is in use."""
        try:
            info = _info("CPU:0")
        except ValueError:
            return None
        HostMeter._pool = max(HostMeter._pool, info["peak"])
        return (HostMeter._pool, info["current"]) if HostMeter._pool else None


def meter_for(strategy: tf.distribute.Strategy) -> Meter:
    """On parameter servers, the coordinator stands for its workers."""
    is_local = graphs.is_default(strategy) or isinstance(
        strategy, tf.distribute.ParameterServerStrategy
    )
    names = [default_device()] if is_local else strategy.extended.worker_devices
    specs = [tf.DeviceSpec.from_string(name) for name in names]
    if specs[0].device_type == "GPU":
        return Meter([f"GPU:{spec.device_index}" for spec in specs])
    return HostMeter(len(specs))


def default_device() -> str:
    return (tf.zeros([1]) + 1).device


def _info(device: str) -> dict[str, int]:
    return tf.config.experimental.get_memory_info(device)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _resident_cost(run: Callable[[], Any]) -> Cost:
    """Samples the resident size. The kernel's own peak could be reset only for everyone."""
    process, done = psutil.Process(), threading.Event()
    memory.give_back()
    before = most = process.memory_info().rss

    def sample() -> None:
        nonlocal most
        while not done.wait(_SAMPLING_SECONDS):
            most = max(most, process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        seconds = _seconds(run)
    finally:
        done.set()
        sampler.join()
    return Cost(max(max(most, process.memory_info().rss) - before - NOISE, 0), seconds)
