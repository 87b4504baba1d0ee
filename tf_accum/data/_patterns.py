"""Turns patterns into the paths of files, without opening any."""

import concurrent.futures
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

_SPECIAL = re.compile(r"[*?[\]\\]")


def match(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Returns each matching file once, in an order that is the same on every worker."""
    paths: dict[str, None] = {}
    for pattern in [os.fspath(pattern) for pattern in patterns]:
        found = _expand(os.path.expanduser(pattern)) or _expand(pattern)
        if not found:
            raise FileNotFoundError(
                f"No file matches {pattern!r}. If that is a TFDS name, pass `split` as well."
            )
        paths.update(dict.fromkeys(sorted(found)))
    # On a remote file system each question about a file is a round trip.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for path, is_folder in zip(paths, pool.map(tf.io.gfile.isdir, paths), strict=True):
            if is_folder:
                raise IsADirectoryError(
                    f"{path!r} is a folder. Give a pattern for the files in it."
                )
    return list(paths)


def repeats(paths: Sequence[str]) -> Iterator[str]:
    """Describes the first file that is among `paths` under two spellings.

    Dropping one would change the number of files, which a stored iterator relies on.
    """
    spellings: dict[Path, str] = {}
    for path in paths:
        if (first := spellings.setdefault(Path(path).absolute(), path)) != path:
            yield (
                f"{first!r} and {path!r} are one file, which will be read twice in each epoch. "
                "Start every pattern from the same folder, written the same way."
            )
            return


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
