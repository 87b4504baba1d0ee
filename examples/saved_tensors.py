"""Keeps a model's activations in bfloat16, and trains to nearly the same weights."""

import keras
import numpy as np

import tf_accum

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 16)).astype("float32")
y = np.sin(x.sum(axis=1, keepdims=True))


def train(hooks: tf_accum.SavedTensorsHooks | None) -> np.ndarray:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.layers.Dense(64, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    )
    if hooks:
        hooks.apply_to(model)
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=64, epochs=3, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


difference = np.abs(train(tf_accum.save_as_bfloat16()) - train(None)).max()
print(f"Largest difference in a weight: {difference:.1e}")
assert 0 < difference < 1e-3
