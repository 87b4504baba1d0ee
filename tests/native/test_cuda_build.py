"""The choice between the CPU and the CUDA library."""

import ctypes
import os

import pytest

from tf_accum.native import toolchain

BAD_NVCC = 'case "$*" in *.cu*) echo "unsupported GNU version"; exit 1;; esac'


@pytest.fixture
def nvcc(site):
    return site.install("nvcc")


def kind(library):
    return library.name.split("-")[1]


def test_without_nvcc_it_is_for_the_cpu_and_says_nothing_of_it(site):
    assert kind(site.build()) == "cpu"
    assert "Warning" not in site.messages
    assert "CUDA" not in "".join(site.calls())


def test_with_nvcc_it_has_gpu_kernels(site, nvcc):
    assert site.build() == site.predicted
    assert kind(site.predicted) == "cuda"
    *compiled, linked = site.calls()
    assert [call for call in compiled if "gpu.cu" in call and "sm_75" in call]
    assert [call for call in compiled if "kernels.cc" in call and "-DTF_ACCUM_WITH_CUDA" in call]
    assert str(site.root / "bin/../lib64/libcudart_static.a") in linked


@pytest.mark.slow
def test_a_real_nvcc_copes_with_spaces(site):
    if not (real := toolchain.nvcc()):
        pytest.skip("there is no nvcc")
    library = site.build(NVCC=real[0], PATH=os.environ["PATH"], TF_ACCUM_CUDA="1")
    assert ctypes.CDLL(str(library))._Z3gpuv


def test_nvcc_is_found_through_cuda_home(site, nvcc):
    cxx = str(site.root / "bin/g++")
    assert kind(site.build(PATH="/nowhere", CXX=cxx, CUDA_HOME=str(site.root))) == "cuda"


def install_extra(site, *, headers=True):
    site.pip_install("nvidia-cuda-nvcc", "nvidia/cu13/bin/ptxas", "nvidia/cu13/bin/nvcc")
    site.pip_install("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart_static.a")
    if headers:
        site.pip_install("nvidia-cuda-cccl")


def uses_the_extra(site, **variables):
    assert kind(site.build(**variables)) == "cuda"
    return "nvidia/cu13/bin/../lib/libcudart_static.a" in site.calls()[-1]


def test_the_cuda_extra_needs_no_other_toolkit(site):
    install_extra(site)
    assert uses_the_extra(site)


def test_the_extra_comes_before_the_path_and_after_cuda_home(site, nvcc):
    install_extra(site)
    assert uses_the_extra(site)
    assert not uses_the_extra(site, CUDA_HOME=str(site.root), TF_ACCUM_CACHE_DIR=str(site.root))


def test_an_nvcc_from_pip_without_its_headers_is_passed_over(site, nvcc):
    install_extra(site, headers=False)
    assert not uses_the_extra(site)


@pytest.mark.parametrize("variables", [{"TF_ACCUM_CUDA": "0"}, {"TF_CPU_ONLY": "1"}])
def test_nvcc_is_passed_over(site, nvcc, variables):
    assert kind(site.build(**variables)) == kind(site.predicted) == "cpu"
    assert "Warning" not in site.messages


def test_zero_passes_over_a_cached_cuda_library(site, nvcc):
    assert [kind(site.build()), kind(site.build(TF_ACCUM_CUDA="0"))] == ["cuda", "cpu"]


def test_a_new_nvcc_upgrades_a_cpu_library(site):
    site.build()
    site.install("nvcc")
    assert kind(site.build()) == "cuda"


def test_another_toolkit_does_not_reuse_the_object(site, nvcc):
    site.build().unlink()
    site.calls()
    site.build(CUDA_RELEASE="13.0")
    compiled, _ = site.calls()
    assert "gpu.cu" in compiled


def test_a_failed_automatic_build_warns_falls_back_and_is_not_repeated(site, nvcc):
    library = site.build(HOOK=BAD_NVCC, USES_GPU="")
    assert kind(library) == "cpu" and library == site.predicted
    assert site.messages.count("RuntimeWarning") == 1 and "NVCC_CCBIN" in site.messages
    site.calls()

    assert site.build() == library
    assert not site.calls()
    (note,) = site.cache.glob("*/*.failed")
    assert str(note) in site.messages and "unsupported GNU version" in note.read_text()

    assert site.build(TF_ACCUM_CUDA="1") == site.build() != library


def test_a_changed_nvcc_gets_another_try(site, nvcc):
    site.build(HOOK=BAD_NVCC)
    os.utime(nvcc, (0, 0))
    assert kind(site.build()) == "cuda"


def test_cuda_is_not_blamed_when_nothing_builds(site, nvcc):
    site.failure(HOOK="exit 1")
    assert kind(site.build()) == "cuda"


def test_a_wrong_nvcc_variable_falls_back(site):
    assert kind(site.build(NVCC="no-such")) == "cpu"
    assert "NVCC is 'no-such'" in site.messages


def test_a_read_only_cpu_library_serves_beside_nvcc(site, freeze):
    library = site.build()
    site.install("nvcc")
    assert site.build(prefix=freeze()) == library
    assert "Cannot build in the cache folder" in site.messages


@pytest.mark.parametrize(
    ("variables", "cause", "fix"),
    [
        ({"HOOK": BAD_NVCC}, "failed to compile cc/gpu/gpu.cu", "Set NVCC_CCBIN"),
        ({"NVCC": "no-such"}, "not a program", "unset it"),
        ({"CUDA_RELEASE": "11.8"}, "is from CUDA 11.8", "Set NVCC to a newer one"),
        ({"CUDA_RELEASE": "unknown"}, "names no CUDA release", "Set NVCC"),
    ],
)
def test_a_demanded_build_fails_with_cause_and_fix(site, nvcc, variables, cause, fix):
    message = site.failure(TF_ACCUM_CUDA="1", **variables)
    assert cause in message and fix in message


def test_a_demanded_build_needs_nvcc(site):
    assert "GPU kernels need nvcc" in site.failure(TF_ACCUM_CUDA="1")
