"""One meaning of a window, whichever component holds it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.forks import run_forked
from tests.support import dense, slices
from tf_accum.internals.graphs import ShardedVariable

pytestmark = pytest.mark.usefixtures("on_each_device")
Invalid = tf.errors.InvalidArgumentError


def make(component=None, **options):
    variables = [
        tf.Variable(tf.zeros([2]), name="bias"),
        tf.Variable(tf.zeros([5, 2]), name="table"),
    ]
    return tf_accum.GradientAccumulator(variables, component=component, **options)


def good():
    return [tf.constant([1.0, 2.0]), slices([3], [[4.0, 5.0]])]


def assert_holds_only_good(accumulator):
    assert int(accumulator.num_accumulated()) == 1
    bias, table = accumulator.take_grads()
    assert bias.numpy().tolist() == [1, 2]
    assert dense(table).tolist() == [[0, 0], [0, 0], [0, 0], [4, 5], [0, 0]]


@pytest.mark.parametrize(
    ("last", "options", "error", "message"),
    [
        (tf.zeros([5, 1]), {}, Invalid, r"Gradient 1 \(table\) has shape \[5, 1\].*\[5, 2\]"),
        (tf.zeros([]), {}, Invalid, r"Gradient 1 \(table\) has shape \[\]"),
        (tf.zeros([5, 2], tf.float64), {}, Invalid, r"\(table\) has dtype float64.*float32"),
        (slices([-1], [[1, 1]]), {}, Invalid, r"\(table\).*-1.*\[0, 5\)"),
        (slices([0, 5], [[1, 1]] * 2), {}, Invalid, r"\(table\).*5.*\[0, 5\)"),
        (slices([0, 1], [[1, 1]]), {}, Invalid, r"\(table\).*for each index"),
        (slices([0], [[1, 1, 1]]), {}, Invalid, r"\(table\) has values of shape \[1, 3\]"),
        (slices([0], [[1, 1]], [6, 2]), {}, Invalid, r"\(table\) has dense_shape \[6, 2\]"),
        (slices([[0]], [[1, 1]]), {}, Invalid, "indices"),
        ("text", {}, TypeError, r"Gradient 1 \(table\) must be a float32 tensor"),
        (None, {"weight": -1}, Invalid, "weight must be finite and not negative.*-1"),
        (None, {"weight": np.nan}, Invalid, "weight must be finite.*nan"),
        (None, {"weight": tf.constant(np.inf)}, Invalid, "weight must be finite.*inf"),
        (None, {"weight": [1, 2]}, Invalid, "weight must be a scalar"),
        (None, {"weight": "1"}, TypeError, "weight must be a number"),
        (None, {"local_step": []}, Invalid, "local_step must be a scalar"),
        (None, {"local_step": 0.5}, TypeError, "local_step must be an integer"),
        (None, {"local_step": 2**70}, ValueError, "local_step must fit in 64 bits"),
    ],
)
def test_a_bad_micro_batch_is_named_and_leaves_the_window(component, last, options, error, message):
    accumulator = make(component)
    accumulator.apply_grads(good())
    with pytest.raises(error, match=message):
        accumulator.apply_grads([tf.ones([2]), last], **options)
    assert_holds_only_good(accumulator)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.apply_grads([None]), ValueError, "1 gradients for 2 variables"),
        (lambda a: a.apply_grads(tf.ones([2])), TypeError, "grads must be a list"),
        (lambda a: a.take_grads(0), Invalid, "num_required must be at least 1"),
        (lambda a: a.take_grads([1, 2]), Invalid, "num_required must be a scalar"),
        (lambda a: a.take_grads(timeout=-1), Invalid, "timeout must be 0 or more"),
        (lambda a: a.take_grads(timeout=np.nan), Invalid, "timeout must be 0 or more"),
        (lambda a: a.take_grads(2, timeout=0), tf.errors.DeadlineExceededError, "timed out"),
        (lambda a: a.set_global_step([]), Invalid, "new_global_step must be a scalar"),
        (lambda a: a.set_global_step([1, 2]), Invalid, "new_global_step must be a scalar"),
    ],
)
def test_a_bad_call_leaves_the_window(component, call, error, message):
    accumulator = make(component)
    accumulator.apply_grads(good())
    with pytest.raises(error, match=message):
        call(accumulator)
    assert_holds_only_good(accumulator)


@pytest.mark.parametrize("shape", [None, [None]])
def test_bad_input_that_only_a_running_graph_shows(component, shape):
    accumulator = make(component)
    accumulator.apply_grads(good())
    specs = [tf.TensorSpec(shape), tf.TensorSpec([None], tf.int32), tf.TensorSpec([])]

    @tf.function(input_signature=specs)
    def apply(bias, rows, weight):
        accumulator.apply_grads([bias, tf.IndexedSlices(tf.ones([1, 2]), rows)], weight=weight)

    for arguments, message in [
        (([1.0], [0], 1), "bias"),
        (([[1.0, 1.0]] if shape is None else [], [0], 1), "bias"),
        (([1.0, 1.0], [9], 1), "table"),
        (([1.0, 1.0], [0, 1], 1), "table"),
        (([1.0, 1.0], [0], -1), "weight"),
    ]:
        with pytest.raises(Invalid, match=message):
            apply(*arguments)
    assert_holds_only_good(accumulator)


@pytest.mark.parametrize(
    ("variables", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        (tf.Variable([1.0]), {}, TypeError, "must be a list"),
        ([1.0], {}, TypeError, r"variables\[0\] must be a variable"),
        ([tf.Variable(1)], {}, TypeError, "is int32"),
        ([tf.Variable(1.0)], {"reduction": "max"}, ValueError, "reduction"),
        ([tf.Variable(1.0)], {"component": "No"}, tf.errors.NotFoundError, "NativeAccumulator"),
    ],
)
def test_bad_construction(variables, options, error, message):
    with pytest.raises(error, match=message):
        tf_accum.GradientAccumulator(variables, **options)


@pytest.mark.parametrize(
    ("dtype", "value", "count"), [("float16", 300, 256), ("bfloat16", 1, 1024)]
)
def test_halves_are_summed_in_float32(component, dtype, value, count):
    variable = keras.Variable(np.zeros(2), dtype=dtype)
    accumulator = tf_accum.GradientAccumulator([variable], component=component)

    @tf.function
    def run():
        for _ in tf.range(count):
            accumulator.apply_grads([tf.constant(value, dtype, [2])])
        return accumulator.take_grads(count)[0]

    assert dense(run()).tolist() == [value, value]


def test_a_result_never_changes_under_its_holder(component):
    accumulator, results = make(component), []
    for value in (1.0, 2.0, 3.0):
        accumulator.apply_grads([tf.fill([2], value), None])
        results.append(accumulator.take_grads()[0])
    assert [result.numpy()[0] for result in results] == [1, 2, 3]


def test_a_graph_keeps_forms_and_shapes(component):
    accumulator = make(component)

    @tf.function
    def run():
        accumulator.apply_grads([None, slices([4, 1, 4], [[1, 1], [2, 2], [3, 3]])], weight=2)
        bias, table = accumulator.take_grads()
        assert bias is None
        assert table.values.shape.as_list() == [None, 2]
        return table

    assert run().indices.numpy().tolist() == [1, 4]
    assert run().values.numpy().tolist() == [[2, 2], [4, 4]]
    accumulator.apply_grads(good())
    with pytest.raises(tf.errors.OpError, match="Trace the take again"):
        run()
    assert int(accumulator.num_accumulated()) == 2


def test_a_take_traced_first_gives_dense_gradients(component):
    accumulator = make(component)
    take = tf.function(accumulator.take_grads).get_concrete_function()
    accumulator.apply_grads(good())
    assert take()[1].numpy()[3].tolist() == [4, 5]


def test_close(component):
    accumulator = make(component)
    accumulator.apply_grads(good())
    accumulator.close()
    with pytest.raises(tf.errors.CancelledError, match="closed"):
        accumulator.apply_grads(good())
    assert accumulator.take_grads(5)[0].numpy().tolist() == [1, 2]
    with pytest.raises(tf.errors.OutOfRangeError, match="closed and empty"):
        accumulator.take_grads()


def test_threads_lose_nothing(component):
    accumulator, totals = make(component, reduction="sum"), []

    def apply(_):
        for _ in range(40):
            accumulator.apply_grads(good())

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(apply, i) for i in range(4)]
        while not all(job.done() for job in jobs) or int(accumulator.num_accumulated()):
            if int(accumulator.num_accumulated()):
                bias, table = accumulator.take_grads()
                assert 4 * bias[0] == table.values[0, 0]
                totals.append(float(bias[0]))
    assert sum(totals) == 160


def test_a_native_take_waits():
    accumulator = make()
    timer = threading.Timer(0.2, lambda: accumulator.apply_grads(good()))
    timer.start()
    assert accumulator.take_grads(timeout=60)[0].numpy().tolist() == [1, 2]
    with pytest.raises(tf.errors.DeadlineExceededError):
        accumulator.take_grads(timeout=0.05)


def test_the_portable_component_refuses_to_wait():
    with pytest.raises(tf.errors.UnimplementedError, match="PortableAccumulator cannot wait"):
        make("PortableAccumulator").take_grads()


def test_a_dropped_accumulator_is_freed_at_once():
    accumulator = make()
    accumulator.apply_grads(good())
    resource = weakref.ref(accumulator._window.window().resource)
    gc.disable()
    try:
        del accumulator
        assert resource() is None
    finally:
        gc.enable()


def test_ctrl_c_ends_a_blocking_take():
    script = """
import os, signal, threading, tensorflow as tf, tf_accum
signal.signal(signal.SIGINT, signal.default_int_handler)
accumulator = tf_accum.ConditionalAccumulator(tf.float32)
accumulator.apply_grad(1.0)
threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    accumulator.take_grad(2)
except KeyboardInterrupt:
    accumulator.apply_grad(3.0)
    print(float(accumulator.take_grad(2, timeout=5)))
"""
    assert run_forked("-c", script).strip() == "2.0"


def test_a_variable_that_is_listed_twice_is_refused():
    tied = tf.Variable(0.0, name="tied")
    with pytest.raises(ValueError, match="tied is listed twice, at 0 and at 2"):
        tf_accum.GradientAccumulator([tied, tf.Variable(0.0), tied])


def test_a_partitioned_variable_is_refused():
    parts = ShardedVariable([tf.Variable([0.0]), tf.Variable([0.0])])
    with pytest.raises(TypeError, match="without a variable_partitioner"):
        tf_accum.GradientAccumulator([parts])
