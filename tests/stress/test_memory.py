"""Memory stays flat, by the C library's count of the bytes in use.

No turn raises an error, because TensorFlow itself keeps some 750 bytes for each, even of stock
ops. cc/testing/threads_check.cc looks for leaks in takes that time out or are cancelled.
"""

import ctypes
import gc

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.harness import Accumulator, Rows
from tests.support import run_python

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="Needs glibc 2.33.")
# The smallest block is 32 bytes, so the full runs would show one lost in each turn.
SLACK = 200_000


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_in_use():
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    counts = LIBC.mallinfo2().counts
    mapped, allocated = counts[4], counts[7]
    return mapped + allocated


def growth(turn, turns):
    for i in range(200):
        turn(i)
    before = bytes_in_use()
    for i in range(turns):
        turn(200 + i)
    grown = bytes_in_use() - before
    print(f"{grown} bytes over {turns} turns")
    return grown


def sizes(quick, full):
    return [quick, pytest.param(full, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]


def gradients(i):
    return [tf.ones([1000]), Rows(tf.ones([16, 8]), np.arange(16) + 16 * i)]


def begun():
    accumulator = Accumulator([[1000], [None, 8]])
    accumulator.apply(gradients(0))
    return accumulator


def test_the_measure_sees_accumulators_that_are_kept():
    kept = []
    assert growth(lambda _: kept.append(begun()), 200) > 200 * 4000 > SLACK


@pytest.mark.parametrize("windows", sizes(500, 100_000))
def test_many_windows(windows):
    accumulator = begun()

    def window(i):
        accumulator.apply(gradients(2 * i))
        accumulator.call("Import", **accumulator.call("Export")._asdict())
        accumulator.apply(gradients(2 * i + 1))
        accumulator.take(2, timeout=1e6)

    assert growth(window, windows) < SLACK


@pytest.mark.parametrize("windows", sizes(500, 100_000))
def test_many_updates(windows):
    accumulator = Accumulator([[1000], [64, 8]])
    state = [tf.Variable(tf.ones(shape)) for shape in [[1000], [64, 8]] * 3]

    def window(i):
        held = state[0].read_value()
        for k in range(2):
            accumulator.update(gradients((i + k) % 4), state[:2], state[2:], rule="adam", steps=2)
        del held

    assert growth(window, windows) < SLACK


@pytest.mark.parametrize("count", sizes(500, 10_000))
def test_many_accumulators_made_and_dropped(count):
    def use(_):
        accumulator = begun()
        accumulator.take()
        accumulator.apply(gradients(1))

    assert growth(use, count) < SLACK


def hold_a_long_window():
    size = 1_000_000
    batch = [tf.ones([size], tf.float16), Rows(tf.ones([1000, 100], tf.float16), np.arange(1000))]
    accumulator = Accumulator([[size], [2**40, 100]], tf.float16)
    before = bytes_in_use()
    for _ in range(50):
        accumulator.apply(batch)
    # The index has room for the window's rows and one more batch's, at 48 bytes each.
    index = 2 * 1000 * 48
    assert abs(bytes_in_use() - before - 4 * (size + 1000 * 100) - index) < SLACK


def test_a_window_holds_one_copy_however_long_it_is():
    # oneDNN, the default on some CPUs, puts large tensors in a pool that the count cannot see into.
    code = f"import {__name__} as module; module.hold_a_long_window()"
    run_python("-c", code, TF_ENABLE_ONEDNN_OPTS="0")
