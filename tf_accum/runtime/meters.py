"""Reads how much memory a replica's device has free, and how much of it some work takes."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import tensorflow as tf

from tf_accum import host, memory
from tf_accum.internals import graphs

_SAMPLING_SECONDS = 0.001
# What the resident size moves by when nothing happens.
_NOISE = 1 << 20
# TensorFlow offers cuDNN this much, unless TF_CUDNN_WORKSPACE_LIMIT_IN_MB says otherwise.
_WORKSPACE_MIB = 8192


class Meter:
    """For GPUs, whose allocators count.

    Args:
        devices: Those of this process's replicas, such as "GPU:0".
    """

    is_of_host = False

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices

    def free(self) -> tuple[int, str]:
        """The bytes for one replica, and whose they are."""
        capacities = graphs.device_capacities()
        return min(capacities[each] - _info(each)["current"] for each in self._devices), "the GPU"

    def spare_workspace(self) -> int:
        """The bytes that a convolution or an RNN may take if they are free, and can do without."""
        given = os.environ.get("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", "")
        return (int(given) if given.isdigit() else _WORKSPACE_MIB) << 20

    def peak(self, run: Callable[[], Any]) -> int:
        """The bytes that `run()` takes on one replica, above what was held before."""
        for device in self._devices:
            tf.config.experimental.reset_memory_stats(device)
        before = {device: _info(device)["current"] for device in self._devices}
        run()
        return max(_info(each)["peak"] - held for each, held in before.items())


class HostMeter(Meter):
    """The replicas share the host.

    The plain allocator counts nothing. oneDNN's counts only large tensors, and never gives their
    memory back. So a peak is what is counted, and what else the resident size grows by.
    """

    is_of_host = True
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

    def spare_workspace(self) -> int:
        return 0

    def peak(self, run: Callable[[], Any]) -> int:
        before, counted, count = self._counted(), [0], super().peak
        resident = _resident_peak((lambda: counted.append(count(run))) if before else run)
        # What the allocator has had to take from the system is in both figures.
        taken = after[0] - before[0] if before and (after := self._counted()) else 0
        return (counted[-1] + max(resident - taken, 0)) // self._replicas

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


def _resident_peak(run: Callable[[], Any]) -> int:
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
        run()
    finally:
        done.set()
        sampler.join()
    return max(max(most, process.memory_info().rss) - before - _NOISE, 0)
