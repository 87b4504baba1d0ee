import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def on_cpu():
    with tf.device("CPU:0"):
        yield
