"""Learns which items each listener plays, with the rest of the batch as negatives.

The towers hold the activations of 128 rows, and each listener is scored against all 1,024 items of
the batch. keras-rs corrects the scores for popularity, and finds the best items afterwards. The
plays are made up: listeners keep to one of eight genres.
"""

from typing import Any

import keras
import keras_rs
import numpy as np
from keras import layers, ops

import tf_accum

LISTENERS, ITEMS, GENRES = 200, 320, 8
random = np.random.default_rng(0)
listeners = random.integers(0, LISTENERS, 4096)
items = GENRES * (random.geometric(0.05, 4096) % (ITEMS // GENRES)) + listeners % GENRES
popularity = (np.bincount(items, minlength=ITEMS) / len(items)).astype("float32")


def tower(ids: int) -> keras.Model:
    stack = layers.Embedding(ids, 16, "lecun_normal"), layers.Dense(64, "tanh"), layers.Dense(16)
    return keras.Sequential([keras.Input([], dtype="int32"), *stack, layers.UnitNormalization()])


class Towers(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.listener, self.item = tower(LISTENERS), tower(ITEMS)
        self.correction = keras_rs.layers.SamplingProbabilityCorrection()

    def call(self, x: Any) -> Any:
        return self.listener(x)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        scores = 5 * y_pred @ ops.transpose(self.item(y))
        scores = self.correction(scores, ops.take(popularity, y))
        played = ops.arange(ops.shape(y)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(played, scores, from_logits=True))


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    model = Towers()
    model.compile(keras.optimizers.Adam(0.01))
    return model


plain, model = make_model(), tf_accum.accumulate(make_model(), micro_batch_size=128)
for each in (plain, model):
    each.fit(listeners, items, batch_size=1024, epochs=10, shuffle=False, verbose=0)

index = keras_rs.layers.BruteForceRetrieval(model.item(np.arange(ITEMS)), k=5, return_scores=False)
everyone = np.arange(LISTENERS)
best = np.asarray(index(model.predict(everyone, verbose=0)))
suited = np.mean(best % GENRES == everyone[:, None] % GENRES)
pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
print(tf_accum.explain(model))
print(f"{suited:.0%} of the five best items are of the listener's genre.")
print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
assert suited > 0.8
assert difference < 1e-4
