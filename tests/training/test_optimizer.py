import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_same_weights, dense, fit, mirrored, mlp, regression, slices
from tf_accum import AccumulatingOptimizer, InexactWarning

optimizers = keras.optimizers


def descend(optimizer, grads, weights=None, wrap=lambda f: f):
    """The value after each micro-batch of a variable that starts at 0."""
    variable, values = tf.Variable(0.0), []
    apply = wrap(lambda g, w: optimizer.apply_gradients([(g, variable)], weight=w) is None)
    for grad, weight in zip(grads, weights or [1] * len(grads), strict=True):
        apply(tf.constant(float(grad)), tf.constant(weight))
        values.append(float(variable))
    return values


@pytest.mark.parametrize("component", ["FusedSgd", "GenericUpdate"])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": 2}, [0, -4, -4, -7, -7]),
        ({"steps": 2, "reduction": "sum"}, [0, -16, -16, -22, -22]),
        ({"weight_per_update": 5}, [0, 0, -4, -4, -4]),
        ({"steps": 2, "weight_per_update": 3}, [0, -4, -4, -7, -13]),
        ({"steps": lambda n: 1 if n < 1 else 2}, [-1, -1, -5.75, -5.75, -10.75]),
        ({"steps": lambda n: [1, 2, 2, 2][n]}, [-1, -1, -5.75, -5.75, -10.75]),
    ],
)
def test_when_a_window_is_full(component, wrap, options, expected):
    optimizer = AccumulatingOptimizer(optimizers.SGD(1.0), component=component, **options)
    assert descend(optimizer, [1, 5, 4, 2, 6], [1, 3, 1, 1, 3], wrap) == pytest.approx(expected)


def test_a_function_for_steps_under_xla():
    def compiled(f):
        return tf.function(f, jit_compile=True)

    doubling = AccumulatingOptimizer(optimizers.SGD(1.0), lambda n: 2**n)
    assert descend(doubling, [1] * 4, wrap=compiled) == [-1, -1, -2, -2]
    with pytest.raises(TypeError, match="Under XLA, steps"):
        descend(AccumulatingOptimizer("sgd", lambda n: {0: 1}[int(n)]), [1], wrap=compiled)


@pytest.mark.parametrize("component", ["FusedSgd", "GenericUpdate", "PortableAccumulator"])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_flush(component, wrap):
    variable = tf.Variable(0.0)
    optimizer = AccumulatingOptimizer(optimizers.SGD(1.0, momentum=0.5), 9, component=component)
    optimizer.flush()
    optimizer.build([variable])
    flush = wrap(optimizer.flush)
    flush()
    optimizer.apply([2.0], weight=1)
    optimizer.apply([6.0], weight=3)
    flush()
    flush()
    assert (float(variable), int(optimizer.iterations.numpy())) == (-5, 1)


def test_sparse_gradients_reach_the_optimizer_sparse(component):
    seen = []

    class Spy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen.append(gradient)

    optimizer, table = (
        AccumulatingOptimizer(Spy(), 2, component=component),
        tf.Variable(tf.ones([9])),
    )
    optimizer.apply([slices([7, 2], [1, 1])], [table])
    optimizer.apply([slices([7], [1])], [table])
    assert (seen[0].indices.numpy().tolist(), seen[0].values.numpy().tolist()) == ([2, 7], [0.5, 1])


def test_bfloat16_variables(component):
    variable = keras.Variable(np.zeros(2), dtype="bfloat16")
    optimizer = AccumulatingOptimizer(optimizers.SGD(1.0), 1024, component=component)
    optimizer.build([variable])

    @tf.function
    def run():
        for _ in tf.range(1024):
            optimizer.apply([tf.ones([2], tf.bfloat16)])

    run()
    assert dense(variable).tolist() == [-1, -1]


def test_any_subset_in_any_order():
    a, b, stranger = (tf.Variable(0.0, name=name) for name in ("a", "b", "stranger"))
    optimizer = AccumulatingOptimizer(optimizers.SGD(1.0), 2)
    with pytest.raises(ValueError, match="does not know its variables"):
        optimizer.apply([1.0])
    optimizer.apply([2.0, 4.0], [a, b])
    for variables, message in (
        ([stranger], "Unknown variable stranger"),
        ([a, a], "a is given twice"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.apply([1.0] * len(variables), variables)
    optimizer.apply([6.0], trainable_variables=[b])
    assert (float(a), float(b)) == (-1, -5)


def test_settings_are_the_wrapped_optimizers():
    adam = optimizers.Adam(0.5)
    optimizer = AccumulatingOptimizer(optimizers.LossScaleOptimizer(adam), 2)
    optimizer.learning_rate, optimizer.beta_1 = 0.25, 0.5
    assert (float(adam.learning_rate.numpy()), adam.beta_1, optimizer.beta_2) == (0.25, 0.5, 0.999)
    assert optimizer.inner_optimizer is adam
    assert isinstance(optimizer, optimizers.Optimizer)
    with pytest.raises(AttributeError, match="steps is fixed"):
        optimizer.steps = 3


@pytest.mark.parametrize(
    ("optimizer", "options", "error", "message"),
    [
        ("sgd", {}, ValueError, "Give steps"),
        ("sgd", {"steps": 0}, ValueError, "steps must be at least 1"),
        ("sgd", {"steps": 2.5}, TypeError, "steps must be a whole number"),
        ("sgd", {"steps": True}, TypeError, "steps must be a whole number"),
        ("sgd", {"steps": lambda n: 0}, ValueError, r"steps\(0\) must be at least 1"),
        ("sgd", {"weight_per_update": np.nan}, ValueError, "weight_per_update"),
        (object(), {"steps": 2}, TypeError, "Keras 3 optimizer"),
        ("sgd", {"steps": 2, "noise_scale": "no"}, TypeError, "noise_scale must be True or False"),
        (AccumulatingOptimizer("sgd", 2), {"steps": 2}, ValueError, "already accumulates"),
    ],
)
def test_bad_construction(optimizer, options, error, message):
    with pytest.raises(error, match=message):
        AccumulatingOptimizer(optimizer, **options)


def test_fit_without_accumulate_is_not_silent():
    model = mlp()
    model.compile(AccumulatingOptimizer("sgd", 2), "mse")
    with pytest.warns(InexactWarning, match="tf_accum.accumulate"):
        fit(model, regression(12), 4)
    assert int(model.optimizer.iterations.numpy()) == 2


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_fit_without_accumulate_adds_up_the_replicas(run_eagerly):
    with mirrored().scope():
        model = mlp()
        model.compile(AccumulatingOptimizer("sgd", 2), "mse", run_eagerly=run_eagerly)
    reference = mlp()
    reference.compile("sgd", "mse")
    with pytest.warns(InexactWarning, match="tf_accum.accumulate"):
        fit(model, regression(16), 4)
    fit(reference, regression(16), 8)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("is_stock", [True, False])
def test_a_traced_step_without_a_weight_keeps_its_own_convention(is_stock):
    """Keras's step has divided by the replicas, and a step that takes its own mean has not."""

    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_mean((self(data[0]) - data[1]) ** 2))
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.weights), self.weights, strict=True)
            )
            return {"loss": loss}

    strategy, data, reference = mirrored(), regression(8), mlp()
    with strategy.scope():
        model = mlp() if is_stock else Own([keras.Input([3]), mlp()])
        model.compile(AccumulatingOptimizer("sgd", 1), "mse")
        model.optimizer.build(model.weights)
    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(data))
    with pytest.warns(InexactWarning):
        if is_stock:
            tf.function(lambda: strategy.run(model.train_step, (batch,)))()
        else:
            fit(model, data, 8)
    reference.compile("sgd", "mse")
    fit(reference, data, 8)
    assert_same_weights(model, reference)


@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_a_traced_loop_that_calls_as_keras_does_is_not_taken_for_fit():
    variable, optimizer = tf.Variable(0.0), AccumulatingOptimizer(optimizers.SGD(1.0), 1)

    @tf.function
    def step():
        optimizer.apply_gradients(zip([optimizer.scale_loss(2.0)], [variable], strict=True))

    step()
    assert float(variable) == -2


def test_a_loss_scaler_outside_is_not_silent():
    scaler = optimizers.LossScaleOptimizer(AccumulatingOptimizer("sgd", 2))
    with pytest.warns(InexactWarning, match="Put it inside"):
        scaler.apply([tf.constant(1.0)], [tf.Variable(0.0)])


def test_loss_scalers_on_both_sides_are_refused():
    inside = AccumulatingOptimizer(optimizers.LossScaleOptimizer(optimizers.SGD()), 2)
    with pytest.raises(RuntimeError, match="auto_scale_loss=False"):
        optimizers.LossScaleOptimizer(inside).apply([tf.constant(1.0)], [tf.Variable(0.0)])
