import pytest
import tensorflow as tf

from tf_accum.native import raw_ops


@pytest.fixture(autouse=True)
def on_cpu():
    with tf.device("CPU:0"):
        yield


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request):
    before = raw_ops.CpuInstructionSet()
    if request.param.encode() not in before.available.numpy():
        pytest.skip(f"This CPU has no {request.param}.")
    assert raw_ops.CpuInstructionSet(use=request.param).current == request.param
    yield request.param
    raw_ops.CpuInstructionSet(use=before.current.numpy())
