"""Keeps a second run out of a folder, with a lock that the kernel drops when its holder dies."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from typing import BinaryIO

_NAME = ".lock"
_CANNOT_LOCK = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
_open: set[BinaryIO] = set()


@contextlib.contextmanager
def locked(folder: str) -> Iterator[bool]:
    """Gives whether the lock is held, which it is not where the file system has no locks."""
    if "://" in folder:
        yield False
        return
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, _NAME), "ab") as file:
        _open.add(file)
        try:
            yield _take(file, folder)
        finally:
            _open.discard(file)


def remove(folder: str) -> None:
    """For the lock's holder, once it has nothing more to write."""
    if "://" not in folder:
        os.remove(os.path.join(folder, _NAME))


def _take(file: BinaryIO, folder: str) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its holder may have just removed it. A third run could then lock another of this name.
        if not os.fstat(file.fileno()).st_nlink:
            raise BlockingIOError
    except BlockingIOError:
        raise RuntimeError(
            f"{folder} is in use: another run is training in it, and holds its lock. Stop that "
            "run, or use another folder. Nothing was trained or written."
        ) from None
    except OSError as error:
        if error.errno not in _CANNOT_LOCK:
            raise
        return False
    return True


def _close_in_child() -> None:
    """A forked child shares its parent's lock, and would keep it after the parent has gone."""
    while _open:
        _open.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
