"""Runs the compilers. Each file is made under a temporary name and renamed when whole."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, run

import tensorflow as tf

from tf_accum.native import cache, cuda, toolchain, trust
from tf_accum.native.toolchain import BuildError

PARTIAL = "partial-"
# A file that includes TensorFlow's headers needs over a gigabyte to compile.
_MOST_JOBS = 4
# What a compiler says, and the fix. The first that matches counts.
_FIXES = {
    "No space left on device": "The disk is full. Free some, or move TF_ACCUM_CACHE_DIR or TMPDIR.",
    "Killed": "It was killed, most likely for lack of memory. Set TF_ACCUM_BUILD_JOBS=1.",
    "unsupported GNU version": "This nvcc needs an older g++. Set NVCC_CCBIN to one.",
    "Unsupported gpu architecture": "Set NVCC to the nvcc of CUDA 12 or 13.",
}


def make_library(library: Path, *, gpu: bool) -> None:
    """Compiles the objects that the cache lacks, and links them."""
    compiler = toolchain.compiler()
    nvcc, runtime = toolchain.cuda_commands() if gpu else ([], [])
    objects = {source: cache.object_file(source, gpu=gpu) for source in toolchain.sources(gpu=gpu)}
    for source, path in objects.items():
        # Such an object works only with the runtime of the toolkit that made it.
        if source.suffix == ".cu":
            toolkit = cache.digest([*nvcc, *runtime, str(cuda.release(nvcc[0]))])
            objects[source] = path.with_suffix(f".{toolkit}.o")
    for path in objects.values():
        trust.check(path, cache.cache_dir())
    missing = [source for source, path in objects.items() if not path.exists()]
    jobs = _jobs()
    kind = "with GPU kernels" if gpu else "for the CPU"
    report(f"compiling the op library {kind}, for TensorFlow {tf.__version__}; this happens once")

    def compile_one(source: Path) -> Path:
        # Relative names, because nvcc splits a path at each comma.
        name = str(source.relative_to(toolchain.source_root()))
        program = nvcc if source.suffix == ".cu" else compiler
        flags = toolchain.compile_flags(source, gpu=gpu)
        _make(objects[source], [*program, *flags, "-I.", "-c", name], f"compile {name}")
        return source

    with ThreadPoolExecutor(jobs) as pool:
        futures = [pool.submit(compile_one, source) for source in missing]
        try:
            for done, future in enumerate(as_completed(futures), 1):
                report(f"[{done}/{len(missing)}] {future.result().name}")
        finally:
            pool.shutdown(cancel_futures=True)
    # TensorFlow has CUDA symbols of its own, so our runtime must come before it.
    inputs = [*map(str, objects.values()), *runtime, *toolchain.link_flags()]
    _make(library, [*compiler, *inputs], "link")
    report(f"built {library}")


def report(message: str) -> None:
    print(f"tf_accum: {message}", file=sys.stderr, flush=True)


def _jobs() -> int:
    chosen = os.environ.get("TF_ACCUM_BUILD_JOBS")
    if not chosen:
        return min(os.cpu_count() or 1, _MOST_JOBS)
    if not chosen.isdecimal() or int(chosen) < 1:
        raise BuildError(f"TF_ACCUM_BUILD_JOBS must be 1 or more, but is {chosen!r}.")
    return int(chosen)


def _make(target: Path, command: list[str], action: str) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=PARTIAL) as folder:
        partial = Path(folder) / target.name
        try:
            result = run(
                [*command, "-o", str(partial)],
                cwd=toolchain.source_root(),
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(
                f"Cannot run {command[0]}: {error.strerror}. Set CXX to a compiler that runs."
            ) from error
        if result.returncode != 0 or not partial.exists():
            output = result.stdout if result.returncode != -9 else f"{result.stdout}Killed"
            raise BuildError(
                f"{command[0]} failed to {action} for TensorFlow {tf.__version__} (exit status "
                f"{result.returncode}). {_fix(action, output)} Its output ends:\n{output[-4000:]}"
            )
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        trust.close_to_others(partial)
        partial.replace(target)


def _fix(action: str, output: str) -> str:
    for symptom, fix in _FIXES.items():
        if symptom in output:
            return fix
    if action.endswith(".cu"):
        return "It needs CUDA 12 or 13 and a g++ that suits it; set NVCC or NVCC_CCBIN to choose."
    return "It needs C++17; set CXX to choose another compiler."
