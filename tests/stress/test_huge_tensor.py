"""Tensors of more than 2**31 elements, where a 32-bit offset would wrap."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.harness import Accumulator, Rows

# An odd width, so that an offset that is wrong by a power of two meets another value.
WIDTH = 1021
ROWS = 2**31 // WIDTH + 100
BLOCK = 20_000

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(autouse=True)
def enough_memory():
    lines = Path("/proc/meminfo").read_text().splitlines()
    (kilobytes,) = [int(line.split()[1]) for line in lines if line.startswith("MemAvailable")]
    if kilobytes < 14e6:
        pytest.skip("Needs 14 GB of free memory.")


def assert_rows(tensor, usual, last):
    for begin in range(0, ROWS - 1, BLOCK):
        assert (tensor[begin : min(begin + BLOCK, ROWS - 1)].numpy() == usual).all(), begin
    assert (tensor[ROWS - 1].numpy() == last).all()


def test_a_huge_window():
    row = np.arange(WIDTH, dtype=np.float16)
    gradient = tf.constant(np.broadcast_to(row, [ROWS, WIDTH]))
    accumulator = Accumulator([[ROWS, WIDTH]], tf.float16)
    accumulator.apply([Rows(row[None], [ROWS - 1])])
    applied = accumulator.apply([gradient], weight=2.0, measure=True)
    assert applied.squared_norm == ROWS * np.sum(row.astype(np.float64) ** 2)
    del gradient
    accumulator.apply([Rows(row[None], [ROWS - 1])])
    assert_rows(accumulator.take().values[0], row / 2, row)


@pytest.mark.parametrize("decay, usual", [(False, 8), (True, 4)])
def test_a_huge_variable(decay, usual):
    # Raw ops, to be sure that there is never a second copy.
    variable = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[ROWS, WIDTH], shared_name="huge")
    try:
        tf.raw_ops.AssignVariableOp(resource=variable, value=tf.fill([ROWS, WIDTH], 8.0))
        row = np.arange(WIDTH, dtype=np.float32)
        Accumulator([[ROWS, WIDTH]]).update(
            [Rows(row[None], [ROWS - 1])],
            [variable],
            decay=[decay],
            hyperparameters=[0.0, 0.0, 0.0, 0.5, 0.0],
        )
        value = tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.float32)
        assert_rows(value, usual, usual - row)
    finally:
        tf.raw_ops.DestroyResourceOp(resource=variable)
