"""After `accumulate`, the model's optimizer still behaves as the one that was compiled."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import MODES, slow
from tests.support import assert_same_weights, fit, mirrored, mlp, regression

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
optimizers, DATA = keras.optimizers, regression(32)
SPLIT, WINDOWS = {"micro_batch_size": 3}, {"steps": 2}
TWO_PASSES = {**SPLIT, "component": "TwoPasses"}
both_ways = pytest.mark.parametrize("options", [SPLIT, WINDOWS], ids=["split", "windows"])


def signs(pairs):
    return [(tf.sign(grad), variable) for grad, variable in pairs]


class Signed(optimizers.SGD):
    def apply_gradients(self, grads_and_vars, boost=1.0):
        return super().apply_gradients([(g * boost, v) for g, v in signs(grads_and_vars)])


class SignedScaler(optimizers.LossScaleOptimizer):
    def apply(self, grads, trainable_variables=None):
        super().apply([self.scale_loss(tf.sign(grad)) for grad in grads], trainable_variables)


def sign_the_instance(optimizer):
    original = optimizer.apply_gradients
    optimizer.apply_gradients = lambda pairs: original(signs(pairs))
    return optimizer


def with_step(update):
    """Makes a model whose own step calls `update(optimizer, grads, variables, loss)`."""

    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                scaled = loss = self.compute_loss(data[0], data[1], self(data[0]))
                if isinstance(self.optimizer, optimizers.LossScaleOptimizer):
                    scaled = self.optimizer.scale_loss(loss)
            update(self.optimizer, tape.gradient(scaled, self.weights), self.weights, loss)
            return {"loss": loss}

    return lambda: Own([keras.Input([3]), mlp()])


def assert_alike(optimizer, options, make=mlp, mode="graph", then=None, strategy=None):
    """Trains on batches of 8. Returns our model."""
    with (strategy or tf.distribute.get_strategy()).scope():
        ours = make()
        ours.compile(optimizer(), "mse", **MODES[mode])
    plain = make()
    plain.compile(optimizer(), "mse")
    tf_accum.accumulate(ours, **options)
    for model, rows in ((ours, 8 // options.get("steps", 1)), (plain, 8)):
        if then:
            then(model.optimizer)
        fit(model, DATA, rows)
    assert_same_weights(ours, plain)
    assert ours.optimizer.iterations.numpy() == plain.optimizer.iterations.numpy()
    return ours


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        (SPLIT, "graph"),
        (WINDOWS, "eager"),
        slow(WINDOWS, "xla"),
        slow(TWO_PASSES, "graph"),
        slow({}, "graph"),
    ],
    ids=str,
)
def test_its_own_apply_gradients_gets_the_whole_gradient(options, mode):
    assert_alike(lambda: Signed(0.05), options, mode=mode)


@pytest.mark.slow
def test_on_replicas_it_gets_the_gradient_of_them_all():
    assert_alike(lambda: Signed(0.05), SPLIT, strategy=mirrored())


@both_ways
def test_a_method_that_is_set_on_the_instance_before_or_after(options):
    assert_alike(lambda: sign_the_instance(optimizers.SGD(0.05)), options, mode="eager")
    assert_alike(lambda: optimizers.SGD(0.05), options, then=sign_the_instance)


@pytest.mark.slow
@both_ways
def test_a_loss_scalers_own_apply(options):
    assert_alike(lambda: SignedScaler(optimizers.SGD(0.05)), options)


def test_an_update_that_a_scalers_own_apply_skips_calls_no_hook():
    class Own(optimizers.LossScaleOptimizer):
        def apply(self, grads, trainable_variables=None):
            super().apply(grads, trainable_variables)

    optimizer, updates = tf_accum.AccumulatingOptimizer(Own(optimizers.SGD(1.0), 2.0), 1), []
    optimizer.register_update_hook(lambda: updates.append(float(variable)))
    variable = tf.Variable(0.0)
    for grad in (np.inf, 3.0):
        optimizer.apply([grad], [variable], weight=1)
    assert updates == [-3]


@pytest.mark.parametrize(
    ("update", "options", "mode"),
    [
        (lambda o, g, v, _: o.apply(g, v), SPLIT, "eager"),
        (lambda o, g, v, _: o.apply_gradients(zip(g, v, strict=True), 2.0), WINDOWS, "eager"),
        slow(
            lambda o, g, v, loss: o.apply_gradients(list(zip(g, v, strict=True)), boost=loss),
            {"micro_batch_size": 8},
            "xla",
        ),
        slow(
            lambda o, g, v, loss: o.apply_gradients(list(zip(g, v, strict=True)), boost=loss),
            SPLIT,
            "graph",
        ),
        (
            lambda o, g, v, _: o.apply_gradients(grads_and_vars=[(g[0], v[0])]),
            SPLIT,
            "eager",
        ),
    ],
    ids=["apply", "a number", "a tensor under XLA", "a tensor", "some variables"],
)
def test_it_is_called_as_the_step_called_it(update, options, mode):
    def build(optimizer):
        optimizer.build(made[len(built)].weights)
        built.append(optimizer)

    made, built, make = [], [], with_step(update)
    assert_alike(
        lambda: Signed(0.05), options, lambda: made.append(make()) or made[-1], mode, then=build
    )


def test_further_arguments_that_cannot_be_passed_on_are_refused_at_once():
    optimizer, pairs = tf_accum.AccumulatingOptimizer(Signed(), 2), [(1.0, tf.Variable(0.0))]
    with pytest.raises(TypeError, match=r"Signed\.apply_gradients: .*'wieght'"):
        optimizer.apply_gradients(pairs, wieght=2)
    with pytest.raises(TypeError, match="cannot know its value"):
        optimizer.apply_gradients(pairs, boost=tf.constant(2.0))
    assert optimizer.num_accumulated() == 0


@both_ways
def test_a_step_that_asks_whether_it_has_a_loss_scaler(options):
    make = with_step(lambda optimizer, grads, variables, _: optimizer.apply(grads, variables))
    assert_alike(lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1)), options, make, "eager")


def wrapped(optimizer, options):
    model = mlp()
    model.compile(optimizer, "mse")
    return tf_accum.accumulate(model, **options).optimizer


@both_ways
def test_its_class_name_and_methods(options):
    signed = Signed(0.05)
    optimizer = wrapped(signed, options)
    assert isinstance(optimizer, Signed) and isinstance(optimizer, tf_accum.AccumulatingOptimizer)
    assert not isinstance(optimizer, optimizers.Adam)
    assert (optimizer.name, optimizer.update_step) == (signed.name, signed.update_step)


def test_with_nothing_pending_its_config_is_the_wrapped_optimizers():
    adam = optimizers.Adam(0.5, beta_1=0.25)
    optimizer = wrapped(adam, SPLIT)
    assert optimizers.serialize(optimizer) == optimizers.serialize(adam)
    for kind in (optimizers.Adam, type(optimizer), optimizer.__class__):
        assert kind.from_config(optimizer.get_config()).get_config() == adam.get_config()
    with pytest.raises(ValueError, match="that class's from_config"):
        type(optimizer).from_config(adam.get_config())


def test_with_windows_its_config_has_the_entries_of_both():
    optimizer = wrapped(optimizers.Adam(0.5, beta_1=0.25), WINDOWS)
    config = optimizer.get_config()
    assert (config["learning_rate"], config["beta_1"], config["steps"]) == (0.5, 0.25, 2)
    changed = type(optimizer).from_config(config | {"learning_rate": 2.0})
    assert (changed.learning_rate.numpy(), changed.beta_1, changed.steps) == (2, 0.25, 2)
    stored = json.loads(json.dumps(optimizers.serialize(optimizer)))
    assert stored["registered_name"] == "tf_accum>AccumulatingOptimizer"
    assert type(optimizers.deserialize(stored)) is tf_accum.AccumulatingOptimizer


def accumulating_adam(**options):
    return optimizers.Adam(0.05, epsilon=1e-3, gradient_accumulation_steps=2, **options)


@pytest.mark.parametrize(
    ("optimizer", "options", "mode"),
    [
        (lambda: accumulating_adam(clipnorm=0.1, use_ema=True), SPLIT, "graph"),
        (accumulating_adam, WINDOWS, "eager"),
        slow(lambda: optimizers.LossScaleOptimizer(accumulating_adam()), TWO_PASSES, "graph"),
        slow(accumulating_adam, {}, "xla"),
    ],
)
def test_keras_own_accumulation_goes_on(optimizer, options, mode):
    updates = []

    def count_updates(each):
        if isinstance(each, tf_accum.AccumulatingOptimizer):
            each.register_update_hook(lambda: updates.append(int(each.iterations.numpy())))

    model = assert_alike(optimizer, options, mode=mode, then=count_updates)
    assert updates == [1, 2]
    assert "gradient_accumulation_steps" in model.optimizer.explain()


@pytest.mark.slow
def test_a_trainer_resumes_within_keras_own_accumulation(tmp_path):
    def trainer(batches):
        data = tf.data.Dataset.from_tensor_slices(DATA).batch(8)
        made = tf_accum.Trainer(
            mlp(),
            accumulating_adam(),
            "mse",
            data,
            **SPLIT,
            checkpoint_dir=tmp_path,
            progress=False,
        )
        calls = iter(range(batches * 3 - 1))
        stop = lambda: setattr(made._runner, "stopping", next(calls, None) is None)  # noqa: E731
        made.optimizer.register_micro_batch_hook(stop)
        return made

    with pytest.raises(SystemExit):
        trainer(3).train()
    resumed, plain = trainer(9), mlp()
    assert resumed.updates == 1
    resumed.train()
    plain.compile(accumulating_adam(), "mse")
    fit(plain, DATA, 8)
    assert_same_weights(resumed.model, plain)
