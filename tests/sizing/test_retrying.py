"""A batch that runs out of memory, at any point, runs again and counts once."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.sizing.rigs import Trap, Trapped, assert_fit_alike, network, size_of, sizer_of, twins
from tests.split import coupled
from tests.split.comparing import assert_same_logs, plan_of, slow
from tests.support import assert_same_weights, mirrored, regression
from tf_accum.training.sizing import attempts
from tf_accum.training.sizing.decisions import Way

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers = keras.layers
X, Y = regression(48)
Exhausted = tf.errors.ResourceExhaustedError
POINTS = "forward", "loss", "metric", "backward", "window"


class Rig:
    """A model with a trap at each point of its step, and its plain twin."""

    def __init__(self, plan, mode="graph", **options):
        self.traps = {point: Trap() for point in POINTS}
        self.traps["forward"].most = np.inf if plan == "WholeBatch" else 4

        def at(point, ours):
            return self.traps[point] if ours else tf.identity

        def make(ours):
            norm = [layers.BatchNormalization(), coupled.Annealing()] * (plan != "OnePass")
            trapped = Trapped(at("forward", ours), at("backward", ours))
            return network(trapped, layers.Dropout(0.3), *norm)

        def error(trap, name):
            function = tf_accum.row_wise(lambda y, p: tf.reduce_mean((y - trap(p)) ** 2, -1))
            function.__name__ = name
            return function

        def compiling(ours):
            metrics = ["mae", error(at("metric", ours), "trapped")]
            return {"loss": error(at("loss", ours), "loss"), "metrics": metrics}

        self.pair = twins(make, None, mode, compiling=compiling, **options)
        self.pair[0].optimizer.register_hook(self.pair[0].weights[0], self.traps["window"])


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["WholeBatch", "OnePass", "TwoPasses"])
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_failure_at_each_point(plan, mode):
    rig = Rig(plan, mode)
    ours, plain = rig.pair
    assert_fit_alike(rig.pair, X, Y, batch_size=16)
    assert plan_of(ours) == plan
    decisions = sizer_of(ours).decisions
    stored, size = decisions.export(), size_of(ours) or 16
    for point, trap in rig.traps.items():
        passes = len(trap.seen)
        assert_same_logs(*(model.train_on_batch(X[:16], Y[:16]) for model in rig.pair), 1e-4)
        passes = len(trap.seen) - passes
        for turn in {0, passes - 1}:
            before = trap.failures
            # In the second batch, so that the metrics already hold something.
            arm = lambda trap=trap, turn=turn: trap.fail_after(turn)  # noqa: E731
            assert_fit_alike(rig.pair, X, Y, batch_size=16, between=arm, tolerance=1e-4)
            assert (trap.failures - before, size_of(ours)) == (1, size // 2), (point, turn)
            decisions.load(stored, 1 << 60)
    assert f"{size} rows ran out of memory" in tf_accum.explain(ours)
    assert ours.optimizer.iterations.numpy() == plain.optimizer.iterations.numpy()


@pytest.mark.parametrize("component", ["NativeAccumulator", slow("PortableAccumulator")])
def test_a_window_of_batches_counts_each_once(component):
    trap = Trap(8)
    options = {"steps": 3, "micro_batch_size": "auto", "component": component}
    ours, plain = twins(lambda own: network(Trapped(None, trap if own else None)), **options)
    ours.train_on_batch(X[:16], Y[:16])
    trap.fail_after(1)
    ours.train_on_batch(X[16:32], Y[16:32])
    assert (ours.optimizer.num_accumulated(), size_of(ours)) == (2, 4)
    ours.train_on_batch(X[32:], Y[32:])
    plain.train_on_batch(X, Y)
    assert_same_weights(ours, plain)


@pytest.mark.slow
def test_a_model_on_another_device_whose_own_xla_function_reads_the_size():
    """XLA can read no variable of another device, such as the host's beside a GPU."""
    with tf.device("CPU:1"):
        model, _ = twins(lambda ours: network(Trapped(Trap(4) if ours else None)))
        model.train_on_batch(X[:8], Y[:8])
        attempts, decision = sizer_of(model).attempts, sizer_of(model).latest[1]
        read = tf.function(attempts.read_size, jit_compile=True)
        for size in (4, 2):
            smaller = dataclasses.replace(decision, way=Way(size))
            assert attempts.run(smaller, lambda _: read()) == attempts.read_size() == size
        tf.function(lambda: attempts.journal.mark_update() and None, jit_compile=True)()


def test_evaluate_and_predict_halve_until_it_fits(caplog):
    trap = Trap()
    pair = twins(lambda ours: network(Trapped(trap if ours else None)))
    for most in (np.inf, 5):
        trap.most = most
        assert_same_logs(*(model.evaluate(X, Y, batch_size=24, verbose=0) for model in pair))
        predicted = (model.predict(X, batch_size=24, verbose=0) for model in pair)
        np.testing.assert_allclose(*predicted, atol=1e-6)
    assert size_of(pair[0], "Evaluation") == size_of(pair[0], "Prediction") == 3
    assert caplog.messages[-1].endswith("in micro-batches of 3: 6 rows ran out of memory.")
    trap.most = 0
    with pytest.raises(Exhausted, match="one row's activations ran out of memory"):
        pair[0].predict(X, batch_size=24, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mse", coupled.info_nce])
def test_replicas_run_again_together(loss):
    trap, pair = Trap(), []
    for ours in (True, False):
        with mirrored().scope():
            keras.utils.set_random_seed(0)
            norm = [layers.BatchNormalization(synchronized=True)] * (loss != "mse")
            pair.append(network(Trapped(None, trap if ours else None), *norm))
            pair[-1].compile(keras.optimizers.SGD(0.1, weight_decay=0.5), loss, metrics=["mae"])
    tf_accum.accumulate(pair[0])
    assert_fit_alike(pair, X, Y, batch_size=16, between=lambda: trap.fail_after(1))
    assert (trap.failures, size_of(pair[0])) == (1, 4)


class Sharpness(keras.Sequential):
    """Moves its weights before the update, and runs again after it."""

    def train_step(self, data):
        weights = self.trainable_weights

        def gradients():
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0], training=True))
            return loss, tape.gradient(loss, weights)

        _, first = gradients()
        for weight, grad in zip(weights, first, strict=True):
            weight.assign_add(0.1 * grad)
        _, second = gradients()
        self.optimizer.apply(second, weights)
        return {"loss": gradients()[0]}


@pytest.mark.slow
@pytest.mark.parametrize("turn", [1, 2])
def test_an_own_step_that_has_moved_weights(turn):
    trap = Trap()
    pair = twins(
        lambda ours: network(Trapped(trap if ours else None), kind=Sharpness),
        compiling=lambda _: {},
    )
    assert_fit_alike(pair, X, Y, batch_size=16, between=lambda: trap.fail_after(turn))
    assert trap.failures == 1


def gan(trap):
    def make(ours):
        generator = network(Trapped(None, trap if ours else None), shape=[2])
        return coupled.Gan(generator, network(layers.Dense(1), shape=[2]))

    return twins(make, compiling=lambda _: {})


@pytest.mark.slow
def test_a_gan_whose_critic_has_already_stepped():
    trap = Trap()
    assert_fit_alike(gan(trap), Y, Y, batch_size=16, between=lambda: trap.fail_after(0))
    assert trap.failures == 1


@pytest.mark.slow
def test_a_step_that_writes_too_much_is_not_run_twice(monkeypatch):
    monkeypatch.setattr(attempts, "_JOURNAL_SHARE", 0)
    model, _ = gan(trap := Trap())
    model.train_on_batch(Y, Y)
    trap.fail_after(0)
    with pytest.raises(Exhausted, match="cannot run again: it writes too many variables"):
        model.train_on_batch(Y, Y)


def test_an_update_that_fails_is_not_made_twice():
    trap = Trap()

    class Hungry(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(trap(gradient), variable, learning_rate)

    model, _ = twins(lambda _: network(), optimizer=Hungry)
    trap.fail_after(2)
    with pytest.raises(Exhausted, match=r"its update had begun.* the optimizer 12 B"):
        model.train_on_batch(X, Y)
    assert len(trap.seen) <= len(model.weights)


@pytest.mark.slow
@pytest.mark.parametrize("component", ["TwoPasses", "PortableAccumulator"])
def test_being_able_to_undo_keeps_no_weights_and_no_window(component):
    trap = Trap(4)
    model, _ = twins(lambda _: network(Trapped(trap), layers.Dropout(0.1)), component=component)
    model.train_on_batch(X, Y)
    journal = sizer_of(model).attempts.journal
    small = [*model.metrics_variables, model.layers[2].seed_generator.state]
    assert set(journal._early) == {
        x.handle.ref() for x in [journal._updates, *(x.value for x in small)]
    }
    assert not journal._late


class Failing(Trap):
    """Raises what a GPU would, under another class than ResourceExhaustedError."""

    def __init__(self, error):
        super().__init__(most=8)
        self._error = error

    def passes(self, shape):
        try:
            super().passes(shape)
        except MemoryError:
            raise self._error from None


@pytest.mark.parametrize(
    ("kind", "message", "is_retried"),
    [
        ("Internal", "Failed copying input tensor: Dst tensor is not initialized.", True),
        slow("Internal", "Failed to call DoRnnBackward with model config: [rnn_mode]", True),
        slow("Unknown", "Autotuning failed for HLO: RESOURCE_EXHAUSTED: Out of memory", True),
        slow("NotFound", "No algorithm worked! Failed to allocate requested memory of 9", True),
        ("Internal", "CUDA_ERROR_ILLEGAL_ADDRESS", False),
        slow("Unknown", "Autotuning failed for HLO: no config compiles", False),
        slow("InvalidArgument", "Dst tensor is not initialized.", False),
    ],
)
def test_running_out_under_another_error_class_and_nothing_else(kind, message, is_retried):
    trap = Failing(getattr(tf.errors, f"{kind}Error")(None, None, message))
    pair = twins(lambda ours: network(Trapped(trap if ours else None)), mode="eager")
    if is_retried:
        assert_fit_alike(pair, X, Y, batch_size=16)
    else:
        with pytest.raises(tf.errors.OpError, match=message):
            pair[0].train_on_batch(X[:16], Y[:16])
    assert (trap.failures, trap.seen[-1]) == (1, 8 if is_retried else 16)
