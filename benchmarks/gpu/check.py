"""Checks the CUDA kernels on a GPU, and times them. Needs nvcc, a GPU and PyTorch.

Run it from the checkout as `python3 -m benchmarks.gpu.check`. It fails if a result is wrong, if
compute-sanitizer finds a fault, or if an H100 misses a target.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import programs
from benchmarks.gpu.shapes import MODELS
from benchmarks.gpu.targets import targets

_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_HUGE_BYTES = 13 * 2**30


def check(folder: Path, *, timed: bool) -> dict[str, str]:
    """The outcome of each step. One that went wrong is "FAILED"."""
    nvcc = programs.find_nvcc()
    try:
        import torch
    except ImportError as error:
        raise LookupError(f"Cannot import PyTorch ({error}). Install its CUDA build.") from error
    if not torch.cuda.is_available():
        raise LookupError(f"PyTorch {torch.__version__} sees no GPU, so nothing was checked.")
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, {nvcc}", flush=True)

    compare, library = programs.build(nvcc, folder)
    outcomes = {"float64 reference": _run(compare)}
    outcomes["more than 2^31 elements"] = (
        _run(compare, "huge")
        if torch.cuda.mem_get_info()[0] >= _HUGE_BYTES
        else "not run: it needs 13 GiB of free GPU memory"
    )
    sanitizer = _find_sanitizer(nvcc)
    for tool in _SANITIZERS:
        outcomes[f"compute-sanitizer {tool}"] = (
            _run(sanitizer, "--tool", tool, "--error-exitcode", "1", compare)
            if sanitizer
            else "not run: compute-sanitizer is not installed"
        )
    if timed and "FAILED" not in outcomes.values():
        outcomes |= _time(library, binding="H100" in card)
    return outcomes


def _find_sanitizer(nvcc: str) -> str | None:
    name = "compute-sanitizer"
    places = (Path(nvcc).resolve().with_name(name), name, f"/usr/local/cuda/bin/{name}")
    return next(filter(None, (shutil.which(str(place)) for place in places)), None)


def _run(*command: str | Path) -> str:
    print("\n$", *command, flush=True)
    return "passed" if subprocess.run(command).returncode == 0 else "FAILED"


def _time(library: Path, *, binding: bool) -> dict[str, str]:
    from benchmarks.gpu import timing

    outcomes = {}
    for model, sizes in MODELS.items():
        seconds = timing.measure(library, sizes)
        print(f"\n{model}: {len(sizes)} tensors, {sum(sizes):,} elements")
        for name, value in seconds.items():
            print(f"  {name:<16}{value * 1e6:10.1f} us")
        missed = "FAILED" if binding else "missed, but the target is for an H100"
        for target in targets(model, seconds):
            step = f"{model}: {target.name} is {target.ratio:.2f}, target {target.least}"
            outcomes[step] = "met" if target.met else missed
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-timing", action="store_true", help="check the results only")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="tf-accum-gpu-check-") as folder:
            outcomes = check(Path(folder), timed=not arguments.no_timing)
    except (LookupError, OSError, subprocess.CalledProcessError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    print()
    for step, outcome in outcomes.items():
        print(f"{step}: {outcome}")
    return int("FAILED" in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
