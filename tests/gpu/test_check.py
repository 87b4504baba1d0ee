"""The parts of `make gpu-check` that need no GPU."""

import ctypes
import ctypes.util
import subprocess
import sys

import pytest

from benchmarks.gpu import programs
from benchmarks.gpu.shapes import MODELS
from benchmarks.gpu.targets import targets

LEVEL = {
    "copy": 2.0,
    "add": 3.0,
    "torch add": 3.0,
    "add each": 15.0,
    "torch add each": 20.0,
    "adamw": 7.0,
    "torch adamw": 7.0,
}


def test_the_models_have_their_known_sizes():
    assert {name: (len(sizes), sum(sizes)) for name, sizes in MODELS.items()} == {
        "ResNet-50": (161, 25_557_032),
        "BERT-base": (199, 109_482_240),
        "LoRA": (400, 2_457_600),
    }


@pytest.mark.parametrize(
    ("model", "change", "missed"),
    [
        ("BERT-base", {"copy": 1.71}, []),
        ("BERT-base", {"copy": 1.69}, ["add bandwidth / copy's"]),
        ("LoRA", {"copy": 0.1}, []),
        ("LoRA", {"torch add each": 14.0}, ["one launch a tensor / ours"]),
        ("ResNet-50", {"torch add": 2.9}, ["torch._foreach_add_ time / ours"]),
        ("ResNet-50", {"adamw": 7.1}, ["PyTorch fused AdamW time / ours"]),
    ],
)
def test_targets(model, change, missed):
    assert [target.name for target in targets(model, LEVEL | change) if not target.met] == missed


def test_it_needs_no_tensorflow_and_fails_clearly_without_nvcc(monkeypatch):
    monkeypatch.setenv("NVCC", "/no/such/nvcc")
    result = subprocess.run(
        [sys.executable, "-S", "-m", "benchmarks.gpu.check"],
        cwd=programs.ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "NVCC is '/no/such/nvcc', which is not a program" in result.stderr


@pytest.mark.slow
def test_its_programs_link_and_report_a_missing_driver(nvcc, tmp_path):
    compare, library = programs.build(nvcc, tmp_path)
    if ctypes.util.find_library("cuda"):
        pytest.skip("they link, and this machine has a driver")
    result = subprocess.run([compare, "add"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout.startswith("FAILED  add: CUDA:")

    add = ctypes.CDLL(str(library)).add
    add.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_double]
    add.restype = ctypes.c_char_p
    tensor = (ctypes.c_int64 * 6)(1)
    assert b"has no CUDA stream" in add(None, tensor, 1, 1.0)
    assert b"Install the NVIDIA driver" in add(1, tensor, 1, 1.0)
