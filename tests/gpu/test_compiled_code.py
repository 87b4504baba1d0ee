"""What nvcc makes of the kernels."""

import re

import pytest

from tf_accum.native import cuda

# The 16-byte loads and stores that each family of kernels needs at least, over all its members.
# A pack of 16-bit gradients has two accesses' worth of sums.
WIDE_ACCESSES = {
    "AddKernel": (10, 6),
    "DivideKernel": (6, 4),
    "NormKernel": (4, 0),
    "UpdateKernel": (100, 56),
    "AverageKernel": (4, 4),
    "AddRowsKernel": (10, 6),
    "MoveRowsKernel": (6, 4),
    "UpdateRowsKernel": (100, 56),
}


def wide(operation, code):
    return len(re.findall(rf"\b{operation}\.global\S*\.(?:v4\.[bfu]32|v2\.[bfu]64)\b", code))


def check_code(nvcc, run, folder, flags):
    report = run(
        nvcc,
        *flags,
        "--Werror=all-warnings",
        "--resource-usage",
        "--keep",
        f"--keep-dir={folder}",
        "-I.",
        "--fatbin",
        "cc/gpu/cuda_backend.cu",
        f"--output-file={folder / 'kernels.fatbin'}",
    )
    (ptx,) = (path.read_text() for path in folder.glob("*.ptx"))
    kernels = ptx.split(".entry ")[1:]
    targets = set(re.findall(r"for '(sm_\d+)'", report))

    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(frames) == len(kernels) * len(targets)
    assert set(frames) == {("0", "0")}
    # At most 64 lets 1,024 threads share a multiprocessor.
    assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 64
    for family, (loads, stores) in WIDE_ACCESSES.items():
        code = "".join(kernel for kernel in kernels if family in kernel.partition("(")[0])
        assert wide("ld", code) >= loads, family
        assert wide("st", code) >= stores, family
    # Atomics would make the results vary, and contraction would make them differ from the CPU's.
    assert not re.findall(r"^\s*(?:atom|red|fma)\.\S+", ptx, re.MULTILINE)
    return targets


def test_no_spills_wide_accesses_and_no_atomics(nvcc, run, tmp_path):
    flags = [re.sub(r"code=\[.*\]", "code=sm_90", flag) for flag in cuda.FLAGS]
    assert check_code(nvcc, run, tmp_path, flags) == {"sm_90"}


@pytest.mark.slow
def test_the_same_for_every_architecture(nvcc, run, tmp_path):
    assert check_code(nvcc, run, tmp_path, cuda.FLAGS) == {"sm_75", "sm_80", "sm_90"}
