"""An optimizer's half-filled window, through each of Keras's and TensorFlow's files."""

import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import ROOT, assert_same_weights, fit, mirrored, run_python, sentences, tagger

TOKENS, LABELS = sentences(32)
FIXTURE = ROOT / "tests" / "stored" / "v1" / "model.keras"


def make(steps=4, scaled=False, **options):
    model, optimizer = tagger(), keras.optimizers.AdamW(0.05)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 4.0, 1) if scaled else optimizer
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model if steps is None else tf_accum.accumulate(model, steps, **options)


def train(model, start, stop):
    for i in range(4 * start, 4 * stop, 4):
        model.train_on_batch(TOKENS[i : i + 4], LABELS[i : i + 4])
    return model


def assert_resumes(restored, original, tolerance=0):
    assert int(restored.optimizer.num_accumulated()) == 2
    assert_same_weights(train(restored, 6, 8), train(original, 6, 8), tolerance)
    assert int(restored.optimizer.iterations.numpy()) == 2


@pytest.mark.parametrize("scaled", [False, True])
def test_a_keras_file(tmp_path, scaled):
    model = train(make(scaled=scaled), 0, 6)
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    with pytest.raises(RuntimeError, match=r"tf_accum\.accumulate\(model, steps\)"):
        train(loaded, 6, 7)
    assert_resumes(tf_accum.accumulate(loaded, 4), model)


@pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras cannot read the layers of a later Keras",
)
def test_the_stored_fixture_opens():
    loaded = tf_accum.accumulate(keras.models.load_model(FIXTURE), 4)
    # Its window has gradients, whose repeated ids are added up, and is filled as it was begun.
    reference = make(merge_rows=True)
    # The fixture's initial weights need not be what this release of Keras draws from the seed.
    reference.load_weights(FIXTURE.with_name("start.weights.h5"))
    assert_resumes(loaded, train(reference, 0, 6), tolerance=1e-5)


def test_a_weights_file_and_another_component(tmp_path):
    model, restored = train(make(), 0, 6), make(component="PortableAccumulator")
    model.save_weights(tmp_path / "m.weights.h5")
    restored.load_weights(tmp_path / "m.weights.h5")
    assert_resumes(restored, model, tolerance=1e-5)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkpoint_into_an_optimizer_that_is_not_built(tmp_path, is_async):
    model, restored = train(make(), 0, 6), make()
    checkpoint = tf_accum.Checkpoint(model=model)
    path = checkpoint.save(str(tmp_path / "c"), tf.train.CheckpointOptions(enable_async=is_async))
    checkpoint.sync()
    tf.train.Checkpoint(model=restored).restore(path).expect_partial()
    assert_resumes(restored, model)


def test_changing_steps_keeps_the_count_and_the_window():
    loaded = pickle.loads(pickle.dumps(train(make(), 0, 6)))
    train(tf_accum.accumulate(loaded, 3), 6, 7)
    reference = train(make(), 0, 7)
    reference.optimizer.flush()
    assert int(loaded.optimizer.iterations.numpy()) == 2
    assert_same_weights(loaded, reference)


def test_plain_keras_and_accumulation_read_each_others_files(tmp_path):
    for source, targets in ((train(make(None), 0, 2), 4), (train(make(), 0, 8), None)):
        by_file, by_checkpoint = make(targets), make(targets)
        source.save_weights(tmp_path / "m.weights.h5")
        path = tf.train.Checkpoint(model=source).write(str(tmp_path / "c"))
        tf.train.Checkpoint(model=by_checkpoint).read(path).expect_partial()
        for model in (by_file, by_checkpoint):
            model.optimizer.build(model.trainable_weights)
        by_file.load_weights(tmp_path / "m.weights.h5")
        for model in (by_file, by_checkpoint):
            for found, expected in zip(
                model.optimizer.variables, source.optimizer.variables, strict=True
            ):
                np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("field", "message"), [("format_version", "Upgrade"), ("row_counts", "damaged")]
)
@pytest.mark.parametrize("merge_rows", [False, True], ids=["batches", "gradients"])
def test_a_bad_window_in_a_weights_file(tmp_path, field, message, merge_rows):
    model, path = train(make(merge_rows=merge_rows), 0, 6), tmp_path / "m.weights.h5"
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file[f"optimizer/window/vars/{field}"][...] += 2
    with pytest.raises(ValueError, match=message):
        model.load_weights(path)
    assert_resumes(model, train(make(merge_rows=merge_rows), 0, 6))


def test_exports_need_nothing_of_ours(tmp_path):
    model = train(make(), 0, 6)
    model.export(str(tmp_path / "exported"), verbose=False)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    script = """
import sys, tensorflow as tf
tf.saved_model.load(sys.argv[1] + "/saved")
exported = tf.saved_model.load(sys.argv[1] + "/exported")
print(float(exported.serve(tf.ones([1, 8], tf.int32))[0, 0, 0]))
assert "tf_accum" not in sys.modules
"""
    expected = float(model(np.ones([1, 8], "int32"))[0, 0, 0])
    assert float(run_python("-c", script, tmp_path).stdout) == pytest.approx(expected)


def test_a_model_that_was_frozen_after_training_loads(tmp_path):
    model = train(make(), 0, 4)
    model.layers[0].trainable = False
    model.save(tmp_path / "m.keras")
    loaded = tf_accum.accumulate(keras.models.load_model(tmp_path / "m.keras"), 4)
    assert_same_weights(train(loaded, 0, 1), model, tolerance=0)


@pytest.mark.parametrize("steps", [None, 4])
def test_pretrained_weights_leave_a_new_optimizer_alone_and_clear_a_window(tmp_path, steps):
    train(make(steps), 0, 4).save_weights(tmp_path / "m.weights.h5")
    fresh, busy = make(), train(make(), 0, 1)
    fresh.optimizer.learning_rate = 0.25
    for model in (fresh, busy):
        model.load_weights(tmp_path / "m.weights.h5")
        assert int(model.optimizer.num_accumulated()) == 0
    assert (fresh.optimizer.learning_rate.numpy(), fresh.optimizer.iterations.numpy()) == (0.25, 0)


def test_a_weights_file_loads_outside_the_strategys_scope(tmp_path):
    model = train(make(), 0, 6)
    model.save_weights(tmp_path / "m.weights.h5")
    with mirrored().scope():
        restored = make()
    restored.load_weights(tmp_path / "m.weights.h5")
    fit(restored, (TOKENS[24:], LABELS[24:]), 4)
    assert_same_weights(restored, train(model, 6, 8))
