import contextlib
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NO_GCE_CHECK"] = "true"

import hypothesis
import pytest
import tensorflow as tf

from tests import autotuning

autotuning.switch_off()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, print_blob=True
)
hypothesis.settings.load_profile("seeded")
# Replicas for the tests of distribution strategies.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """TensorFlow keeps so much of each file's graphs that one collection would take seconds."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(autouse=True, scope="module")
def autotuned(request):
    """For the input pipeline, and for stored iterators, whose steps depend on the autotuning."""
    is_wanted = request.node.get_closest_marker("autotuned") or request.path.parent.name == "data"
    with autotuning.switched_on() if is_wanted else contextlib.nullcontext():
        yield is_wanted


@pytest.fixture(autouse=True)
def short_lived_iterators(autotuned):
    """A young one is quick to free."""
    yield
    if autotuned:
        gc.collect()


@pytest.fixture(params=["NativeAccumulator", "PortableAccumulator"])
def component(request):
    return request.param


@pytest.fixture(params=["CPU", "GPU"])
def on_each_device(request):
    if not tf.config.list_physical_devices(request.param):
        pytest.skip(f"this machine has no {request.param}")
    with tf.device(f"/{request.param}:0"):
        yield
