"""Names the files in the cache after all that goes into them.

The compilers and the search paths are left out, so that a cache serves on another machine, and on
one with no compiler.
"""

import hashlib
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf

from tf_accum.native import toolchain
from tf_accum.native.toolchain import BuildError

_INCLUDE = re.compile(r'^#include "(cc/[^"]+)"', re.MULTILINE)


def cache_dir() -> Path:
    """`$TF_ACCUM_CACHE_DIR`, or else `tf_accum` in the user's cache folder."""
    try:
        if chosen := os.environ.get("TF_ACCUM_CACHE_DIR"):
            return Path(chosen).expanduser().absolute()
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError as error:
        raise BuildError(
            "There is no home folder to hold the cache. Set TF_ACCUM_CACHE_DIR to a full path."
        ) from error
    return Path(base).absolute() / "tf_accum"


def folder() -> Path:
    """The part of the cache that is for this TensorFlow."""
    return cache_dir() / f"tf-{tf.__version__}"


def library_file(*, gpu: bool) -> Path:
    objects = [object_file(source, gpu=gpu).name for source in toolchain.sources(gpu=gpu)]
    key = digest([*objects, *_portable(toolchain.link_flags())])
    return folder() / f"libtf_accum-{'cuda' if gpu else 'cpu'}-{key}.so"


def object_file(source: Path, *, gpu: bool) -> Path:
    texts: dict[Path, str] = {}
    pending = [source]
    while pending:
        path = pending.pop()
        if path in texts:
            continue
        try:
            texts[path] = path.read_text(encoding="utf-8")
        except OSError as error:
            raise BuildError(
                f"Cannot read the source {path}: {error.strerror}. Install tf-accum again."
            ) from error
        pending += [toolchain.source_root() / name for name in _INCLUDE.findall(texts[path])]
    build_id = [tf.__version__, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION]
    flags = _portable(toolchain.compile_flags(source, gpu=gpu))
    key = digest([*build_id, platform.machine(), *flags, *texts.values()])
    return folder() / f"{source.stem}-{key}.o"


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:16]


def _portable(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if not flag.startswith(("-I", "-L"))]
