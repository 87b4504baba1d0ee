import dataclasses
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.forks import run_forked
from tests.support import dense, slices
from tf_accum import native
from tf_accum.components import MicroBatch
from tf_accum.windows import gpu_check
from tf_accum.windows.native import NativeWindow

SPEC = tf_accum.ComponentSpec("w", "Accumulate", tensors=(tf.TensorSpec([2]),))
select = tf_accum.default_registry.select
optimizers = keras.optimizers


def test_xla_and_other_devices_get_the_portable_component():
    assert select(SPEC) == "NativeAccumulator"
    assert select(dataclasses.replace(SPEC, xla=True)) == "PortableAccumulator"
    assert select(dataclasses.replace(SPEC, device="/TPU:0")) == "PortableAccumulator"


def test_the_first_use_decides():
    accumulator = tf_accum.GradientAccumulator([tf.Variable(tf.zeros([3, 1]))])
    accumulator.set_global_step(5)
    assert accumulator.component == "NativeAccumulator"
    apply = tf.function(accumulator.apply_grads, jit_compile=True)
    apply([slices([2, 2], [[1], [3]])], weight=tf.constant(2.0))
    assert (accumulator.component, int(accumulator.global_step())) == ("PortableAccumulator", 5)
    assert "not NativeAccumulator: XLA" in accumulator.explain()
    assert accumulator.take_grads()[0].values.numpy().tolist() == [[4]]


def test_a_native_window_that_meets_xla_names_the_fix():
    accumulator = tf_accum.GradientAccumulator([tf.Variable(0.0)])
    accumulator.apply_grads([1.0])
    with pytest.raises(RuntimeError, match='component="PortableAccumulator"'):
        tf.function(lambda: accumulator.apply_grads([1.0]), jit_compile=True)()
    assert int(accumulator.num_accumulated()) == 1


def test_bad_input_under_xla_is_left_out_and_reported():
    accumulator = tf_accum.GradientAccumulator([tf.Variable(tf.zeros([3, 1]))])

    @tf.function(jit_compile=True)
    def apply(row, weight):
        accumulator.apply_grads([tf.IndexedSlices(tf.ones([1, 1]), row[None])], weight=weight)

    for row, weight in ((1, 1.0), (3, 1.0), (-1, 1.0), (0, -1.0), (0, np.nan)):
        apply(tf.constant(row), tf.constant(weight))
    assert np.isnan(tf.function(lambda: accumulator.take_grads(2), jit_compile=True)()).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused 5 earlier"):
        accumulator.take_grads()
    assert dense(accumulator.take_grads()[0]).tolist() == [[0], [1], [0]]


def test_without_a_compiler_there_is_one_warning(tmp_path):
    script = """
import warnings, keras, tensorflow as tf, tf_accum
variable = tf.Variable(1.0)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        optimizer = tf_accum.AccumulatingOptimizer(keras.optimizers.SGD(0.25), 1)
        optimizer.apply([tf.constant(1.0)], [variable])
print(*optimizer.components, float(variable), sum("no-such" in str(w.message) for w in caught))
"""
    said = run_forked("-c", script, CXX="no-such", TF_ACCUM_CACHE_DIR=tmp_path, TF_ACCUM_LIBRARY="")
    assert said.split() == ["PortableAccumulator", "GenericUpdate", "0.5", "1"]


@pytest.fixture
def fresh_gpu_check(monkeypatch):
    monkeypatch.setattr(native, "has_gpu_kernels", lambda: True)
    gpu_check.objection.cache_clear()
    yield
    gpu_check.objection.cache_clear()


def test_the_self_check_passes_on_a_sound_device(fresh_gpu_check, monkeypatch):
    device = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:1"
    take, seen = NativeWindow.take, set()

    def watched(window, *arguments):
        taken = take(window, *arguments)
        seen.add((window.handle.device.split("device:")[1], taken.grads[0].dtype.name))
        return taken

    monkeypatch.setattr(NativeWindow, "take", watched)
    assert gpu_check.objection(f"/{device}") is None
    dtypes = ("float16", "bfloat16", "float32", "float64")
    assert seen == {(place, dtype) for place in (device, "CPU:0") for dtype in dtypes}


def test_a_gpu_that_disagrees_is_not_used(fresh_gpu_check, monkeypatch):
    exercise = gpu_check._exercise

    def faulty(device):
        *right, (last, tolerance) = exercise("/CPU:0")
        return [*right, (last * (1.001 if "GPU" in device else 1), tolerance)]

    monkeypatch.setattr(gpu_check, "_exercise", faulty)
    with pytest.warns(RuntimeWarning, match="self-check on /GPU:0"):
        assert select(dataclasses.replace(SPEC, device="/GPU:0")) == "PortableAccumulator"


def test_a_driver_that_is_too_old_is_named(fresh_gpu_check, monkeypatch):
    def refuse(device):
        raise tf.errors.InternalError(None, None, "A launch failed (cudaErrorInsufficientDriver)")

    monkeypatch.setattr(gpu_check, "_exercise", refuse)
    with pytest.warns(RuntimeWarning, match="set NVCC to the nvcc of CUDA 12"):
        assert select(dataclasses.replace(SPEC, device="/GPU:0")) == "PortableAccumulator"


def test_a_gpu_user_with_a_cpu_library_is_told_once(fresh_gpu_check, monkeypatch):
    monkeypatch.setattr(native, "has_gpu_kernels", lambda: False)
    monkeypatch.setattr(native.build, "_has_warned", False)
    for name in ("TF_ACCUM_LIBRARY", "TF_ACCUM_CUDA"):
        monkeypatch.delenv(name, raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in ("/GPU:0", "/GPU:1"):
            assert select(dataclasses.replace(SPEC, device=device)) == "PortableAccumulator"
    assert ["`cuda` extra" in str(warning.message) for warning in caught] == [True]


class OwnAdam(optimizers.Adam):
    pass


def patched():
    optimizer = optimizers.SGD()
    optimizer.update_step = lambda *_: None
    return optimizer


@pytest.mark.parametrize(
    ("make", "variable", "update", "reason"),
    [
        (optimizers.AdamW, {}, "FusedAdam", "not GenericUpdate: FusedAdam is preferred"),
        (lambda: optimizers.LossScaleOptimizer(optimizers.SGD()), {}, "FusedSgd", "own Adam"),
        (optimizers.Nadam, {}, "GenericUpdate", "only Keras's own SGD"),
        (OwnAdam, {}, "GenericUpdate", "only Keras's own Adam and AdamW"),
        (patched, {}, "GenericUpdate", "update_step has been replaced"),
        (lambda: optimizers.Adam(amsgrad=True), {}, "FusedAdam", "LazyAdam: it changes the result"),
        (optimizers.SGD, {"constraint": tf.abs}, "GenericUpdate", "v has a constraint"),
        (optimizers.SGD, {"dtype": tf.bfloat16}, "GenericUpdate", "v is bfloat16"),
    ],
)
def test_a_fused_update_claims_only_what_it_reproduces(make, variable, update, reason):
    optimizer = tf_accum.AccumulatingOptimizer(make(), 2)
    optimizer.build([tf.Variable([1.0], name="v", **variable)])
    assert optimizer.components == ("NativeAccumulator", update)
    assert reason in optimizer.explain()


@pytest.mark.parametrize(
    ("forced", "expected"),
    [
        ("GenericUpdate", ("NativeAccumulator", "GenericUpdate")),
        (tf_accum.components.PortableAccumulator, ("PortableAccumulator", "GenericUpdate")),
    ],
)
def test_either_stage_can_be_forced(forced, expected):
    optimizer, trace = tf_accum.AccumulatingOptimizer("adam", 2, component=forced), {}
    optimizer.apply([tf.ones([1])], [tf.Variable([1.0])], weight=3, trace=trace)
    assert optimizer.components == tuple(trace) == expected
    assert trace[expected[0]]["total_weight"] == 3


def test_forcing_what_does_not_fit_says_why():
    optimizer = tf_accum.AccumulatingOptimizer("adam", 2, component="FusedSgd")
    with pytest.raises(tf.errors.NotFoundError, match="FusedSgd: it reproduces only"):
        optimizer.apply([tf.ones([1])], [tf.Variable([1.0])])


def test_a_users_accumulator_is_not_bypassed_by_a_fused_update():
    registry = tf_accum.default_registry.copy()

    @registry.register
    class Doubling(tf_accum.components.NativeAccumulator):
        def preferred_to(self, other):
            return True

        def evaluate(self, state, inputs, trace=None):
            return super().evaluate(state, inputs._replace(scale=2.0), trace)

    variable = tf.Variable(0.0)
    optimizer = tf_accum.AccumulatingOptimizer(optimizers.SGD(1.0), 1, registry=registry)
    optimizer.apply([1.0], [variable])
    assert (optimizer.components, float(variable)) == (("Doubling", "GenericUpdate"), -2)


def test_slots_are_made_beside_their_variables_or_the_update_is_not_fused():
    with tf.device("CPU:1"):
        variable = tf.Variable([1.0])
    beside, apart = (tf_accum.AccumulatingOptimizer(optimizers.Adam(0.5), 1) for _ in range(2))
    tf.function(lambda: apart.inner_optimizer.build([variable]))()
    for optimizer in (beside, apart):
        tf.function(optimizer.apply)([tf.ones([1])], [variable])
    assert beside.components[1] == "FusedAdam"
    assert (apart.components[1] == "FusedAdam") == ("CPU:1" in apart.variables[-1].value.device)
    assert variable.numpy()[0] == pytest.approx(0, abs=1e-4)


def test_a_gpu_windows_numbers_are_made_on_the_host():
    with tf.Graph().as_default(), tf.device("/job:worker"):
        window = NativeWindow(dataclasses.replace(SPEC, device="/device:GPU:0"))
        added = window.add(MicroBatch([tf.ones([2])], weight=3.0))
        unplaced = tf_accum.ConditionalAccumulator(tf.float32).accumulator_ref
    hosts = {tensor.device for tensor in [unplaced, *added.count.op.inputs[1:4]]}
    assert hosts == {"/job:worker/device:CPU:0"}
