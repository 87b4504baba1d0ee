"""Turns patterns into the paths of files, without opening any."""

import concurrent.futures
import os
import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

_SPECIAL = re.compile(r"[*?[\]\\]")


def match(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Returns each matching file once, in an order that is the same on every worker."""
    by_place: dict[str, str] = {}
    for pattern in map(os.fspath, patterns):
        found = _expand(os.path.expanduser(pattern)) or _expand(pattern)
        if not found:
            raise FileNotFoundError(
                f"No file matches {pattern!r}. If that is a TFDS name, pass `split` as well."
            )
        for path in sorted(found):
            # Not `abspath`, which drops a `..` that may follow a link.
            by_place.setdefault(path if "://" in path else str(Path(path).absolute()), path)
    paths = list(by_place.values())
    # On a remote file system each question about a file is a round trip.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for path, is_folder in zip(paths, pool.map(tf.io.gfile.isdir, paths), strict=True):
            if is_folder:
                raise IsADirectoryError(
                    f"{path!r} is a folder. Give a pattern for the files in it."
                )
    return paths


def _expand(pattern: str) -> list[str]:
    """Each part of the pattern stands for itself where a file or folder has that very name."""
    if tf.io.gfile.exists(pattern):
        return [pattern]
    parent, name = os.path.split(pattern)
    if not _SPECIAL.search(parent):
        return _glob(pattern)
    paths = []
    for folder in filter(tf.io.gfile.isdir, _expand(parent)):
        if tf.io.gfile.exists(path := os.path.join(folder, name)):
            paths.append(path)
        else:
            paths += _glob(os.path.join(_SPECIAL.sub(r"\\\g<0>", folder), name))
    return paths


def _glob(pattern: str) -> list[str]:
    try:
        return tf.io.gfile.glob(pattern)
    except tf.errors.NotFoundError:
        return []
