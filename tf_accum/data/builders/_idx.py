"""Finds and reads IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

_NAME = re.compile(r"(?!\.)(?:.*-)?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?")


def load_folder(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the images, `[count, height, width, channels]`, and the labels of each split."""
    paths = _find(folder)
    splits = {}
    for split in ("train", "test"):
        images, labels = paths.get((split, "images")), paths.get((split, "labels"))
        if images and labels:
            splits[split] = _load_pair(images, labels)
        elif images or labels:
            missing = "labels" if images else "images"
            raise FileNotFoundError(f"{images or labels} has no file of {missing} beside it.")
    if not splits:
        raise FileNotFoundError(
            f"{folder} has no IDX files named like train-images-idx3-ubyte and "
            "train-labels-idx1-ubyte, with or without .gz."
        )
    shapes = {split: images.shape[1:] for split, (images, _) in splits.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"The images in {folder} differ in shape between splits: {shapes}.")
    return splits


def _find(folder: Path) -> dict[tuple[str, str], Path]:
    paths: dict[tuple[str, str], Path] = {}
    # Sorted, so that a file comes before the archive that it was unpacked from.
    for path in sorted(folder.iterdir()):
        match = _NAME.fullmatch(path.name)
        if match and path.is_file():
            split, kind = "train" if match[1] == "train" else "test", match[2]
            first = paths.setdefault((split, kind), path)
            if first != path and _contents(first) != _contents(path):
                raise ValueError(
                    f"Both {first} and {path} could be the {split} {kind}, and they differ. "
                    "Keep one data set in a folder."
                )
    return paths


def _load_pair(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _read(images_path), _read(labels_path)
    if images.ndim == 3:
        images = images[..., np.newaxis]
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(
            f"{images_path} should hold grey or RGB images, but has shape {images.shape}."
        )
    if labels.shape != images.shape[:1]:
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} has shape {labels.shape}."
        )
    return images, labels


def _read(path: Path) -> np.ndarray:
    data = _contents(path)
    # The header is two zero bytes, a type code, the rank, and a big-endian uint32 for each axis.
    if len(data) < 4 or data[:3] != b"\x00\x00\x08":
        raise ValueError(
            f"{path} is not an IDX file of unsigned bytes: it starts with {data[:4]!r}."
        )
    start = 4 + 4 * data[3]
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
    expected = start + math.prod(shape)
    if len(data) != expected:
        raise ValueError(f"{path} has {len(data)} bytes, but its header calls for {expected}.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _contents(path: Path) -> bytes:
    data = path.read_bytes()
    # Not by suffix, because a browser may unpack a download and keep its name.
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from error
