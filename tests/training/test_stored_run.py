"""A Trainer's folder from each format version goes on where it stopped.

An iterator's state mirrors the steps of its pipeline, so this also fails if `read_dataset` gains or
loses one. The run was stopped by SIGTERM after 6 micro-batches, in mid-window.
"""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import ROOT, assert_same_weights
from tf_accum.trainer import fused_batches

pytestmark = pytest.mark.autotuned


class Line(tf_accum.Parser):
    def _parse_train_data(self, decoded_tensors):
        x, y = self._parse_eval_data(decoded_tensors)
        return x + tf.random.stateless_uniform([], self.next_seed()), y

    def _parse_eval_data(self, decoded_tensors):
        x = tf.cast(decoded_tensors["id"], tf.float32) / 100
        return x, 3 * x


def make(folder, epochs, batch_size=4, **options):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    data = tf_accum.read_dataset(
        "*.tfrecord",
        batch_size=batch_size,
        is_training=True,
        decoder=tf_accum.ExampleDecoder({"id": tf.io.FixedLenFeature([1], tf.int64)}),
        parser=Line(),
        epochs=epochs,
        shuffle_buffer=8,
    )
    optimizer = keras.optimizers.Adam(0.1)
    return tf_accum.Trainer(
        model, optimizer, "mse", data, 4, checkpoint_dir=folder, keep=1, progress=False, **options
    )


@pytest.mark.parametrize(("folder", "epochs"), [("finite", 2), ("endless", None)])
def test_version_1(folder, epochs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1/runs", tmp_path / "runs"))
    resumed, whole = make(folder, epochs), make(None, epochs)
    assert (resumed.updates, np.asarray(resumed.optimizer.num_accumulated())) == (1, 2)
    for trainer in (resumed, whole):
        trainer.train(updates=12)
    assert_same_weights(resumed.model, whole.model, tolerance=1e-6)


@pytest.mark.parametrize(("folder", "epochs"), [("finite", 2), ("endless", None)])
def test_version_1_refuses_another_batch_size_unharmed(folder, epochs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1/runs", tmp_path / "runs"))
    for size in (2, 3, 64):
        with pytest.raises(ValueError, match="it was stored with batches of 4, which a run"):
            make(folder, epochs, batch_size=size)
    make(folder, epochs, micro_batch_size=2).train(updates=3)
    assert make(folder, epochs).updates == 3
    # This release has written the latest checkpoint, but from the same fused iterator.
    with pytest.raises(ValueError, match=r"it was stored with (batches of 4|another)"):
        make(folder, epochs, batch_size=7)


def mapped(size):
    return tf.data.Dataset.range(90).map(tf.negative, tf.data.AUTOTUNE).batch(size)


@pytest.mark.parametrize(
    "pipeline",
    [
        mapped,
        lambda size: mapped(6).unbatch().map(tf.negative).batch(size).prefetch(2),
        lambda size: tf.data.Dataset.range(2).flat_map(lambda _: mapped(size)),
    ],
    ids=["alone", "after batches of 6", "within a function"],
)
def test_a_fused_place_is_refused_or_gives_the_right_rows(pipeline, tmp_path):
    """At the start, in the middle, and with the last, short batch made or taken."""
    rows = np.concatenate(list(pipeline(4))).tolist()
    for taken in (0, 5, 21, 23):
        iterator = iter(pipeline(4))
        seen = [row for _ in range(taken) for row in next(iterator).numpy()]
        path = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "place"))
        assert fused_batches.misfit(path, pipeline(4)) is None
        for size in (4, 2, 6, 7, 64):
            if fused_batches.misfit(path, pipeline(size)) is None:
                tf.train.Checkpoint(iterator=(resumed := iter(pipeline(size)))).read(path)
                assert [*seen, *(row for batch in resumed for row in batch.numpy())] == rows


def test_a_short_last_batch_that_waits_for_rows_suits_no_size_that_would_leave_it():
    """Of 90 rows in batches of 4. A test cannot stop tf.data's threads at this place."""
    last = {"num_calls": 2, "num_elements": 2, "end_of_input": b""}
    stored = {f"batch_results_0_{name}": value for name, value in last.items()}
    step = fused_batches._FusedStep.of(stored | {"batch_results_size": 1, "call_counter": 90})
    assert step.suits(4) and not step.suits(2)
