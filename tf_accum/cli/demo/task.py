"""The demo's data and model."""

import argparse
import functools
from typing import Any

import keras
import tensorflow as tf

import tf_accum

LOSS = "sparse_categorical_crossentropy"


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
        self._parser = functools.partial(
            tf_accum.ImageClassificationParser, image_key=image, label_key=label, size=size
        )
        self._classes = features[label].num_classes
        self._read("train", 1, is_training=False)  # Prepares the data.
        splits = self._builder.info.splits
        # Where a set has both, its test labels are often withheld.
        held_out = [name for name in ("validation", "test") if name in splits]
        self._train, self._test = (
            ("train", *held_out[:1]) if held_out else ("train[:90%]", "train[90%:]")
        )
        self.examples = splits[self._train].num_examples

    def training_data(self, batch_size: int, epochs: int, max_shift: int = 0) -> tf.data.Dataset:
        return self._read(self._train, batch_size, max_shift, is_training=True, epochs=epochs)

    def test_data(self) -> tf.data.Dataset:
        return self._read(self._test, 256, is_training=False)

    def _read(
        self, split: str, batch_size: int, max_shift: int = 0, **options: Any
    ) -> tf.data.Dataset:
        parser = self._parser(max_shift=max_shift)
        return tf_accum.read_dataset(
            self._builder, split=split, batch_size=batch_size, parser=parser, **options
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


def _builder(options: argparse.Namespace) -> Any:
    import tensorflow_datasets as tfds

    from tf_accum.data import builders

    if options.idx_folder is not None:
        return builders.IdxFolder(options.idx_folder, data_dir=options.data_dir)
    return tfds.builder(options.dataset, data_dir=options.data_dir)
