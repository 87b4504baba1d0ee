"""Stores the average of the weights over all checkpoints so far, beside the live weights."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import tf_accum


class AveragedWeights(tf_accum.SaveableHook):
    """Folds the current weights into a running mean at each save."""

    def __init__(self, weights: list[keras.Variable]) -> None:
        super().__init__("averaged_weights")
        self.read_weights = lambda: [weight.value for weight in weights]
        self.means = [tf.Variable(tf.zeros(weight.shape)) for weight in weights]
        self.count = tf.Variable(0.0)

    def before_save(self) -> None:
        self.count.assign_add(1.0)
        for mean, weight in zip(self.means, self.read_weights(), strict=True):
            mean.assign_add((weight - mean) / self.count)


def build() -> tf_accum.Checkpoint:
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    return tf_accum.Checkpoint(model=model, average=AveragedWeights(model.trainable_weights))


x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)

with tempfile.TemporaryDirectory() as directory:
    training = build()
    training.model.compile(keras.optimizers.SGD(0.1), "mse")
    manager = tf.train.CheckpointManager(training, directory, max_to_keep=1)
    kernels = []
    for _ in range(4):
        training.model.train_on_batch(x, y)
        kernels.append(training.model.get_weights()[0])
        manager.save()

    # Only the last checkpoint is left, and it holds the average of all four.
    serving = build()
    serving.restore(manager.latest_checkpoint).expect_partial()
    serving.model.set_weights([mean.numpy() for mean in serving.average.means])

np.testing.assert_allclose(serving.model.get_weights()[0], np.mean(kernels, axis=0), atol=1e-6)
print(f"Serving the average of {int(serving.average.count)} checkpoints.")
