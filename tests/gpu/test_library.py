"""The op library as it is built with nvcc. None of this needs a GPU or a driver."""

import ctypes
import os
import re

import pytest
import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import kernels, op_def_registry

from tests.gpu.waits import ON_DEVICE
from tf_accum import native
from tf_accum.native import toolchain


@pytest.fixture(scope="module")
def library(nvcc):
    if not native.has_gpu_kernels():
        if os.environ.get("TF_ACCUM_LIBRARY"):
            pytest.skip("TF_ACCUM_LIBRARY names a CPU-only library")
        if toolchain.cuda_choice() is False or not tf.test.is_built_with_cuda():
            pytest.skip("the GPU build is turned off, or this TensorFlow has no CUDA")
        pytest.fail("There is an nvcc, but the GPU build failed. TF_ACCUM_CUDA=1 shows why.")
    return native.library_path()


def ops() -> list[op_def_pb2.OpDef]:
    names = [name for name in dir(native.raw_ops) if name[0].isupper()]
    assert "AccumulatorApply" in names
    return [op_def_registry.get(f"TfAccum>{name}") for name in names]


def gpu_kernels(op):
    registered = kernels.get_registered_kernels_for_op(op.name).kernel
    return [kernel for kernel in registered if kernel.device_type == "GPU"]


def test_has_gpu_kernels_agrees_with_the_registrations():
    assert {len(gpu_kernels(op)) for op in ops()} == {int(native.has_gpu_kernels())}


def test_each_op_has_a_gpu_kernel_with_only_the_tensors_on_the_device(library):
    for op in ops():
        (kernel,) = gpu_kernels(op)
        arguments = {argument.name for argument in [*op.input_arg, *op.output_arg]}
        assert set(kernel.host_memory_arg) == arguments - ON_DEVICE, op.name


def test_it_neither_needs_nor_offers_any_part_of_cuda(library, run):
    assert not re.findall(r"NEEDED.*\[lib(?:cu|nv).*", run("readelf", "--dynamic", library))
    symbols = run("nm", "--dynamic", library)
    assert "tf_accum_stamp" in symbols
    assert not re.findall(r" (?:_*cuda|cu)[A-Z]\w+", symbols)


def test_it_loads_and_runs_with_no_driver(library):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        handle = native.raw_ops.ConditionalAccumulator(dtypes=[tf.float32], shapes=[[2]])
        assert native.raw_ops.AccumulatorNumAccumulated(handle=handle) == 0
    else:
        pytest.skip("this machine has a driver")
