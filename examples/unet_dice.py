"""Finds discs in noisy images with a U-Net, whose Dice loss is one ratio for the whole batch.

Most images have no disc, so a micro-batch's own Dice would say little.
"""

from typing import Any

import keras
import numpy as np
from keras import layers

import tf_accum

rng = np.random.default_rng(0)
places = np.moveaxis(np.mgrid[:16, :16], 0, -1)
distances = np.linalg.norm(places - rng.uniform(3, 13, [128, 1, 1, 2]), axis=-1, keepdims=True)
masks = ((distances < 4) & (rng.uniform(size=[128, 1, 1, 1]) < 0.4)).astype("float32")
images = (masks + rng.normal(0, 0.5, masks.shape)).astype("float32")


def level(x: Any, widths: list[int]) -> Any:
    x = layers.Conv2D(widths[0], 3, padding="same", activation="elu")(x)
    if widths[1:]:
        below = level(layers.AveragePooling2D(2)(x), widths[1:])
        x = layers.Concatenate()([x, layers.Conv2DTranspose(widths[0], 2, 2)(below)])
        x = layers.Conv2D(widths[0], 3, padding="same", activation="elu")(x)
    return x


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    inputs = keras.Input([16, 16, 1])
    model = keras.Model(
        inputs, layers.Conv2D(1, 1, activation="sigmoid")(level(inputs, [4, 8, 16]))
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.8), keras.losses.Dice())
    return model


plain, model = make_model(), tf_accum.accumulate(make_model(), micro_batch_size=4)
for each in (plain, model):
    each.fit(images, masks, batch_size=64, epochs=10, shuffle=False, verbose=0)

losses = model.history.history["loss"]
pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
print(tf_accum.explain(model))
print(f"Dice rose from {1 - losses[0]:.2f} to {1 - losses[-1]:.2f}.")
print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
assert losses[-1] < losses[0] / 2
assert difference < 1e-5
