"""Finds balls in noisy volumes with a 3D U-Net, in less memory than one volume needs.

Patches would change the context, the norms and the Dice loss. Here each is the whole volume's.
"""

from typing import Any

import keras
import numpy as np
from keras import layers

import tf_accum

SIZE = 40
rng = np.random.default_rng(0)
places = np.moveaxis(np.mgrid[:SIZE, :SIZE, :SIZE], 0, -1)
centres = rng.uniform(12, SIZE - 12, [4, 1, 1, 1, 3])
masks = (np.linalg.norm(places - centres, axis=-1, keepdims=True) < 12).astype("float32")
volumes = (masks + rng.normal(0, 0.5, masks.shape)).astype("float32")


def block(x: Any, width: int) -> Any:
    x = layers.Conv3D(width, 3, padding="same")(x)
    return layers.Activation("elu")(layers.GroupNormalization(2)(x))


def level(x: Any, widths: list[int]) -> Any:
    x = block(x, widths[0])
    if widths[1:]:
        below = level(layers.AveragePooling3D(2)(x), widths[1:])
        x = layers.Concatenate()([x, layers.Conv3DTranspose(widths[0], 2, 2)(below)])
        x = block(x, widths[0])
    return x


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    inputs = keras.Input([SIZE, SIZE, SIZE, 1])
    model = keras.Model(inputs, layers.Conv3D(1, 1, activation="sigmoid")(level(inputs, [8, 16])))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.8), keras.losses.Dice())
    return model


plain, model = make_model(), tf_accum.accumulate(make_model(), memory_limit="12MiB")
for each in (plain, model):
    each.fit(volumes, masks, batch_size=1, epochs=3, shuffle=False, verbose=0)

losses = model.history.history["loss"]
pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
print(tf_accum.explain(model))
print(f"Dice rose from {1 - losses[0]:.2f} to {1 - losses[-1]:.2f}.")
print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
assert "Tiled with halos" in tf_accum.explain(model)
assert losses[-1] < losses[0] / 2
assert difference < 1e-4
