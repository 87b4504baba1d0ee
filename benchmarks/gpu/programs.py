"""Compiles the check's programs."""

import os
import runpy
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Importing it would import the package, and so TensorFlow.
_cuda = runpy.run_path(str(ROOT / "tf_accum" / "native" / "cuda.py"))


def find_nvcc() -> str:
    nvcc = _cuda["find_nvcc"]()
    if nvcc is None:
        raise LookupError("There is no nvcc. Install CUDA 12 or 13, or set NVCC.")
    return str(nvcc)


def build(nvcc: str, folder: Path) -> tuple[Path, Path]:
    """Returns the program `compare`, and the library that timing.py loads."""
    objects = []
    for source in ("cc/gpu/cuda_backend.cu", "benchmarks/gpu/cuda_rig.cu"):
        objects.append(str(folder / f"{Path(source).stem}.o"))
        _run([nvcc, *_cuda["FLAGS"], "-lineinfo", "-I.", "-c", source, "-o", objects[-1]])
    compiler = [*shlex.split(os.environ.get("CXX") or "g++"), "-std=c++17", "-O2", "-I."]
    rest = [*objects, *_cuda["runtime_flags"](nvcc), "-pthread", "-o"]
    compare, library = folder / "compare", folder / "timed_calls.so"
    _run([*compiler, "benchmarks/gpu/compare.cc", *rest, str(compare)])
    _run([*compiler, "-shared", "-fPIC", "benchmarks/gpu/timed_calls.cc", *rest, str(library)])
    return compare, library


def _run(command: list[str]) -> None:
    subprocess.run(command, cwd=ROOT, check=True)
