"""The measure on which the tests of memory rest."""

import pytest
import tensorflow as tf

from tests.peaks import peak_bytes

MIB = 1 << 20


@pytest.mark.slow
def test_a_peak_counts_what_is_alive_together_and_not_the_blocks_around_it():
    def tensor(mib):
        return tf.fill([mib * MIB // 4], 1.0)

    def two_and_then_one():
        together = tensor(4), tensor(5)
        del together
        tensor(8)

    # Every other one is freed, which leaves blocks that are too small to split.
    fence = [tensor(7) for _ in range(8)][::2]
    assert peak_bytes(two_and_then_one) == pytest.approx(9 * MIB, abs=1024)
    del fence
