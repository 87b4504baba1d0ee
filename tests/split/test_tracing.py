"""The traces behind the plans leave nothing behind, and hide nothing that plain Keras knows."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.split.comparing import Gauge, assert_fits_alike, gauged, mlp, pair, plan_of, slow
from tests.support import assert_same_weights, regression

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers = keras.layers
X, Y = regression(22)


class Around(keras.Model):
    """Is built by its first batch."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.fn, self.body = fn, keras.Sequential([layers.Dense(4), Gauge(), layers.Dense(2)])
        for name, value in attributes.items():
            setattr(self, name, value)

    def call(self, x, training=False):
        return self.fn(self, self.body(x), training)


def check(make, loss="mse", mode="graph", **options):
    twins = pair(make, loss=loss() if isinstance(loss, type) else loss, mode=mode, **options)
    if isinstance(loss, type):
        twins[1].compile(keras.optimizers.SGD(0.1), loss())
    twins[1].run_eagerly = mode == "eager"
    return assert_fits_alike(twins, X, Y, batch_size=11)


def counting(model, x, _):
    model.state += 1
    return x / model.state


def averaging(model, x, _):
    model.state = model.state / 2 + tf.stop_gradient(tf.reduce_mean(x))
    return x - model.state


def listing(model, x, _):
    model.state["seen"].append(1)
    return x / len(model.state["seen"])


def flagging(model, x, training):
    first, model.state = training and not model.state, training or model.state
    return 3 * x if first else x


@pytest.mark.parametrize(
    ("fn", "state"),
    [
        (counting, int),
        slow(averaging, float),
        slow(flagging, bool),
        slow(listing, lambda: {"seen": []}),
    ],
)
def test_python_state_moves_once_for_each_eager_batch(fn, state):
    def make():
        model = Around(fn, state=state())
        if fn is averaging:  # Keras's own first call is symbolic.
            model.body.build([None, 3])
            model.built = True
        return model

    check(make, mode="eager")


class Warming(keras.losses.Loss):
    def __init__(self):
        super().__init__(name="warming")
        self.calls, self.ones = 0, None

    def call(self, y, predicted):
        self.calls += 1
        self.ones = tf.ones([2]) if self.ones is None else self.ones
        return self.ones * (y - predicted) ** 2 * min(1, self.calls / 5)


class Median(keras.Metric):
    def __init__(self):
        super().__init__(name="median")
        self.errors = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.errors.append(tf.abs(y_true - y_pred))

    def result(self):
        return np.median(np.concatenate(self.errors or [[0]]))


@pytest.mark.slow
def test_so_does_that_of_a_loss_or_a_metric():
    assert check(mlp, Warming, "eager").loss.calls == 4
    model = check(mlp, mode="eager", compiling=lambda: {"metrics": [Median()]})
    assert "cannot be traced as a whole" in tf_accum.explain(model)


@pytest.mark.slow
def test_a_window_leaves_python_state_alone():
    loss, model = Warming(), mlp()
    model.compile("sgd", loss, run_eagerly=True)
    tf_accum.accumulate(model, 2).fit(X, Y, 11, verbose=0)
    assert loss.calls == 2


@pytest.mark.slow
def test_a_draw_from_numpy_serves_the_whole_eager_batch():
    def make():
        return gauged(layers.Dense(2), layers.Lambda(lambda x: x * np.random.uniform(), (2,)))

    twins = pair(make, mode="eager")
    twins[1].run_eagerly = True
    assert_fits_alike(twins, X, Y, batch_size=11)


@pytest.mark.slow
def test_a_layer_is_built_with_the_batchs_rows():
    class Carrying(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight([2, 2])
            self.carried = self.add_weight(shape, "zeros", trainable=False)

        def call(self, x):
            x = x @ self.kernel + self.carried
            self.carried.assign(x / 10)
            return x

    check(lambda: Around(lambda model, x, _: model.last(x), last=Carrying()))


@dataclasses.dataclass
class Result:
    value: object


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("as_attribute", [False, True])
def test_a_tensor_that_leaves_a_call_in_an_object(as_attribute, mode):
    def leave(model, x, _):
        vars(model)["left"] = Result(x) if as_attribute else None
        return x if as_attribute else Result(x)

    class Unpacking(Around):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tf.reduce_mean(coupled.cox(y, (self.left or y_pred).value))

    def make():
        model = Unpacking(leave)
        model.body.build([None, 3])
        model.built = True
        return model

    assert ("gives out a Result" in tf_accum.explain(check(make, None, mode))) == (mode == "eager")


@pytest.mark.slow
def test_a_loss_knows_both_sizes_of_a_square_result():
    def loss(_, logits):
        return -tf.reduce_sum(tf.eye(logits.shape[0], logits.shape[1]) * logits, 1)

    check(lambda: Around(lambda _, x, __: tf.nn.log_softmax(x @ tf.transpose(x) / 2)), loss)


@pytest.mark.slow
def test_an_assertion_about_the_batch_is_made_on_the_batch():
    def loss(y, predicted):
        tf.debugging.assert_greater(tf.reduce_sum(tf.ones_like(y)), 20.0)
        return (y - predicted) ** 2

    check(mlp, loss)


@pytest.mark.slow
def test_a_metric_that_ranks_the_rows():
    def make():
        return gauged(layers.Dense(1, "sigmoid"), layers.Reshape([]))

    twins = pair(make, compiling=lambda: {"metrics": [keras.metrics.Recall(top_k=2, name="r")]})
    model = assert_fits_alike(twins, X, np.float32(Y[:, 0] > 0), batch_size=11)
    assert "held where the metric 'r' uses TopKV2" in tf_accum.explain(model)


def slopes(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    return tape.batch_jacobian(y, x)


def slopes_of_weights(model, x):
    with tf.GradientTape() as tape:
        y = model(x)
    return tape.jacobian(y, model.weights[0].value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn", [slopes, slopes_of_weights, lambda m, x: tf.vectorized_map(m, tf.stack([x, 2 * x]))]
)
def test_a_step_that_vectorizes(fn):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(fn(self, data[0]) ** 2) + tf.reduce_mean(self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    twins = pair(lambda: Own([keras.Input([3]), layers.Dense(5, "tanh"), layers.Dense(2)]))
    # The second term's gradient for the last kernel needs no read of it, and TensorFlow's optimized
    # graph then lets plain Keras update that kernel before the backward pass has read it.
    twins[1].run_eagerly = True
    for model in twins:
        model.train_on_batch(tf.constant(X[:11]), Y[:11])
    assert_same_weights(*twins)


def test_ops_with_several_outputs_still_return_lists():
    def swapped(model, x, training):
        halves = tf.split(x, 2, 1)
        halves.reverse()
        return tf.concat(halves, 1)

    model = assert_fits_alike(pair(lambda: Around(swapped)), X, Y, batch_size=11)
    assert plan_of(model) == "OnePass"


def test_a_layers_keyword_arguments_may_have_any_name():
    class Named(layers.Layer):
        def call(self, x, name, owner, fn, original):
            return x

    def make():
        named = tf_accum.micro_batched(Named(), 4)
        return Around(lambda _, x, __: named(x, name=0, owner=0, fn=0, original=0), named=named)

    assert plan_of(assert_fits_alike(pair(make), X, Y, batch_size=11)) == "OnePass"
