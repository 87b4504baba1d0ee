"""A Trainer's folder with automatic sizes, from each format version, goes on where it stopped.

The run was stopped after 2 updates of 5. `expected.npz` has the weights with which the release
that wrote the folder ended the run.
"""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import ROOT, assert_same_weights

pytestmark = pytest.mark.autotuned
ROWS = 512


def example(number):
    x = tf.sin(tf.cast(number + 1, tf.float32) * [1.0, 0.3, 0.07])
    return x, x[:2] * x[1:]


def make(folder, memory_limit=None):
    layers = keras.layers
    wide = layers.RepeatVector(128), layers.Dense(128, "tanh"), layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input([3]), *wide, layers.Dropout(0.2), layers.Dense(2)])
    data = tf.data.Dataset.range(5 * ROWS).map(example).batch(ROWS)
    optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)
    options = {"memory_limit": memory_limit, "keep": 1, "progress": False}
    return tf_accum.Trainer(model, optimizer, "mse", data, checkpoint_dir=folder, **options)


def test_version_1(tmp_path):
    stored = ROOT / "tests/stored/sizes-v1"
    trainer = make(shutil.copytree(stored / "run", tmp_path / "run"))
    assert trainer.updates == 2
    trainer.train()
    assert trainer.updates == 5
    # This Trainer has no limit, so only the folder can have told it of one.
    assert "Why 128: 192 would need 32.0 MiB" in tf_accum.explain(trainer.model)
    assert_same_weights(trainer.model, list(np.load(stored / "expected.npz").values()))
