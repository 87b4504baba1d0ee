"""Refuses a cache that somebody else could have written, since loading a library runs its code."""

import os
import shlex
import stat
from pathlib import Path

from tf_accum.native.toolchain import BuildError


def check(file: Path, cache: Path) -> None:
    """Raises BuildError unless only this user, a group or root can have written what is there.

    Args:
        file: One in a folder of `cache`. Neither needs to exist.
    """
    # A link counts where it leads.
    own = [Path(os.path.realpath(each)) for each in (cache, file.parent, file)]
    for path in own:
        _check_one(path, is_above=False)
    for path in dict.fromkeys(above for each in own for above in each.parents):
        _check_one(path, is_above=True)


def _check_one(path: Path, *, is_above: bool) -> None:
    try:
        status = path.stat()
    except OSError:
        return  # What cannot be reached cannot be loaded.
    mode, name = status.st_mode, shlex.quote(str(path))
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        return
    # Above the cache, owners differ for good reasons, as in a container. And a sticky folder, such
    # as /tmp, lets nobody replace another's entry.
    if status.st_uid not in (0, os.geteuid()) and not is_above:
        fault = f"belongs to another user (uid {status.st_uid})"
        mend = "It is built anew there, or you can copy a cache that you trust."
    elif mode & stat.S_IWOTH and not (is_above and mode & stat.S_ISVTX):
        fault = "can be written by all users"
        mend = f"Or, unless others need that, run `chmod o-w {name}` and empty the cache."
    else:
        return
    raise BuildError(
        f"{path} {fault}, so the op library could be anybody's code, and is not loaded. Set "
        f"TF_ACCUM_CACHE_DIR to a folder of your own. {mend}"
    )


def make_folder(folder: Path) -> None:
    """Makes it and any above it so that they pass `check`, whatever the umask."""
    for each in [*reversed(folder.parents), folder]:
        if not each.exists():
            each.mkdir(0o775, exist_ok=True)


def close_to_others(file: Path) -> None:
    file.chmod(file.stat().st_mode & ~stat.S_IWOTH)
