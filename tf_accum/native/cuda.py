"""Finds the CUDA toolkit, and says how to compile with it.

`make gpu-check` runs this file where there is no TensorFlow, so it imports nothing of the package.
"""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

# Code for sm_80 also runs on sm_86 and sm_89, and the driver compiles the PTX for later GPUs.
# Without contraction the kernels round as the CPU's do.
FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--fmad=false",
    "--compiler-options=-fPIC,-ffp-contract=off",
    "--generate-code=arch=compute_75,code=[sm_75,sm_80,sm_90,compute_75]",
)
INSTALL = "Install tf-accum with its `cuda` extra, or CUDA 12 or 13."
_RUNTIME = "libcudart_static.a"


def find_nvcc() -> str | None:
    """`$NVCC`, or else the first in `$CUDA_HOME`, from pip, on the PATH or in /usr/local/cuda.

    Raises:
        LookupError: `$NVCC` is not a program.
    """
    if chosen := os.environ.get("NVCC"):
        candidates = [chosen]
    else:
        home = os.environ.get("CUDA_HOME")
        candidates = [f"{home}/bin/nvcc"] if home else []
        candidates += [*_from_pip(), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for candidate in candidates:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    if chosen:
        raise LookupError(f"NVCC is {chosen!r}, which is not a program. Correct or unset it.")
    return None


def _from_pip() -> list[str]:
    """Other packages install nvcc without the headers that it needs, and then it does not count."""
    try:
        metadata.distribution("nvidia-cuda-cccl")
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return []
    return [str(file.locate()) for file in files if file.match("bin/nvcc")]


def release(nvcc: str) -> tuple[int, int]:
    """The toolkit's major and minor version.

    Raises:
        LookupError: `nvcc` does not tell.
    """
    output = _ask(nvcc, "--version")
    found = re.search(r"release (\d+)\.(\d+)", output)
    if not found:
        raise LookupError(
            f"`{nvcc} --version` names no CUDA release, but says {output[-500:].strip()!r}. "
            "Set NVCC to the nvcc of CUDA 12 or 13."
        )
    return int(found[1]), int(found[2])


def runtime_flags(nvcc: str) -> list[str]:
    """What a C++ compiler needs to link objects from `nvcc`.

    The runtime is static and private. So the result loads where there is no CUDA at all, and does
    not meet the runtime of TensorFlow or PyTorch, which may be of another release.

    Raises:
        LookupError: The toolkit lacks its static runtime.
    """
    # `nvcc` may be a wrapper far from its toolkit, so only it can say where that is.
    settings = _ask(nvcc, "--dryrun", "--compile", "--x=cu", os.devnull)
    folders = [Path(folder) for folder in re.findall(r'"-L([^"]+)"', settings)]
    for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        folders += [Path(top, "lib64"), Path(top, "lib")]
    folders += sorted(Path("/usr/lib").glob("*-linux-gnu"))
    for folder in folders:
        if (folder / _RUNTIME).is_file():
            return [str(folder / _RUNTIME), f"-Wl,--exclude-libs,{_RUNTIME}", "-ldl", "-lrt"]
    raise LookupError(
        f"The toolkit of {nvcc} has no {_RUNTIME} in {', '.join(map(str, folders))}. "
        "Install its cudart development package, or set NVCC to the nvcc of a whole toolkit."
    )


def _ask(*command: str) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise LookupError(
            f"Cannot run {command[0]}: {error.strerror}. Set NVCC to one that runs."
        ) from error
    return result.stdout + result.stderr
