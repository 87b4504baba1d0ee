"""Split mode's files, and its Trainer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests import support
from tests.split.comparing import assert_same_logs, mlp, most_rows, pair, tagger
from tests.support import assert_same_weights, fit, mirrored, regression, run_python, sentences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tf_accum.InexactWarning")]
optimizers = keras.optimizers
DATA, LOSS = sentences(44), "sparse_categorical_crossentropy"


def test_a_keras_file_opens_and_trains_on_without_us(tmp_path):
    x, y = regression(16)
    np.savez(tmp_path / "data", x=x, y=y)
    expected = []
    for i, optimizer in enumerate(
        [optimizers.Adam(0.1), optimizers.LossScaleOptimizer(optimizers.Adam(0.1))]
    ):
        model = support.mlp()
        model.compile(optimizer, "mse")
        tf_accum.accumulate(model, micro_batch_size=4).train_on_batch(x, y)
        model.save(tmp_path / f"{i}.keras")
        model.train_on_batch(x, y)
        expected.append(model.evaluate(x, y, verbose=0))
    script = """
import sys, warnings, keras, numpy as np
warnings.filterwarnings("error", "Skipping")
data = np.load("data.npz")
for i in range(2):
    model = keras.models.load_model(f"{i}.keras")
    model.train_on_batch(data["x"], data["y"])
    print(model.evaluate(data["x"], data["y"], verbose=0))
assert "tf_accum" not in sys.modules
"""
    found = run_python("-c", script, cwd=tmp_path).stdout.split()
    assert list(map(float, found)) == pytest.approx(expected, rel=1e-5)


def batches(size):
    return tf.data.Dataset.from_tensor_slices(DATA).batch(size)


def trainer(model, optimizer, size, **options):
    options |= {"metrics": ["accuracy"], "micro_batch_size": 3, "progress": False}
    return tf_accum.Trainer(model, optimizer, LOSS, batches(size), **options)


@pytest.mark.parametrize(("replicas", "jit_compile"), [(1, True), (2, False)])
def test_a_trainer_gives_the_weights_and_logs_of_fit(replicas, jit_compile):
    strategy = mirrored() if replicas > 1 else tf.distribute.get_strategy()
    options = {"strategy": strategy, "compiling": lambda: {"metrics": ["accuracy"]}}
    model, plain = pair(tagger, lambda: optimizers.Adam(0.05), LOSS, **options)
    history = fit(plain, DATA, 16, validation_data=DATA).history
    with strategy.scope():
        optimizer = optimizers.Adam(0.05)
    (logs,) = trainer(
        model, optimizer, 16, eval_dataset=batches(16), jit_compile=jit_compile
    ).train()
    assert_same_weights(model, plain)
    assert_same_logs(logs, {"update": 3} | {name: each[0] for name, each in history.items()})
    assert most_rows(model) == 3


def test_a_trainer_combines_it_with_steps():
    model, plain = pair(tagger, loss=LOSS)
    fit(plain, DATA, 16)
    trainer(model, optimizers.SGD(0.1), 8, steps=2).train()
    assert_same_weights(model, plain)
    assert most_rows(model) == 3


def test_a_trainer_sizes_its_window_by_tokens():
    model, plain = pair(tagger, loss=LOSS)
    # The first batches of 8 have 36 and 28 tokens.
    plain.train_on_batch(*(part[:16] for part in DATA))
    trainer(model, optimizers.SGD(0.1), 8, weight_per_update=37).train(updates=1)
    assert_same_weights(model, plain)


def test_a_trainer_resumes_bit_for_bit(tmp_path):
    def start(folder):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([support.tagger(), keras.layers.Dropout(0.2)])
        return trainer(model, optimizers.Adam(0.05), 10, checkpoint_dir=folder)

    start(tmp_path).train(updates=2)
    resumed, whole = start(tmp_path), start(None)
    assert resumed.updates == 2
    for each in (resumed, whole):
        each.train()
    assert_same_weights(resumed.model, whole.model, tolerance=0)


def test_a_half_filled_window_from_a_file_is_applied_first(tmp_path):
    x, y = regression(16)
    saved, plain = pair(mlp)
    tf_accum.accumulate(saved, steps=4).train_on_batch(x[:4], y[:4])
    path = tf.train.Checkpoint(saved).write(str(tmp_path / "c"))
    restored, _ = pair(mlp)
    tf.train.Checkpoint(restored).read(path).expect_partial()
    restored.train_on_batch(x, y)
    for rows in (4, 16):
        plain.train_on_batch(x[:rows], y[:rows])
    assert_same_weights(restored, plain)
