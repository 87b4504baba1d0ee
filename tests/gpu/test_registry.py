"""The portable window's ops have GPU kernels. tests/split/test_gpu_kernels.py has whole steps."""

import pytest
import tensorflow as tf

import tf_accum
from tests.gpu.kernels import graphs_that_run, needs_the_registry, without_gpu_kernel

pytestmark = needs_the_registry


def test_a_missing_kernel_is_found_by_its_dtypes_in_a_branch_of_a_loop():
    flags = tf.Variable([False])

    def mark(row):
        flags.scatter_update(tf.IndexedSlices([True], [row]))
        return True

    @tf.function(autograph=False)
    def run(row):
        tf.while_loop(lambda _: tf.cond(flags[0], lambda: False, lambda: mark(row)), tf.abs, [0])

    for dtype, expected in ((tf.int32, []), (tf.int64, ["ResourceScatterUpdate(bool, int64)"])):
        with graphs_that_run() as graphs:
            run(tf.constant(0, dtype))
        assert list(without_gpu_kernel(graphs)) == expected


@pytest.mark.parametrize("index", [tf.int32, tf.int64])
def test_the_portable_window(index):
    dtypes = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
    tables = [tf.Variable(tf.zeros([3, 2], dtype)) for dtype in dtypes]
    accumulator = tf_accum.GradientAccumulator(tables, component="PortableAccumulator")

    @tf.function(autograph=False)
    def step(rows, weight):
        grads = [tf.IndexedSlices(tf.gather(table, rows), rows) for table in tables]
        accumulator.apply_grads(grads, weight=weight)
        return accumulator.take_grads()

    traced = step.get_concrete_function(tf.TensorSpec([None], index), tf.TensorSpec([]))
    assert not without_gpu_kernel([traced.graph])
