"""The demo's data and model."""

import argparse
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_accum

MICRO_BATCH, BATCH = 32, 4096
LOSS = "sparse_categorical_crossentropy"
# A smaller set is repeated, with shifts, to fill an epoch. Of a larger one, `fit` gets that many.
_LEAST_IMAGES, _MOST_IMAGES = 3 * BATCH, 32 * BATCH
_UPDATES = 80


class Task:
    def __init__(self, options: argparse.Namespace) -> None:
        self._builder = _builder(options)
        self.name = self._builder.name
        info = self._builder.info
        image, label = (info.supervised_keys or ("image", "label"))[:2]
        features = info.features
        if not all(isinstance(key, str) and key in features for key in (image, label)) or not (
            hasattr(features[label], "num_classes")
            and len(getattr(features[image], "shape", ())) == 3
        ):
            raise ValueError(f"{self.name} is not an image-classification set: it has {features}.")
        height, width, channels = features[image].shape
        size = None if height and width and max(height, width) <= 32 else (32, 32)
        self._shape = (*(size or (height, width)), channels or 3)
        parser = functools.partial(
            tf_accum.ImageClassificationParser, image_key=image, label_key=label, size=size
        )
        self._parser = parser()
        self._classes = features[label].num_classes
        self._read("train", MICRO_BATCH, is_training=False)  # Prepares the data.
        splits = self._builder.info.splits
        # Where a set has both, its test labels are often withheld.
        held_out = [name for name in ("validation", "test") if name in splits]
        self._train, self._test = (
            ("train", *held_out[:1]) if held_out else ("train[:90%]", "train[90%:]")
        )
        examples = splits[self._train].num_examples
        self._copies = math.ceil(_LEAST_IMAGES / examples)
        if self._copies > 1:
            self._parser = parser(max_shift=1)
        self._images = examples * self._copies
        self.epochs = options.epochs or math.ceil(_UPDATES / math.ceil(self._images / BATCH))

    def training_data(self, batch_size: int = BATCH) -> tf.data.Dataset:
        """The batches of the whole run."""
        epochs = self.epochs * self._copies
        return self._read(self._train, batch_size, is_training=True, epochs=epochs)

    def training_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """One epoch."""
        return next(self.training_data(min(self._images, _MOST_IMAGES)).as_numpy_iterator())

    def test_data(self) -> tf.data.Dataset:
        return self._read(self._test, 256, is_training=False)

    def _read(self, split: str, batch_size: int, **options: Any) -> tf.data.Dataset:
        return tf_accum.read_dataset(
            self._builder, split=split, batch_size=batch_size, parser=self._parser, **options
        )

    def model(self) -> keras.Model:
        """The same initial weights each time."""
        keras.utils.set_random_seed(0)
        layers = keras.layers
        pool = [layers.AveragePooling2D(2)] if self._shape[0] > 16 else []
        return keras.Sequential(
            [
                keras.Input(self._shape),
                layers.Conv2D(16, 3, padding="same", activation="silu"),
                *pool,
                layers.Conv2D(32, 3, padding="same", activation="silu"),
                layers.AveragePooling2D(2),
                layers.Flatten(),
                layers.Dense(96, activation="silu"),
                layers.Dense(self._classes, activation="softmax"),
            ]
        )

    def optimizer(self, images: int | None = None, **options: Any) -> keras.optimizers.Optimizer:
        """`images` is the number in an epoch, if that is not all."""
        updates = self.epochs * math.ceil((images or self._images) / BATCH)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, updates, warmup_target=0.02, warmup_steps=5
        )
        return keras.optimizers.AdamW(schedule, epsilon=1e-5, **options)


def _builder(options: argparse.Namespace) -> Any:
    import tensorflow_datasets as tfds

    from tf_accum.data import builders

    if options.idx_folder is not None:
        return builders.IdxFolder(options.idx_folder, data_dir=options.data_dir)
    return tfds.builder(options.dataset, data_dir=options.data_dir)
