"""Builds the library into a cache that concurrent and killed builds cannot damage.

Each file is made under a temporary name and renamed when whole, and is named after all that went
into it. The lock only saves duplicate work, and the system releases it when its holder dies.
"""

import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import filelock
import tensorflow as tf

from tf_accum.native import toolchain
from tf_accum.native.toolchain import BuildError

_INCLUDE = re.compile(r'^#include "(cc/[^"]+)"', re.MULTILINE)


def cache_dir() -> Path:
    if chosen := os.environ.get("TF_ACCUM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tf_accum"


def cached_library() -> Path:
    """Where the library for this TensorFlow, these flags and these sources is, or will be."""
    key = _digest([*map(_object_key, toolchain.sources()), *_portable(toolchain.link_flags())])
    return cache_dir() / f"tf-{tf.__version__}" / f"libtf_accum-{key}.so"


def build() -> Path:
    """Returns the library's path, after compiling it if it is not in the cache."""
    library = cached_library()
    if library.exists():
        return library
    compiler = toolchain.compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(library.parent / "build.lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _report("waiting for another process that is building the op library")
            lock.acquire()
        try:
            if not library.exists():
                _compile_and_link(compiler, library)
        finally:
            lock.release()
    except OSError as error:
        raise BuildError(
            f"Cannot build in the cache folder {library.parent}: {error}. "
            "Set TF_ACCUM_CACHE_DIR to a folder that you can write to."
        ) from error
    return library


def _compile_and_link(compiler: list[str], library: Path) -> None:
    objects = {
        source: library.parent / f"{source.stem}-{_object_key(source)}.o"
        for source in toolchain.sources()
    }
    missing = [source for source, path in objects.items() if not path.exists()]
    _report(f"compiling the op library for TensorFlow {tf.__version__}; this happens once")

    def compile_one(source: Path) -> Path:
        flags = [*toolchain.compile_flags(source), f"-I{toolchain.source_root()}"]
        _make(objects[source], [*compiler, *flags, "-c", str(source)], f"compile {source.name}")
        return source

    # A file that includes TensorFlow's headers needs over a gigabyte to compile.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        jobs = [pool.submit(compile_one, source) for source in missing]
        try:
            for done, job in enumerate(as_completed(jobs), 1):
                _report(f"[{done}/{len(missing)}] {job.result().name}")
        finally:
            pool.shutdown(cancel_futures=True)
    _make(library, [*compiler, *map(str, objects.values()), *toolchain.link_flags()], "link")
    _report(f"built {library}")


def _make(target: Path, command: list[str], action: str) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="partial-") as folder:
        partial = Path(folder) / target.name
        result = subprocess.run(
            [*command, "-o", str(partial)], capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0 or not partial.exists():
            raise BuildError(
                f"{command[0]} failed to {action} for TensorFlow {tf.__version__} (exit status "
                f"{result.returncode}). It needs C++17 and about 2 GB of memory; set CXX to "
                f"choose another compiler. Its output ends:\n{result.stderr[-4000:]}"
            )
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)


def _object_key(source: Path) -> str:
    texts: dict[Path, str] = {}
    pending = [source]
    while pending:
        path = pending.pop()
        if path not in texts:
            texts[path] = path.read_text(encoding="utf-8")
            pending += [toolchain.source_root() / name for name in _INCLUDE.findall(texts[path])]
    build_id = [tf.__version__, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION]
    flags = _portable(toolchain.compile_flags(source))
    return _digest([*build_id, platform.machine(), *flags, *texts.values()])


def _portable(flags: Iterable[str]) -> list[str]:
    """Drops the search paths, so that a cache can move to another machine."""
    return [flag for flag in flags if not flag.startswith(("-I", "-L"))]


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _report(message: str) -> None:
    print(f"tf_accum: {message}", file=sys.stderr, flush=True)
