"""What the host and its container leave free."""

import resource
import types

import numpy as np
import psutil
import pytest

from tf_accum import host
from tf_accum.runtime import meters

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(membership, **files):
        (tmp_path / "cgroup").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=8 * GIB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (psutil.RLIM_INFINITY,) * 2)
    return make


def test_without_a_limit(machine):
    assert host.free() == (8 * GIB, "the host")
    machine("0::/a\n", **{"a/memory.max": "max", "a/memory.current": GIB})
    assert host.free() == (8 * GIB, "the host")


def test_a_group_above_binds_and_its_file_cache_is_free(machine):
    files = {
        "a/b/memory.max": 6 * GIB,
        "a/b/memory.current": GIB,
        "a/memory.high": 4 * GIB,
        "a/memory.current": 3 * GIB,
        "a/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file 9\nshmem 11\nfile_mapped 2",
    }
    machine("0::/a/b\n", **files)
    assert host.free() == (2 * GIB + 7, "the container")


def test_a_first_version_container_that_sees_its_group_as_the_root(machine):
    files = {
        "memory/memory.limit_in_bytes": 3 * GIB,
        "memory/memory.usage_in_bytes": 2 * GIB,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 9",
    }
    machine("5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n", **files)
    assert host.free() == (GIB + 9, "the container")


def test_ulimit(machine, monkeypatch):
    most = psutil.Process().memory_info().vms + GIB
    limits = {resource.RLIMIT_AS: (most, most)}
    unlimited = (psutil.RLIM_INFINITY,) * 2
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits.get(kind, unlimited))
    free, whose = host.free()
    assert free == pytest.approx(GIB, 0.2) and "ulimit" in whose


def test_an_allocator_that_does_not_count_is_measured_by_the_resident_size(monkeypatch):
    monkeypatch.setattr(meters.HostMeter, "_counted", lambda _: None)
    held = []
    peak = meters.HostMeter(2).peak(lambda: held.append(np.ones(GIB // 8, np.uint8)))
    assert peak == pytest.approx(GIB / 16, 0.2)
