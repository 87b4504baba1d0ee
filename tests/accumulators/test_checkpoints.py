import threading

import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import ROOT, dense, run_python, slices

FIXTURE = ROOT / "tests" / "stored" / "v1" / "accumulator"
COMPONENTS = ["NativeAccumulator", "PortableAccumulator"]


def make(component=None, rows=6):
    specs = [([2], tf.float16), ([rows, 2], tf.float32), ([], tf.float64), ([3], tf.float32)]
    variables = [tf.Variable(tf.zeros(*spec)) for spec in specs]
    return tf_accum.GradientAccumulator(variables, component=component)


def batch(value):
    half, double = tf.constant([value, 1], tf.float16), tf.constant(value, tf.float64)
    return [half, slices([5, value], [[1, 2], [3, 4]]), double, None]


def half_filled(component=None):
    accumulator = make(component)
    accumulator.set_global_step(7)
    accumulator.apply_grads(batch(0), local_step=6)
    accumulator.apply_grads(batch(1), weight=1)
    accumulator.apply_grads(batch(2), weight=3)
    return accumulator


def assert_half_filled(accumulator):
    counters = accumulator.num_accumulated(), accumulator.num_dropped(), accumulator.global_step()
    assert list(map(int, counters)) == [2, 1, 7]
    accumulator.apply_grads(batch(4), weight=4)
    half, table, double, absent = accumulator.take_grads(3)
    assert (dense(half).tolist(), float(double), absent) == ([23 / 8, 1], 23 / 8, None)
    assert table.indices.numpy().tolist() == [1, 2, 4, 5]
    assert table.values.numpy()[:, 1].tolist() == [0.5, 1.5, 2, 2]


def save(accumulator, folder):
    return tf.train.Checkpoint(accumulator=accumulator).save(str(folder / "c"))


@pytest.mark.parametrize("saver", COMPONENTS)
def test_any_component_restores_from_any(saver, component, tmp_path):
    restored = make(component)
    restored.apply_grads([None, None, None, tf.ones([3])])
    path = save(half_filled(saver), tmp_path)
    tf.train.Checkpoint(accumulator=restored).restore(path).assert_consumed()
    assert_half_filled(restored)


def test_the_stored_fixture_opens(component):
    restored = make(component)
    tf.train.Checkpoint(accumulator=restored).read(str(FIXTURE)).assert_consumed()
    assert_half_filled(restored)


@pytest.mark.parametrize("kind", [tf.train.Checkpoint, tf_accum.Checkpoint])
def test_async_saves_and_delayed_restore(kind, component, tmp_path):
    accumulator = make(component)
    checkpoint = kind(accumulator=accumulator)
    manager = tf.train.CheckpointManager(checkpoint, str(tmp_path), 2)
    options = tf.train.CheckpointOptions(enable_async=True)
    manager.save(options=options)
    accumulator._window.load(half_filled()._window.export())
    manager.save(options=options)
    accumulator.take_grads()
    checkpoint.sync()
    later = tf.train.Checkpoint()
    later.restore(manager.latest_checkpoint)
    later.accumulator = make(component)
    assert_half_filled(later.accumulator)


def test_a_save_inside_a_function(component, tmp_path):
    checkpoint = tf.train.Checkpoint(accumulator=half_filled(component))
    tf.function(lambda: checkpoint.write(str(tmp_path / "c")))()
    restored = make()
    tf.train.Checkpoint(accumulator=restored).read(str(tmp_path / "c"))
    assert_half_filled(restored)


def test_a_restored_window_can_still_move_to_xla(tmp_path):
    restored = make()
    tf.train.Checkpoint(accumulator=restored).restore(save(half_filled(), tmp_path))
    grads = tf.function(restored.take_grads, jit_compile=True)()
    assert (restored.component, float(grads[2])) == ("PortableAccumulator", 7 / 4)


def test_the_v1_classes_round_trip(tmp_path):
    def pair():
        return tf.train.Checkpoint(
            dense=tf_accum.ConditionalAccumulator(tf.float32),
            sparse=tf_accum.SparseConditionalAccumulator(tf.float32),
        )

    saved, restored = pair(), pair()
    saved.dense.apply_grad([1.0, 2.0])
    for rows in ([3, 4], [4, 9]):
        saved.sparse.apply_grad(rows, [2.0, 6.0])
    restored.restore(saved.save(str(tmp_path / "c"))).assert_consumed()
    assert restored.dense.take_grad(1).numpy().tolist() == [1, 2]
    assert restored.sparse.take_grad(2).values.numpy().tolist() == [2, 4, 6]


def test_a_snapshot_is_consistent_while_threads_apply(component, tmp_path):
    variables = [tf.Variable(tf.zeros([5000])) for _ in range(4)]
    accumulator = tf_accum.GradientAccumulator(variables, component=component)
    grads, stop = [tf.ones([5000])] * 4, threading.Event()
    accumulator.apply_grads(grads)

    def apply():
        while not stop.is_set():
            accumulator.apply_grads(grads)

    thread = threading.Thread(target=apply)
    thread.start()
    try:
        for _ in range(10):
            store = tf_accum.VariableStore.from_checkpoint(save(accumulator, tmp_path))
            count = int(store.lookup("accumulator/window/count"))
            assert set(store.lookup("accumulator/window/sums32").numpy()) == {count}
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("format_version", lambda v: v + 1, "format version 2.*Upgrade"),
        ("format_version", lambda v: v - 1, "damaged"),
        ("count", lambda v: v * 0, "damaged"),
        ("count", lambda v: v[None], "damaged: count"),
        ("total_weight", lambda v: v * np.nan, "damaged"),
        ("dtypes", lambda v: v[::-1], "stored as float32"),
        ("dims", lambda v: v + 1, r"stored with shape \[3\].*\[2\]"),
        ("kinds", lambda v: v + 5, "damaged"),
        ("row_counts", lambda v: v * 9, "damaged"),
        ("rows", lambda v: v * 0, "repeated or out of range"),
        ("rows", lambda v: v + 1, "repeated or out of range"),
        ("sums32", lambda v: v[:-1], "sums32 is too short"),
        ("sums64", lambda v: tf.concat([v, v], 0), "sums64 is too long"),
    ],
)
def test_a_bad_checkpoint_leaves_the_window(component, tmp_path, field, change, message):
    reader = tf.train.load_checkpoint(save(half_filled(), tmp_path))
    tensors = {
        key: tf.constant(reader.get_tensor(key)) for key in reader.get_variable_to_dtype_map()
    }
    key = f"accumulator/window/.ATTRIBUTES/{field}"
    tensors[key] = change(tensors[key])
    path = str(tmp_path / "bad")
    tf.raw_ops.SaveV2(
        prefix=path,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    live = half_filled(component)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.train.Checkpoint(accumulator=live).restore(path).expect_partial()
    assert_half_filled(live)


def test_a_saved_model_runs_after_only_loading_the_library(tmp_path):
    def export(component):
        module = tf.Module()
        accumulator = module.accumulator = half_filled(component)
        module.apply = tf.function(lambda: accumulator.apply_grads(batch(4), weight=4), [])
        module.take = tf.function(lambda: accumulator.take_grads()[2], [])
        tf.saved_model.save(module, str(tmp_path / component))
        return tmp_path / component

    script = """
import sys, tensorflow as tf
tf.load_op_library(sys.argv[1])
for path in sys.argv[2:]:
    module = tf.saved_model.load(path)
    module.apply()
    print(float(module.take()))
"""
    paths = map(export, COMPONENTS)
    assert run_python("-c", script, tf_accum.library_path(), *paths).stdout.split() == ["2.875"] * 2
