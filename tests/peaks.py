"""Measures the memory of a call in a way that does not depend on the tests before it."""

import itertools
import pathlib
import tempfile

import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

SIGNS = {"MemoryAllocation": 1, "MemoryDeallocation": -1}


def peak_bytes(fn, *args):
    """The most that tensors take during a second call, above what they took before.

    The allocator's own peak counts whole blocks, and it hands out a free block of up to twice the
    size that was asked for. So this adds up the requests, which it reports to the profiler.
    """
    fn(*args)
    try:
        tf.config.experimental.get_memory_info("CPU:0")
    except ValueError:
        pytest.skip("this allocator does not count its memory; `make split` sets one that does")
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            fn(*args)
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = xplane_pb2.XSpace.FromString(path.read_bytes()).planes
    changes = sorted(itertools.chain.from_iterable(map(_changes_in, planes)))
    assert changes, "the allocator reported nothing"
    return max(itertools.accumulate(size for _, size in changes))


def _changes_in(plane):
    """Gives the time of each, and the bytes that it adds. A plane has a line for each thread."""
    signs = {key: SIGNS[x.name] for key, x in plane.event_metadata.items() if x.name in SIGNS}
    requests = {key for key, x in plane.stat_metadata.items() if x.name == "requested_bytes"}
    for line in plane.lines:
        for event in line.events:
            if sign := signs.get(event.metadata_id):
                (size,) = (x for x in event.stats if x.metadata_id in requests)
                picoseconds = 1000 * line.timestamp_ns + event.offset_ps
                yield picoseconds, sign * getattr(size, size.WhichOneof("value"))
