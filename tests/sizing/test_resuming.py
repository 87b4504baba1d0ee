"""A Trainer stores its sizes."""

import shutil

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.sizing.rigs import MIB, Trapped, size_of, wide
from tests.support import assert_same_weights, regression

DATA = tf.data.Dataset.from_tensor_slices(regression(240)).batch(40)


def trainer(gpu, folder, **options):
    keras.utils.set_random_seed(0)
    model = wide(Trapped(gpu), keras.layers.Dropout(0.2))
    options |= {"checkpoint_dir": folder, "progress": False}
    return tf_accum.Trainer(model, "adamw", "mse", DATA, **options)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_size_on_a_larger_machine_and_shrinks_it_on_a_smaller(
    gpu, tmp_path
):
    gpu.capacity, gpu.bytes_of = 20 * MIB, lambda _: 0
    first = trainer(gpu, tmp_path / "first")
    first.train(1)
    gpu.fail_after(1)
    first.train(3)
    for name in ("larger", "smaller"):
        shutil.copytree(tmp_path / "first", tmp_path / name)
    first.train()
    assert size_of(first.model) == 5

    gpu.capacity = 1000 * MIB
    larger = trainer(gpu, tmp_path / "larger")
    larger.train()
    assert size_of(larger.model) == 5
    assert_same_weights(larger.model, first.model, 0)

    gpu.capacity, gpu.failures = 5 * MIB, 0
    smaller = trainer(gpu, tmp_path / "smaller", eval_dataset=DATA)
    smaller.train()
    assert size_of(smaller.model) == 2 and size_of(smaller.model, "Evaluation") < 10
    assert gpu.failures == 0
    assert_same_weights(smaller.model, first.model)


@pytest.mark.slow
def test_a_size_is_saved_as_soon_as_it_is_chosen(gpu, tmp_path):
    gpu.capacity, gpu.bytes_of = 20 * MIB, lambda _: 0
    first = trainer(gpu, tmp_path)
    first.optimizer.register_update_hook(lambda: 1 / (3 - first.updates))
    with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
        first.train()
    gpu.capacity = 1000 * MIB
    resumed = trainer(gpu, tmp_path)
    assert resumed.updates == 1
    resumed.train()
    assert size_of(resumed.model) == 10


@pytest.mark.slow
def test_a_run_may_change_between_a_number_and_auto(gpu, tmp_path):
    whole = trainer(gpu, tmp_path / "whole")
    whole.train()
    for updates, size in ((2, 8), (4, "auto"), (None, 8)):
        part = trainer(gpu, tmp_path / "parts", micro_batch_size=size)
        part.train(updates)
    assert_same_weights(part.model, whole.model)
