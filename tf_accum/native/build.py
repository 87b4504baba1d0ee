"""Chooses between the CPU and the CUDA library, and builds it unless it is in the cache.

The lock only saves duplicate work, and the system releases it when its holder dies.
"""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tf_accum.native import cache, cuda, toolchain, trust
from tf_accum.native.compile import PARTIAL, make_library, report
from tf_accum.native.toolchain import BuildError

_ABANDONED_SECONDS = 24 * 60 * 60
_has_warned = False


def prebuilt_library() -> Path | None:
    """What `TF_ACCUM_LIBRARY` names."""
    chosen = os.environ.get("TF_ACCUM_LIBRARY")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else None


def cached_library() -> Path:
    """Where the library to use is, or will be. Builds nothing."""
    if prebuilt := prebuilt_library():
        return prebuilt
    gpu = toolchain.cuda_choice()
    if gpu is None:
        gpu = os.path.exists(cache.library_file(gpu=True)) or (
            toolchain.cuda_is_at_hand() and not os.path.exists(_failure_note())
        )
    return cache.library_file(gpu=gpu)


def build() -> Path:
    """Returns the library's path, after compiling it if it is not in the cache."""
    if prebuilt := prebuilt_library():
        return prebuilt
    gpu = toolchain.cuda_choice()
    if gpu is not None:
        return _provide(gpu=gpu)
    if os.path.exists(library := cache.library_file(gpu=True)):
        trust.check(library, cache.cache_dir())
        return library
    if not toolchain.cuda_is_at_hand():
        return _provide(gpu=False)

    note = _failure_note()
    try:
        if os.path.exists(note):
            raise BuildError(f"An earlier attempt failed; see {note}.")
        return _provide(gpu=True)
    except BuildError as error:
        failure = error
    # If this fails too then CUDA was not to blame, and deserves another try.
    library = _provide(gpu=False)
    with suppress(OSError), note.open("x", encoding="utf-8") as file:
        file.write(f"{failure}\n")
    warn_of_cpu_library(failure)
    return library


def warn_of_cpu_library(failure: BuildError | None = None) -> None:
    """Only the first call in a process warns, so a failed build is not also blamed on no nvcc."""
    global _has_warned
    if _has_warned:
        return
    _has_warned = True
    if failure:
        why = f"They could not be built; TF_ACCUM_CUDA=1 tries again, and 0 gives up. {failure}"
    elif prebuilt_library() or toolchain.cuda_choice() is False:
        why = "Unset TF_ACCUM_LIBRARY and TF_ACCUM_CUDA to have them built."
    else:
        why = f"They need nvcc. {cuda.INSTALL}"
    warnings.warn(
        "tf_accum's op library has no GPU kernels, so a GPU gets the slower portable component. "
        + why,
        RuntimeWarning,
        stacklevel=2,
    )


def _failure_note() -> Path:
    """A file that spares each later process a failing CUDA build, until the tools change."""
    tools = [os.environ.get(name, "") for name in ("NVCC", "NVCC_CCBIN", "CXX")]
    for find in (toolchain.nvcc, toolchain.compiler):
        with suppress(BuildError):
            for program in (find() or [])[:1]:
                tools += [os.path.realpath(program), str(os.path.getmtime(program))]
    return cache.library_file(gpu=True).with_suffix(f".{cache.digest(tools)}.failed")


def _provide(*, gpu: bool) -> Path:
    library = cache.library_file(gpu=gpu)
    trust.check(library, cache.cache_dir())
    # Unlike Path.exists, this does not raise for a folder that may not be entered.
    if os.path.exists(library):
        return library
    # Of a missing compiler and a read-only cache, the first is the better one to hear about.
    toolchain.compiler()
    try:
        trust.make_folder(library.parent)
        trust.check(library, cache.cache_dir())  # Another user may have made the folder first.
        with _locked(library.parent):
            if not library.exists():
                _remove_abandoned(library.parent)
                make_library(library, gpu=gpu)
    except OSError as error:
        raise BuildError(
            f"Cannot build in the cache folder {library.parent}: {error}. "
            "Set TF_ACCUM_CACHE_DIR to a folder that you can write to."
        ) from error
    return library


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / "build.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        report("waiting for another process that is building the op library")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed builds left. Not all of it, as some file systems do not share locks."""
    for partial in folder.glob(f"{PARTIAL}*"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(partial)
