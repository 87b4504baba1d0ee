"""The sources, and the commands that compile them against the installed TensorFlow."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
_OLDEST_CUDA = 12


class BuildError(RuntimeError):
    """The op library could not be built or loaded. The message names the cause and the fix."""


def source_root() -> Path:
    """The folder that holds `cc/`: the package when installed, the checkout otherwise."""
    package = Path(__file__).resolve().parents[1]
    return package if (package / "cc" / "ops").is_dir() else package.parent


def sources(*, gpu: bool = False) -> list[Path]:
    """The files to compile: CUDA's first, so that a bad toolkit shows early, then the slowest."""
    patterns = [f"{folder}/*.cc" for folder in _TENSORFLOW_FOLDERS + _PLAIN_FOLDERS]
    paths: list[Path] = []
    for pattern in ["gpu/*.cu", *patterns] if gpu else patterns:
        found = sorted((source_root() / "cc").glob(pattern))
        if not found:
            raise BuildError(
                f"There are no sources at {source_root() / 'cc' / pattern}. Install tf-accum again."
            )
        paths += found
    return paths


def compile_flags(source: Path, *, gpu: bool = False) -> list[str]:
    """All but the project's include path and the file names."""
    if source.suffix == ".cu":
        return list(cuda.FLAGS)
    if source.parent.name in _PLAIN_FOLDERS:
        return [*_COMMON_FLAGS, "-O3"]
    flags = [*_COMMON_FLAGS, "-O2", "-w", *tf.sysconfig.get_compile_flags()]
    if gpu and source.parent.name == "kernels":
        flags.append("-DTF_ACCUM_WITH_CUDA")
    if source.name == "exports.cc":
        flags.append(f"-DTF_ACCUM_TENSORFLOW_VERSION={tf.__version__}")
    return flags


def link_flags() -> list[str]:
    return ["-shared", "-pthread", *tf.sysconfig.get_link_flags()]


def compiler() -> list[str]:
    """The C++ compiler's command: `$CXX`, or the first of the usual ones that exists."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise BuildError(f"CXX is {chosen!r}: {error}. Correct or unset it.") from error
        if not (found := shutil.which(program)):
            raise BuildError(f"CXX is {chosen!r}, which is not a program. Correct or unset it.")
        return [os.path.abspath(found), *arguments]
    for name in ("g++", "c++", "clang++"):
        if found := shutil.which(name):
            return [os.path.abspath(found)]
    raise BuildError(
        "No C++ compiler was found. Install one (on Debian or Ubuntu, `apt install g++`) or set "
        "CXX; or run `tf-accum build` where there is one and copy the cache here."
    )


def nvcc() -> list[str] | None:
    """The CUDA compiler's command, or None if there is none."""
    with _as_build_error():
        found = cuda.find_nvcc()
    return [found] if found else None


def cuda_commands() -> tuple[list[str], list[str]]:
    """The command that compiles CUDA sources, and the flags that link its objects."""
    command = nvcc()
    if command is None:
        raise BuildError(
            "GPU kernels need nvcc, which is not in CUDA_HOME, among pip's packages, on the PATH "
            f"or in /usr/local/cuda. {cuda.INSTALL} Or set NVCC."
        )
    with _as_build_error():
        major, minor = cuda.release(command[0])
        if major < _OLDEST_CUDA:
            raise BuildError(
                f"{command[0]} is from CUDA {major}.{minor}, but GPU kernels need "
                f"{_OLDEST_CUDA} or later. Set NVCC to a newer one."
            )
        runtime = cuda.runtime_flags(command[0])
    # Both halves must use one C++ library. nvcc takes only a bare program, not "ccache g++".
    host = compiler()
    if len(host) == 1 and not os.environ.get("NVCC_CCBIN"):
        command += ["--compiler-bindir", host[0]]
    return command, runtime


def cuda_choice() -> bool | None:
    """What `TF_ACCUM_CUDA` asks for, or None to leave it to the build."""
    value = os.environ.get("TF_ACCUM_CUDA", "")
    if value not in ("", "0", "1"):
        raise BuildError(f"TF_ACCUM_CUDA must be 0, 1 or unset, but is {value!r}.")
    return value == "1" if value else None


def cuda_is_at_hand() -> bool:
    """Whether there is an nvcc to try, and a TensorFlow that could use its work."""
    return tf.test.is_built_with_cuda() and bool(os.environ.get("NVCC") or nvcc())


@contextmanager
def _as_build_error() -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        raise BuildError(str(error)) from error
