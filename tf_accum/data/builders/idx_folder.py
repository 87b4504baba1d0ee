"""A data set from a folder of IDX files."""

import hashlib
import os
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from tf_accum.data.builders import _idx
from tf_accum.data.builders._local import LocalImageBuilder


class IdxFolder(LocalImageBuilder):
    """Images and labels laid out like MNIST's, plain or gzipped.

    `train-images-idx3-ubyte` and `train-labels-idx1-ubyte` make the split `train`; the same names
    with `t10k` or `test` make `test`. The prepared data is stored under a hash of the contents, so
    different data is never confused, even at the same path.

    Args:
        folder: The folder that holds the files.
        data_dir: Where TFDS keeps prepared data.

    Raises:
        FileNotFoundError: If the folder or a file is missing.
        ValueError: If a file is damaged or does not fit the others.

    Example:
        >>> builder = IdxFolder("/usr/share/datasets/fashion-mnist")
        >>> batches = tf_accum.read_dataset(builder, split="test", batch_size=8, is_training=False)
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self, folder: str | os.PathLike[str], *, data_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._arrays = _idx.load_folder(self._folder)
        digest = hashlib.sha256()
        for split, (images, labels) in self._arrays.items():
            digest.update(f"{split}{images.shape}".encode())
            digest.update(images.data)
            digest.update(labels.data)
        config = tfds.core.BuilderConfig(name=f"sha256_{digest.hexdigest()[:16]}")
        super().__init__(data_dir=data_dir, config=config)

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self._folder, "data_dir": self.data_dir_root}

    def __setstate__(self, state: dict[str, Any]) -> None:
        IdxFolder.__init__(self, **state)

    def _info(self) -> Any:
        images, _ = next(iter(self._arrays.values()))
        classes = 1 + max(int(labels.max()) for _, labels in self._arrays.values())
        return self._image_info(images.shape[1:], classes, "Images and labels from IDX files.")

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {split: self._generate_examples(*pair) for split, pair in self._arrays.items()}
