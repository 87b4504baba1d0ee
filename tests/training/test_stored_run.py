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


def test_version_1_is_refused_unharmed_by_a_trainer_that_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1/runs", tmp_path / "runs"))
    with pytest.raises(ValueError, match="release that had no micro_batch_size"):
        make("finite", 2, batch_size=64, micro_batch_size=4)
    make("finite", 2).train(updates=3)
    assert make("finite", 2).updates == 3
