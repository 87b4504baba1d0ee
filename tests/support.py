"""What tests of several folders share."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}


def run(*command, env=ENVIRONMENT, **options):
    """Fails the test, with the command's output, unless the command succeeds."""
    done = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done


def run_python(*arguments, cwd=None, timeout=280, **environment):
    return run(sys.executable, *arguments, cwd=cwd, timeout=timeout, env=ENVIRONMENT | environment)


@functools.cache
def _mirrored(replicas):
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(replicas)], reduction)


def mirrored(replicas=2):
    """Only one strategy in a process can use TensorFlow's collectives: their keys would clash."""
    return _mirrored(replicas)


def slices(rows, values, shape=None, dtype=tf.float32):
    shape = None if shape is None else tf.constant(shape, tf.int64)
    return tf.IndexedSlices(tf.constant(values, dtype), tf.constant(rows, tf.int64), shape)


def dense(grad):
    return tf.cast(tf.convert_to_tensor(grad), tf.float64).numpy()


def weights_of(model):
    return [dense(variable) for variable in model.weights]


def assert_same_weights(found, expected, tolerance=1e-5):
    found, expected = (
        weights_of(m) if isinstance(m, keras.Model) else m for m in (found, expected)
    )
    for a, b in zip(found, expected, strict=True):
        assert np.all(np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def regression(rows=32, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=[rows, 3]).astype("float32")
    return x, (np.sin(x[:, :2]) + x[:, 1:]).astype("float32")


def mlp(**options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(5, "tanh", **options), keras.layers.Dense(2, **options)]
    return keras.Sequential([keras.Input([3]), *layers])


def sentences(rows=16, seed=0):
    """Tokens of uneven lengths, padded with 0, and a class for each."""
    random = np.random.default_rng(seed)
    lengths = np.concatenate([np.repeat([8, 1, 2, 5], 4), random.integers(1, 9, rows)])[:rows]
    tokens = random.integers(1, 20, [rows, 8]) * (np.arange(8) < lengths[:, None])
    return tokens.astype("int32"), random.integers(0, 4, [rows, 8]).astype("int32")


class DenseGradient(keras.layers.Embedding):
    """For references: Keras's optimizers mishandle a sparse gradient that repeats a row."""

    def call(self, inputs):
        return tf.one_hot(inputs, self.input_dim, dtype=self.compute_dtype) @ self.embeddings


def tagger(reference=False, mask_zero=True):
    keras.utils.set_random_seed(0)
    embedding = (DenseGradient if reference else keras.layers.Embedding)(20, 6, mask_zero=mask_zero)
    head = keras.layers.Dense(4, "softmax")
    return keras.Sequential([keras.Input([8], dtype="int32"), embedding, head])


def fit(model, data, batch_size, **options):
    return model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0, **options)
