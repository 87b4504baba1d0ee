import numpy as np
import pytest
import tensorflow as tf

from tf_accum.saved_tensors import saved_tensors_hooks

MODES = {
    "eager": lambda function: function,
    "graph": tf.function,
    "xla": tf.function(jit_compile=True),
}


@pytest.fixture(params=["eager", "graph"])
def run(request):
    """Turns a function into one that runs eagerly or as a graph."""
    return MODES[request.param]


@pytest.fixture(params=list(MODES))
def run_anywhere(request):
    """The same, under XLA too."""
    return MODES[request.param]


@pytest.fixture
def packed():
    """The shape of each tensor that `lossless` has packed."""
    return []


@pytest.fixture
def lossless(packed):
    """Hooks that lose nothing, and give wrong gradients if only one of them runs."""

    def pack(x):
        packed.append(tuple(x.shape))
        return {"negated": [-x], "note": "not a tensor"}

    return saved_tensors_hooks(pack, lambda kept: -kept["negated"][0])


@pytest.fixture
def assert_same():
    """Compares two nests of gradients, their kinds included."""

    def compare(actual, expected, tolerance=1e-5):
        tf.nest.assert_same_structure(actual, expected)
        for got, want in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
            assert type(got) is type(want)
            if want is not None:
                got, want = (np.float64(tf.convert_to_tensor(t).numpy()) for t in (got, want))
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)

    return compare
