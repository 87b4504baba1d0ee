"""Hooks that need Python, with `jit_compile=True`, in each plan of `fit` and of a Trainer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mlp, regression
from tf_accum.saved_tensors import saved_tensors_hooks

pytestmark = pytest.mark.slow

DATA = regression(16)
PLANS = {
    "whole": {"steps": 2},
    "one pass": {"micro_batch_size": 4},
    "two passes": {"micro_batch_size": 4, "component": "TwoPasses"},
}


def in_fit(model, **options):
    model.compile("sgd", "mse", jit_compile=True)
    tf_accum.accumulate(model, **options)
    return lambda: fit(model, DATA, 16 // options.get("steps", 1))


def in_a_trainer(model, steps=None, **options):
    dataset = tf.data.Dataset.from_tensor_slices(DATA).batch(16 // (steps or 1), True)
    options |= {"jit_compile": True, "progress": False}
    return tf_accum.Trainer(model, "sgd", "mse", dataset, steps, **options).train


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape)


def plainly():
    model = mlp()
    model.compile("sgd", "mse")
    fit(model, DATA, 16)
    return model


each_way = pytest.mark.parametrize("prepare", [in_fit, in_a_trainer])


@each_way
@pytest.mark.parametrize("plan", PLANS)
def test_gradient_hooks_and_void_hooks_run_outside_it(prepare, plan):
    model, events = mlp(), []
    train = prepare(model, **PLANS[plan])
    model.optimizer.register_hook(model.trainable_variables[0], in_python)
    model.optimizer.register_micro_batch_hook(lambda: events.append("micro-batch"))
    model.optimizer.register_update_hook(lambda: events.append("update"))
    train()
    assert events.count("micro-batch") == {"whole": 2, "one pass": 4, "two passes": 1}[plan]
    assert events.count("update") == 1
    assert_same_weights(model, plainly())


@each_way
@pytest.mark.parametrize("plan", ["whole", "one pass"])
def test_a_saved_tensor_hook_is_named(prepare, plan):
    model = mlp()
    saved_tensors_hooks(in_python, tf.identity).apply_to(model)
    with pytest.raises(RuntimeError, match="The pack hook in_python uses the op PyFunc"):
        prepare(model, **PLANS[plan])()


@each_way
def test_two_passes_keep_saved_tensor_hooks_out_of_it(prepare):
    model = mlp()
    saved_tensors_hooks(in_python, in_python).apply_to(model)
    prepare(model, **PLANS["two passes"])()
    assert_same_weights(model, plainly())


class LookingBack(keras.Sequential):
    """It reads a weight after the update, which so has to happen within the compiled step."""

    def train_step(self, data):
        return {**super().train_step(data), "norm": tf.norm(self.weights[0])}


@each_way
@pytest.mark.parametrize("is_void", [False, True])
def test_a_hook_within_a_compiled_step_of_the_models_own_is_named(prepare, is_void):
    model = LookingBack([keras.Input([3]), *mlp().layers])
    train = prepare(model, steps=2)
    if is_void:
        model.optimizer.register_update_hook(lambda: in_python(tf.constant(0)))
    else:
        model.optimizer.register_hook(model.trainable_variables[0], in_python)
    with pytest.raises(RuntimeError, match=r"Hook \S*(<lambda>|in_python) .*uses the op PyFunc"):
        train()
