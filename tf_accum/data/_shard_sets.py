"""Notices that a set of files named like `train-00001-of-00003` is incomplete."""

import collections
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

_NAME = re.compile(r"(?s)(.*?)(\d+)-of-(\d+)(.*)")

# What may differ between the endings of one set's names: a hash, and a mark of compression.
_OWN_ENDING = re.compile(r"^-[0-9a-f]{8,}|\.(gz|gzip|zlib|zz)$")

_MOST_NAMED = 5


class _Set(NamedTuple):
    start: str
    total: str
    ending: str


def gaps(paths: Sequence[str]) -> Iterator[str]:
    """Describes each set among `paths` that lacks files.

    A file that is in its folder is not lacking, since the caller has chosen to leave it out.
    """
    sets: dict[_Set, dict[str, set[str]]] = collections.defaultdict(dict)
    for folder, name in map(os.path.split, paths):
        if parsed := _parse(name):
            sets[parsed[0]].setdefault(folder, set()).add(parsed[1])
    for which, folders in sets.items():
        total = int(which.total)
        # One set may be spread over several folders.
        if sum(map(len, folders.values())) == len(set().union(*folders.values())) == total:
            continue
        for folder, numbers in folders.items():
            if len(numbers) < total:
                numbers = numbers | _numbers_in(folder, which)
            if len(numbers) < total:
                yield _describe(folder, which, numbers)


def _parse(name: str) -> tuple[_Set, str] | None:
    """Returns a file's set and its number, as written."""
    parts = _NAME.fullmatch(name)
    return (_Set(parts[1], parts[3], _OWN_ENDING.sub("", parts[4])), parts[2]) if parts else None


def _numbers_in(folder: str, which: _Set) -> set[str]:
    try:
        names = tf.io.gfile.listdir(folder or ".")
    except tf.errors.PermissionDeniedError:  # Files can be readable where a listing is not.
        return set()
    return {number for other, number in filter(None, map(_parse, names)) if other == which}


def _describe(folder: str, which: _Set, numbers: set[str]) -> str:
    total, present, width = int(which.total), set(map(int, numbers)), min(map(len, numbers))
    first = int(total in present and 0 not in present)  # Some tools count from 1.
    absent = (number for number in range(first, first + total) if number not in present)
    named = [f"{n:0{width}}-of-{which.total}" for n in itertools.islice(absent, _MOST_NAMED)]
    lacking = total - len(numbers)
    more = f" and {lacking - len(named)} more" if lacking > len(named) else ""
    pattern = os.path.join(folder, f"{which.start}*-of-{which.total}*")
    return (
        f"The set {pattern!r} lacks {lacking} of its {total} files: {', '.join(named)}{more}. "
        "Their records will not be read."
    )
