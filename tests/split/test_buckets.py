"""One pass adds a large model's gradients in buckets."""

import keras
import numpy as np
import pytest

import tf_accum
from tests.peaks import peak_bytes
from tests.split.comparing import assert_fits_alike, gauged, pair, slow
from tests.support import sentences
from tf_accum.training.plans import buckets


@pytest.mark.parametrize("component", ["NativeAccumulator", slow("PortableAccumulator")])
def test_buckets_change_no_result(component, monkeypatch):
    def make():
        stack = keras.layers.Embedding(20, 6, mask_zero=True), keras.layers.Dense(5, "tanh")
        return gauged(*stack, keras.layers.Dense(4, "softmax"), shape=[8], dtype="int32")

    found, counts, cut = [], [], buckets._buckets
    monkeypatch.setattr(buckets, "_buckets", lambda *a: counts.append(len(cut(*a))) or cut(*a))
    for least in (1, 1 << 20):
        monkeypatch.setattr(buckets, "_LEAST_BYTES", least)
        options = {"component": component, "noise_scale": True}
        twins = pair(make, loss="sparse_categorical_crossentropy", **options)
        model = assert_fits_alike(twins, *sentences(16), batch_size=16, logs=False)
        found.append(model.optimizer.statistics())
    assert counts[0] > 2 and counts[-1] == 1
    assert found[0] == pytest.approx(found[1], 1e-5)


@pytest.mark.slow
def test_few_gradients_are_alive_at_once():
    stack = [keras.layers.Dense(512, "relu") for _ in range(48)]
    model, x = keras.Sequential([keras.Input([512]), *stack]), np.ones([16, 512], "float32")
    model.compile("adamw", "mse")
    tf_accum.accumulate(model, micro_batch_size=4)
    assert peak_bytes(model.train_on_batch, x, x) < 0.4 * 4 * model.count_params()
