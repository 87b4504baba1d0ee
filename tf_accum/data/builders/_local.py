"""The base of builders whose images are on this machine already."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

# TFDS logs a failure of its own imports, and then carries on empty.
if not hasattr(tfds, "core"):
    raise ImportError(
        "tensorflow-datasets failed to import; it has logged why. Beside TensorFlow 2.18 the usual "
        "cause is a protobuf mismatch, which `pip install 'tensorflow-metadata<1.18'` mends."
    )


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skips the look-up in cloud storage that a builder's constructor makes."""


class LocalImageBuilder(tfds.core.GeneratorBasedBuilder):
    """Builds an image-classification set from arrays, and never asks TFDS's bucket for it."""

    def __init__(self, *, data_dir: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        super().__init__(data_dir=data_dir and os.path.expanduser(data_dir), **kwargs)

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        """Writes the data set to `data_dir`, unless it is there. Nothing is downloaded."""
        config = (download_config or tfds.download.DownloadConfig()).replace(try_download_gcs=False)
        super().download_and_prepare(download_config=config, **kwargs)

    def _image_info(self, shape: tuple[int, ...], classes: int, description: str) -> Any:
        features = {
            "image": tfds.features.Image(shape=shape),
            "label": tfds.features.ClassLabel(num_classes=classes),
        }
        return _LocalInfo(
            builder=self,
            description=description,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _generate_examples(
        self, images: np.ndarray, labels: np.ndarray
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield index, {"image": image, "label": int(label)}
