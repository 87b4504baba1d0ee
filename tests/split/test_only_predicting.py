"""A model that is loaded only to predict needs no op library."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, mlp, regression, run_python

X, Y = regression(8)

LOADS = """
import keras, numpy as np, tensorflow as tf, tf_accum
from tests.support import mlp

def compiled():
    model = mlp()
    model.compile("adam", "mse")
    return tf_accum.accumulate(model, 2)

models = [keras.saving.load_model(f"{name}.keras") for name in ("half", "empty")]
models += [compiled(), compiled()]
models[2].load_weights("half.weights.h5")
models[3].optimizer.build(models[3].trainable_weights)
tf.train.Checkpoint(model=models[3]).read("half").assert_consumed()
models.append(tf_accum.accumulate(keras.saving.load_model("half.keras")))
models.append(tf_accum.accumulate(keras.saving.load_model("half.keras"), micro_batch_size=3))
x, expected = np.load("data.npz").values()
for model in models:
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-6)
models[0].save("again.keras")
print(*(int(model.optimizer.num_accumulated()) for model in models))
"""


@pytest.mark.slow
def test_loading_predicting_and_saving_start_no_build(tmp_path):
    model = mlp()
    model.compile("adam", "mse")
    tf_accum.accumulate(model, 2).train_on_batch(X, Y)
    model.train_on_batch(X, Y)
    model.save(tmp_path / "empty.keras")
    model.train_on_batch(X[:3], Y[:3])
    model.save(tmp_path / "half.keras")
    model.save_weights(tmp_path / "half.weights.h5")
    tf.train.Checkpoint(model=model).write(str(tmp_path / "half"))
    np.savez(tmp_path / "data.npz", X, model(X))

    # A build would fail at once with this compiler, but only after making the cache.
    cache = tmp_path / "cache"
    variables = {"TF_ACCUM_CACHE_DIR": cache, "TF_ACCUM_LIBRARY": "", "CXX": "false"}
    done = run_python("-c", LOADS, cwd=tmp_path, **variables)
    assert not cache.exists()
    assert done.stdout.split() == ["1", "0", "1", "1", "1", "1"]

    again = keras.saving.load_model(tmp_path / "again.keras")
    for each in (model, tf_accum.accumulate(again, 2)):
        each.train_on_batch(X, Y)
    assert_same_weights(again, model, 0)
