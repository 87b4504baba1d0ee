import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, dense, fit, mlp, regression, slices

optimizers = keras.optimizers
wraps = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])


def make(**options):
    variable = tf.Variable([0.0, 0.0], name="kernel")
    return variable, tf_accum.GradientAccumulator([variable], **options)


@wraps
def test_tensor_hooks_chain_in_order_and_come_off(wrap, component):
    variable, accumulator = make(component=component)
    accumulator.register_hook(variable, lambda g: g + 1)
    gone = accumulator.register_hook(variable, lambda g: g * 100)
    accumulator.register_hook(variable, lambda g: None)
    accumulator.register_hook(variable, lambda g: tf.debugging.assert_positive(g))
    accumulator.register_hook(variable, lambda g: 2 * g if g[0] > 0 else g)
    gone.remove()
    gone.remove()
    apply = wrap(accumulator.apply_grads)
    apply([tf.constant([1.0, 2.0])])
    apply([None])
    assert accumulator.take_grads()[0].numpy().tolist() == [2, 3]


@wraps
@pytest.mark.parametrize(
    "result", [tf.zeros([3]), tf.zeros([2], tf.float64), slices([0], [[1.0]]), object()]
)
def test_a_bad_result_names_the_hook_and_the_variable(wrap, result):
    def faulty(grad):
        return result

    variable, accumulator = make()
    accumulator.register_hook(variable, faulty)
    with pytest.raises((ValueError, TypeError), match=r"faulty on kernel"):
        wrap(accumulator.apply_grads)([tf.ones([2])])
    assert int(accumulator.num_accumulated()) == 0


def test_a_shape_that_only_a_running_graph_shows():
    variable, accumulator = make()
    accumulator.register_hook(variable, lambda g: g[g > 0])
    apply = tf.function(accumulator.apply_grads)
    apply([tf.ones([2])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="<lambda> on kernel"):
        apply([tf.constant([1.0, -1.0])])


def test_bad_registrations():
    variable, accumulator = make()
    with pytest.raises(ValueError, match="Unknown variable other"):
        accumulator.register_hook(tf.Variable(0.0, name="other"), abs)
    with pytest.raises(TypeError, match="callable"):
        accumulator.register_hook(variable, 2)
    with pytest.raises(TypeError, match="on a variable"):
        accumulator.register_hook("kernel", abs)


@wraps
def test_hooks_see_unscaled_gradients_and_cannot_hide_an_overflow(wrap):
    variable, scaler = tf.Variable([0.0]), optimizers.LossScaleOptimizer(optimizers.SGD(1.0), 64.0)
    optimizer = tf_accum.AccumulatingOptimizer(scaler, 1)
    optimizer.register_hook(variable, lambda g: tf.minimum(g, 3.0))
    apply = wrap(lambda g: optimizer.apply([optimizer.scale_loss(g)], [variable]))
    for value in (2.0, 5.0, np.inf):
        apply(tf.constant([value]))
    assert (variable.numpy()[0], float(scaler.dynamic_scale.numpy())) == (-5, 32)


def test_a_change_after_a_users_trace_raises_until_the_function_is_gone():
    variable, accumulator = make()
    handle = accumulator.register_hook(variable, tf.negative)

    @tf.function
    def step():
        accumulator.apply_grads([tf.ones([2])])

    step()
    for change in (handle.remove, lambda: accumulator.register_update_hook(print)):
        with pytest.raises(RuntimeError, match="'step' has already been traced"):
            change()
    del step
    handle.remove()
    accumulator.apply_grads([tf.ones([2])])
    assert accumulator.take_grads()[0].numpy().tolist() == [0, 0]


def test_a_change_does_not_depend_on_the_collector():
    variable, accumulator = make()
    gc.disable()
    try:
        tf.function(lambda: accumulator.apply_grads([tf.ones([2])]))()
        with pytest.raises(Exception, match="division by zero"):
            tf.function(lambda: [accumulator.apply_grads([tf.ones([2])]), 1 / 0])()
        accumulator.register_hook(variable, tf.negative)
    finally:
        gc.enable()
    accumulator.apply_grads([tf.ones([2])])
    assert accumulator.take_grads()[0].numpy().tolist() == [0, 0]


def test_a_change_during_fit_takes_effect():
    model, data, kernels = mlp(), regression(8), []
    model.compile("sgd", "mse")
    optimizer, kernel = tf_accum.accumulate(model, 2).optimizer, model.layers[0].kernel
    handles = []

    def toggle(epoch, logs):
        kernels.append(dense(kernel))
        if handles:
            handles.pop().remove()
        else:
            handles.append(optimizer.register_hook(kernel, tf.zeros_like))

    fit(model, data, 4, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=toggle)])
    assert np.array_equal(kernels[0], kernels[1])
    assert not np.array_equal(kernels[1], kernels[2])


@wraps
def test_void_hooks_on_an_accumulator(wrap):
    (_, accumulator), events = make(), []
    accumulator.register_micro_batch_hook(lambda: events.append("added"))
    accumulator.register_update_hook(lambda: events.append("taken"))
    apply, take = wrap(accumulator.apply_grads), wrap(accumulator.take_grads)
    for step in (0, -1, 0):
        apply([tf.ones([2])], local_step=tf.constant(step))
    take()
    assert events == ["added", "added", "taken"]


@pytest.mark.parametrize("component", ["FusedSgd", "GenericUpdate"])
def test_void_hooks_in_fit_see_the_update(component):
    model, events = mlp(), []
    model.compile("sgd", "mse")
    optimizer = tf_accum.accumulate(model, 2, component=component).optimizer
    optimizer.register_update_hook(lambda: events.append(int(optimizer.iterations.numpy())))
    optimizer.register_update_hook(lambda: events.append("!"))
    optimizer.register_micro_batch_hook(lambda: events.append("m"))
    optimizer.register_micro_batch_hook(lambda: events.append("never")).remove()
    fit(model, regression(20), 4)
    assert events == ["m", 1, "!", "m", "m", 2, "!", "m", "m", 3, "!"]


def test_void_hooks_in_fit_are_outside_xla():
    model, updates, events = mlp(), tf.Variable(0), []
    model.compile("sgd", "mse", jit_compile=True)
    optimizer = tf_accum.accumulate(model, 2).optimizer
    optimizer.register_update_hook(lambda: updates.assign_add(1))
    optimizer.register_update_hook(lambda: events.append("Python"))
    fit(model, regression(16), 4)
    assert int(updates) == len(events) == 2


def test_void_hooks_under_xla_are_traced_or_refused():
    variable, updates = tf.Variable(0.0), tf.Variable(0)
    optimizer = tf_accum.AccumulatingOptimizer("sgd", 2)

    def train():
        step = tf.function(lambda: optimizer.apply([1.0], [variable]), jit_compile=True)
        for _ in range(4):
            step()

    optimizer.register_update_hook(lambda: updates.assign_add(1))
    train()
    assert int(updates) == 2
    optimizer.register_update_hook(lambda: print("Python"))
    with pytest.raises(RuntimeError, match="XLA cannot call Python"):
        train()


def test_without_hooks_the_graph_has_one_op_of_work():
    variable, accumulator = make()
    accumulator.register_hook(variable, tf.negative).remove()
    traced = tf.function(accumulator.apply_grads).get_concrete_function([tf.TensorSpec([2])])
    types = {op.type for op in traced.graph.get_operations()}
    assert types - {"Placeholder", "Const", "NoOp", "Identity"} == {"TfAccum>AccumulatorApply"}


@wraps
def test_norm_clipping_adds_repeated_rows_first(wrap):
    clip = wrap(tf_accum.clip_by_norm_hook(1.0))
    assert_same_weights([dense(clip(tf.constant([3.0, 4.0])))], [[0.6, 0.8]])
    assert_same_weights([dense(clip(tf.constant([3e19, 4e19])))], [[0.6, 0.8]])
    assert_same_weights([dense(clip(tf.constant([0.0, 0.5])))], [[0, 0.5]])
    assert_same_weights([dense(clip(slices([0, 1, 0], [1, 4, 2], [2])))], [[0.6, 0.8]])
    with pytest.raises(ValueError, match="max_norm"):
        tf_accum.clip_by_norm_hook(0)


@pytest.mark.parametrize("unit_axis", [0, -1])
@pytest.mark.parametrize("sparse", [False, True])
def test_adaptive_clipping(unit_axis, sparse):
    weights = np.array([[3, 0], [4, 0], [1, 0]], "float32")
    grad = np.array([[0.01, 0], [0, 0], [6, 8]], "float32")
    given = slices([2, 0, 2], [[3, 4], [0.01, 0], [3, 4]], [3, 2]) if sparse else tf.constant(grad)
    clipped = tf_accum.adaptive_clip_hook(keras.Variable(weights), 0.1, unit_axis=unit_axis)(given)
    axis = 1 if unit_axis == 0 else 0
    limit = 0.1 * np.maximum(np.linalg.norm(weights, axis=axis, keepdims=True), 1e-3)
    norm = np.linalg.norm(grad, axis=axis, keepdims=True)
    assert isinstance(clipped, tf.IndexedSlices) == sparse
    np.testing.assert_allclose(dense(clipped), grad * limit / np.maximum(norm, limit), rtol=1e-5)


def test_a_hook_sees_the_gradient_of_a_summed_loss():
    model, (x, y), seen = mlp(), regression(4), []
    model.compile("sgd", keras.losses.MeanSquaredError("sum"), run_eagerly=True)
    expected = np.sum(model(x) - y, axis=0)
    tf_accum.accumulate(model, 2).optimizer.register_hook(model.layers[1].bias, seen.append)
    model.train_on_batch(x, y)
    assert_same_weights(seen, [expected])


def test_adaptive_clipping_of_a_gradient_whose_square_overflows():
    clip = tf_accum.adaptive_clip_hook(keras.Variable([6.0, 8.0]), 0.1)
    assert_same_weights([dense(clip(tf.constant([3e19, 4e19])))], [[0.6, 0.8]])
