"""What befalls a model while its window is half filled is exact, or is named in a warning."""

import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mirrored, mlp, regression

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
optimizers = keras.optimizers
X, Y = regression(40)


def compiled(optimizer=None, **options):
    keras.backend.clear_session(free_memory=False)  # A state tree goes by names.
    model = mlp()
    model.compile(optimizer or optimizers.Adam(0.05), "mse", **options)
    return model


def fed(model, *batches):
    for i in batches:
        model.train_on_batch(X[4 * i : 4 * i + 4], Y[4 * i : 4 * i + 4])
    return model


def accumulating(*batches, **options):
    return fed(tf_accum.accumulate(compiled(run_eagerly=True, **options), 2), *batches)


def inexact(match):
    return pytest.warns(tf_accum.InexactWarning, match=match)


def interrupted():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, callback = accumulating(), keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, (X, Y), 4, callbacks=[callback])
    return model


@pytest.mark.parametrize("train", [lambda m: fit(m, (X[:8], Y[:8]), 4), lambda m: fed(m, 1, 2)])
def test_the_window_of_a_failed_fit_is_announced_once(train):
    model = interrupted()
    with inexact(r"left 1 batch in the window.*discard\(\)") as seen:
        train(model)
    assert [w.category for w in seen].count(tf_accum.InexactWarning) == 1


def test_after_discard_a_fit_starts_afresh():
    model, reference = interrupted(), compiled()
    model.optimizer.discard()
    fit(model, (X[:16], Y[:16]), 4), fit(reference, (X[:16], Y[:16]), 8)
    assert_same_weights(model, reference)


def test_a_window_that_is_restored_after_a_failure_is_meant(tmp_path):
    accumulating(3).save_weights(tmp_path / "a.weights.h5")
    model = interrupted()
    model.load_weights(tmp_path / "a.weights.h5")
    assert_same_weights(fed(model, 4), accumulating(3, 4))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("traced", [False, True])
def test_discard_in_a_loop_of_ones_own(component, traced, replicas):
    strategy = mirrored() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        variable = keras.Variable([0.0])
        optimizer = tf_accum.AccumulatingOptimizer(optimizers.SGD(1.0), 2, component=component)
        optimizer.discard()  # Before it is built.
        optimizer.build([variable])

    def step():
        optimizer.apply([tf.constant([100.0])], weight=1)
        optimizer.discard()
        for value in (1.0, 3.0):
            optimizer.apply([tf.constant([value])], weight=1)

    (tf.function(lambda: strategy.run(step)) if traced else lambda: strategy.run(step))()
    assert variable.numpy() == [-2]


@pytest.mark.parametrize("value_format", ["backend_tensor", "numpy_array"])
@pytest.mark.parametrize("earlier", [(), (7,), (7, 8)])
def test_a_state_tree_resumes_a_half_filled_window(value_format, earlier):
    saved, restored = accumulating(0, 1, 2), accumulating(*earlier)
    tree = saved.get_state_tree(value_format)
    assert all(np.size(leaf) for leaf in keras.tree.flatten(tree))
    restored.set_state_tree(tree)
    assert_same_weights(fed(restored, 3), fed(saved, 3), tolerance=0)


def test_state_trees_move_between_plain_and_accumulating_models():
    plain, ours = fed(compiled(run_eagerly=True), 0), accumulating(0, 1, 2)
    own = plain.get_state_tree("numpy_array")
    plain.set_state_tree(ours.get_state_tree())
    assert_same_weights(plain, ours, tolerance=0)
    ours.set_state_tree(own)
    assert ours.optimizer.num_accumulated() == 0
    keras.tree.assert_same_structure(ours.get_state_tree(), own)


def load_legacy_file(model, folder):
    compiled().save(folder / "a.h5")
    model.load_weights(folder / "a.h5")


SETTERS = {
    "model": lambda model, _: model.set_weights(model.get_weights()),
    "layer": lambda model, _: model.layers[1].set_weights(model.layers[1].get_weights()),
    "tree": lambda model, _: model.set_state_tree(
        {"trainable_variables": model.get_state_tree()["trainable_variables"]}
    ),
    "file": load_legacy_file,
}


@pytest.mark.parametrize("setter", SETTERS)
def test_setting_weights_warns_only_within_a_window(setter, tmp_path):
    model = accumulating(0, 1)
    SETTERS[setter](model, tmp_path)
    fed(model, 2)
    with inexact("was called with 1 batch in the window") as seen:
        SETTERS[setter](model, tmp_path)
    assert [w.category for w in seen].count(tf_accum.InexactWarning) == 1


def test_a_layer_keeps_no_model_alive():
    model = accumulating()
    layer, reference = model.layers[0], weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    layer.set_weights(layer.get_weights())


@pytest.mark.parametrize("eager", [False, True])
def test_freezing_and_unfreezing_warn_only_within_a_window(eager):
    model = fed(tf_accum.accumulate(compiled(run_eagerly=eager), 2), 0, 1)

    def change(trainable):
        model.layers[0].trainable = trainable
        model.make_train_function(force=True)
        fed(model, 2)

    change(False)
    with inexact("frozen or unfrozen with 1 batch"):
        change(True)
    fed(model, 3)
    with inexact("frozen or unfrozen with 1 batch"):
        change(False)


def test_compiling_warns_of_a_window_that_it_drops_or_misreads():
    model = accumulating(0)
    model.compile(model.optimizer, "mae")
    with inexact("between summed and averaged"):
        model.compile(model.optimizer, keras.losses.Huber(reduction="sum"))
    with inexact("replaced an optimizer that held 1 batch"):
        model.compile("sgd", "mse")


@pytest.mark.parametrize("stops", [False, True])
def test_averages_that_are_swapped_in_have_the_carried_leftovers(stops):
    def trained(data, rows, epochs, **options):
        model = compiled(optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
        if options:
            tf_accum.accumulate(model, **options)

        def stop(epoch, logs):
            model.stop_training = stops and epoch == epochs - 1

        callbacks = [
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
            keras.callbacks.LambdaCallback(on_epoch_end=stop),
        ]
        fit(model, data, rows, epochs=epochs + stops, callbacks=callbacks)
        return model

    thrice = [np.concatenate([part[:12]] * 3) for part in (X, Y)]
    ours = trained((X[:12], Y[:12]), 4, 3, steps=2, leftover="carry")
    assert_same_weights(ours, trained(thrice, 8, 1))


class TwoOptimizers(keras.Sequential):
    """The compiled optimizer moves the first layer, and `second` the other."""

    def train_step(self, data):
        own = [layer.trainable_weights for layer in self.layers]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        pairs = zip(tape.gradient(loss, own), own, strict=True)
        for optimizer, pair in zip((self.optimizer, self.second), pairs, strict=True):
            optimizer.apply(*pair, weight=4)
        return {"loss": loss}


def with_two_optimizers(driven):
    model = TwoOptimizers([keras.Input([3]), *mlp().layers])
    first, model.second = (
        tf_accum.AccumulatingOptimizer(optimizers.Adam(rate), 2) for rate in (0.1, 0.2)
    )
    model.compile(first, run_eagerly=True)
    return tf_accum.accumulate(model, 2) if driven else model


@pytest.mark.parametrize("driven", [False, True])
@pytest.mark.parametrize("earlier", [(), (7,)])
def test_a_weights_file_resumes_two_optimizers(driven, earlier, tmp_path):
    saved, passing = fed(with_two_optimizers(driven), 0, 1, 2), with_two_optimizers(driven)
    restored = fed(with_two_optimizers(driven), *earlier)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping variable loading")
        for source, target in ((saved, passing), (passing, restored)):
            source.save_weights(tmp_path / "a.weights.h5")
            target.load_weights(tmp_path / "a.weights.h5")
    for model in saved, restored:
        model.second.learning_rate = 0.3
        fed(model, 3, 4, 5)
    assert_same_weights(restored, saved, tolerance=0)
