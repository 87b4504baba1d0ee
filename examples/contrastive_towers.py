"""Matches the halves of handwritten digits, with every other row of the batch as a negative.

The towers hold the activations of 64 rows, the loss compares all 512, and the result is plain
Keras's. The digits are the UCI set by E. Alpaydin, from scikit-learn.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

import tf_accum

pixels = load_digits().data[:1536].astype("float32") / 16
halves = {"top": pixels[:, :32], "bottom": pixels[:, 32:]}


def tower() -> keras.Model:
    stack = layers.Dense(128, "tanh"), layers.Dropout(0.1), layers.Dense(32)
    return keras.Sequential([keras.Input([32]), *stack, layers.UnitNormalization()])


class Towers(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = tower(), tower()

    def call(self, x: Any) -> Any:
        return self.top(x["top"]), self.bottom(x["bottom"])

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        logits = 10 * ops.matmul(y_pred[0], ops.transpose(y_pred[1]))
        own = ops.arange(ops.shape(logits)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(own, logits, from_logits=True))


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    model = Towers()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    return model


plain, model = make_model(), tf_accum.accumulate(make_model(), micro_batch_size=64)
for each in (plain, model):
    each.fit(halves, batch_size=512, epochs=10, shuffle=False, verbose=0)

losses = model.history.history["loss"]
pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
print(tf_accum.explain(model))
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
assert losses[-1] < losses[0] - 0.5
assert difference < 1e-5
