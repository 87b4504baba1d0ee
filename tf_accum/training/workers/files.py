"""Lets any number of workers save the same model to one path."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def renamed_when_whole(path: Any, *, overwrites: bool) -> Iterator[Any]:
    """Gives a path to write to in place of `path`. Files written beside it are moved too."""
    is_local = isinstance(path, str | os.PathLike) and "://" not in str(path)
    # An object store shows only whole files. Keras asks before it overwrites.
    if not is_local or (not overwrites and os.path.exists(path)):
        yield path
        return
    target = Path(path)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        yield os.path.join(folder, target.name)
        for written in sorted(Path(folder).rglob("*")):
            moved = target.parent / written.relative_to(folder)
            if written.is_dir():
                moved.mkdir(exist_ok=True)
            else:
                written.replace(moved.resolve())
