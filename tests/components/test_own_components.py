"""A component of the user's: where it can be given, and what becomes of its state."""

import h5py
import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mlp, regression
from tf_accum import components

DATA = regression(24)
REGISTRY = tf_accum.default_registry.copy()


@REGISTRY.register
class Fading(components.NativeAccumulator):
    """Its state changes the result: each micro-batch counts for less than the last."""

    def preferred_to(self, other):
        return True

    def initialize(self, spec, variables, workspace):
        super().initialize(spec, variables, workspace)
        workspace.declare("scales", {"next": tf.Variable(1.0, dtype=tf.float64)})

    def evaluate(self, state, inputs: components.MicroBatch, trace=None) -> components.Added:
        scale = state.lookup("scales")["next"]
        scaled = inputs._replace(scale=inputs.scale * scale.assign(0.8 * scale))
        return super().evaluate(state, scaled, trace)


@REGISTRY.register
class Counting(components.GenericUpdate):
    def preferred_to(self, other):
        return True

    def initialize(self, spec, variables, workspace):
        super().initialize(spec, variables, workspace)
        workspace.declare("calls", keras.Variable(0, dtype="int64", trainable=False))

    def evaluate(self, state, inputs: components.Step, trace=None) -> components.Result:
        state.lookup("calls").assign_add(len(inputs.batches))
        return super().evaluate(state, inputs, trace)


def make(**options):
    model = mlp()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return tf_accum.accumulate(model, 2, registry=REGISTRY, **options)


def stored_calls(model, folder):
    path = tf.train.Checkpoint(model.optimizer).write(str(folder / "calls"))
    return int(
        tf_accum.VariableStore.from_checkpoint(path).lookup("component_state/Counting-calls")
    )


@pytest.mark.parametrize("medium", ["checkpoint", "async", "weights", "keras"])
def test_declared_state_is_stored(medium, tmp_path):
    model, restored = make(), make()
    fit(model, DATA, 4)
    assert model.optimizer.components == ("Fading", "Counting")
    if medium == "weights":
        model.save_weights(tmp_path / "m.weights.h5")
        restored.load_weights(tmp_path / "m.weights.h5")
    elif medium == "keras":
        model.save(tmp_path / "m.keras")
        restored = keras.models.load_model(tmp_path / "m.keras")
        tf_accum.accumulate(restored, 2, registry=REGISTRY)
    else:
        checkpoint = tf_accum.Checkpoint(model=model)
        options = tf.train.CheckpointOptions(enable_async=medium == "async")
        path = checkpoint.save(str(tmp_path / "c"), options)
        checkpoint.sync()
        tf.train.Checkpoint(model=restored).restore(path).expect_partial()
    # Another `accumulate` starts the components again, and loses nothing.
    for each in (tf_accum.accumulate(model, 2), restored):
        fit(each, DATA, 4)
        assert stored_calls(each, tmp_path) == 12
    assert_same_weights(restored, model, tolerance=0)


def test_a_trainer_resumes_with_it(tmp_path):
    def trainer(folder):
        data = tf.data.Dataset.from_tensor_slices(DATA).batch(4)
        options = {"registry": REGISTRY, "checkpoint_dir": folder, "progress": False}
        return tf_accum.Trainer(mlp(), "sgd", "mse", data, 2, **options)

    trainer(tmp_path).train(updates=1)
    resumed, whole = trainer(tmp_path), trainer(None)
    for each in (resumed, whole):
        each.train()
    assert resumed.optimizer.components == ("Fading", "Counting")
    assert_same_weights(resumed.model, whole.model, tolerance=0)


def test_an_accumulator_stores_it(tmp_path):
    saved, restored = (
        tf_accum.GradientAccumulator([tf.Variable(0.0)], registry=REGISTRY) for _ in range(2)
    )
    saved.apply_grads([1.0])
    path = tf.train.Checkpoint(saved).write(str(tmp_path / "c"))
    tf.train.Checkpoint(restored).read(path).assert_consumed()
    restored.apply_grads([1.0])
    assert float(restored.take_grads()[0]) == pytest.approx((0.8 + 0.64) / 2)


def test_state_of_a_later_format_is_refused(tmp_path):
    model, path = make(), tmp_path / "m.weights.h5"
    fit(model, DATA, 4)
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file["optimizer/component_state/vars/format_version"][...] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        model.load_weights(path)


def test_a_registry_without_plans_still_serves():
    registry = tf_accum.Registry()
    registry.register(components.PortableAccumulator)
    registry.register(components.GenericUpdate)
    model, reference = mlp(), mlp()
    model.compile(tf_accum.AccumulatingOptimizer("sgd", 2, registry=registry), "mse")
    reference.compile("sgd", "mse")
    fit(tf_accum.accumulate(model, 2), DATA, 4)
    fit(reference, DATA, 8)
    assert model.optimizer.components == ("PortableAccumulator", "GenericUpdate")
    assert_same_weights(model, reference)
    with pytest.raises(TypeError, match="registry must be"):
        tf_accum.accumulate(model, 2, registry=[Fading])
