"""The sources, and the commands that compile them against the installed TensorFlow."""

import os
import shlex
import shutil
from pathlib import Path

import tensorflow as tf

from tf_accum.native import cuda

# Without contraction every instruction set rounds alike. The two "-fno" flags change no result;
# they let loops with square roots and comparisons vectorise.
_COMMON_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-DNDEBUG",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
)
_PLAIN_FOLDERS = ("cpu", "state")
_TENSORFLOW_FOLDERS = ("kernels", "ops")


class BuildError(RuntimeError):
    """The op library could not be built or loaded. The message names the cause and the fix."""


def source_root() -> Path:
    """The folder that holds `cc/`: the package when installed, the checkout otherwise."""
    package = Path(__file__).resolve().parents[1]
    return package if (package / "cc" / "ops").is_dir() else package.parent


def sources() -> list[Path]:
    """The files to compile, slowest first."""
    root = source_root() / "cc"
    folders = _TENSORFLOW_FOLDERS + _PLAIN_FOLDERS
    return [path for folder in folders for path in sorted((root / folder).glob("*.cc"))]


def compile_flags(source: Path) -> list[str]:
    """All but the project's include path and the file names."""
    if source.parent.name in _PLAIN_FOLDERS:
        return [*_COMMON_FLAGS, "-O3"]
    flags = [*_COMMON_FLAGS, "-O2", "-w", *tf.sysconfig.get_compile_flags()]
    if source.name == "exports.cc":
        flags.append(f"-DTF_ACCUM_TENSORFLOW_VERSION={tf.__version__}")
    return flags


def link_flags() -> list[str]:
    return ["-shared", "-pthread", *tf.sysconfig.get_link_flags()]


def compiler() -> list[str]:
    """The C++ compiler's command: `$CXX`, or the first of the usual ones that exists."""
    chosen = os.environ.get("CXX", "").strip()
    if chosen:
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if not shutil.which(command[0]):
            raise BuildError(f"CXX is {chosen!r}, which is not a program. Correct or unset it.")
        return command
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError(
        "No C++ compiler was found. Install one (on Debian or Ubuntu, `apt install g++`) or set "
        "CXX; or run `tf-accum build` where there is one and copy the cache here."
    )


def nvcc() -> list[str] | None:
    """The CUDA compiler's command, or None if there is none."""
    try:
        found = cuda.find_nvcc()
    except LookupError as error:
        raise BuildError(str(error)) from error
    return [found] if found else None
