"""The U-Nets of `benchmarks.images`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

layers = keras.layers


def unet(
    shape: Sequence[int], widths: Sequence[int], norm: Callable[[], Any] | None, loss: Any
) -> keras.Model:
    """Two convolutions on each side of each level, max pooling, and transposed convolutions."""
    rank = len(shape)
    conv, transposed = (getattr(layers, f"Conv{rank}D{kind}") for kind in ("", "Transpose"))

    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = conv(width, 3, padding="same")(x)
            x = layers.ReLU()(norm()(x) if norm else x)
        return x

    def level(x: Any, width: int, *deeper: int) -> Any:
        x = block(x, width)
        if not deeper:
            return x
        below = level(getattr(layers, f"MaxPooling{rank}D")(2)(x), *deeper)
        return block(layers.Concatenate()([x, transposed(width, 2, 2)(below)]), width)

    keras.utils.set_random_seed(0)
    images = keras.Input([*shape, 1])
    model = keras.Model(images, conv(1, 1, activation="sigmoid")(level(images, *widths)))
    model.compile("adam", loss)
    return model


def batch_of(shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """One image of noise, and a mask of its brighter pixels."""
    image = np.random.default_rng(0).standard_normal([1, *shape, 1], np.float32)
    return image, (image > 0.5).astype(np.float32)
