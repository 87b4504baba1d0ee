"""Each op of each graph that `fit` runs has a GPU kernel for its dtypes."""

import keras
import pytest

import tf_accum
from tests.gpu.kernels import graphs_that_run, needs_the_registry, ops_in, without_gpu_kernel
from tests.sizing import test_large_images as large_images
from tests.sizing import test_long_rows as long_rows
from tests.sizing.rigs import limit_only_the_shelf, twins
from tests.support import fit, mirrored, sentences
from tf_accum import saved_tensors

pytestmark = [
    pytest.mark.slow,
    needs_the_registry,
    pytest.mark.filterwarnings("ignore::tf_accum.InexactWarning"),
]

layers, optimizers = keras.layers, keras.optimizers
PORTABLE = {"component": "PortableAccumulator"}


def compiled(*middle, dtype=None, optimizer="adamw"):
    stack = [layers.Embedding(20, 6, mask_zero=True, dtype=dtype), *middle]
    stack.append(layers.Dense(4, "softmax", dtype=dtype))
    model = keras.Sequential([keras.Input([8], dtype="int32"), *stack])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def missing(model, *, hooks=False, **options):
    optimizer = tf_accum.accumulate(model, **options).optimizer
    if hooks:
        for variable in model.trainable_variables[:2]:
            optimizer.register_hook(variable, tf_accum.clip_by_norm_hook(1.0))
            optimizer.register_hook(variable, tf_accum.adaptive_clip_hook(variable, unit_axis=0))
        optimizer.register_update_hook(lambda: None)
    with graphs_that_run() as graphs:
        fit(model, sentences(14), 8)
    return without_gpu_kernel(graphs)


def test_one_pass_with_a_fused_update():
    model = compiled(layers.Dropout(0.1), layers.GaussianNoise(0.1))
    assert not missing(model, micro_batch_size=3, hooks=True, noise_scale=True)
    assert "OnePass" in tf_accum.explain(model)
    assert model.optimizer.components == ("NativeAccumulator", "FusedAdam")


def test_one_pass_with_portable_windows():
    options = {"micro_batch_size": 7, "steps": 2, "noise_scale": True, **PORTABLE}
    assert not missing(compiled(dtype="bfloat16"), hooks=True, **options)


@pytest.mark.parametrize("component", ["NativeAccumulator", "PortableAccumulator"])
def test_whole_batches_with_loss_scaling_and_saved_tensors(component):
    rate = optimizers.schedules.CosineDecay(0.1, 10)
    adam = optimizers.LossScaleOptimizer(optimizers.Adam(rate, global_clipnorm=1.0, use_ema=True))
    model = compiled(dtype="mixed_float16", optimizer=adam)
    model.jit_compile = component == "NativeAccumulator"
    saved_tensors.save_as_int8().apply_to(model)
    assert not missing(model, steps=lambda n: n + 2, component=component)


def test_two_passes_with_stages_and_a_shelf(monkeypatch):
    limit_only_the_shelf(monkeypatch)
    model = compiled(layers.Dropout(0.1), layers.BatchNormalization())
    assert not missing(model, micro_batch_size=3, memory_limit="1B")
    assert "TwoPasses" in tf_accum.explain(model)


def test_trimming_with_an_automatic_size():
    model = compiled()
    assert not missing(model, trim_padding=True)
    assert "Training is trimmed" in tf_accum.explain(model)


@pytest.mark.parametrize("options", [{"micro_batch_size": 2}, {"steps": 2, **PORTABLE}], ids=str)
def test_replicas(options):
    with mirrored().scope():
        model = compiled()
    found = missing(model, noise_scale=True, **options)
    # TensorFlow's own all-reduce of slices pads their indices, on the host whatever their dtype.
    assert found.keys() <= {"Pad(int64, int32)"}


def test_tiles_within_a_row():
    model = long_rows.language_models(lambda: long_rows.decoder(heads=6))[0]
    with graphs_that_run() as graphs:
        fit(model, tuple(long_rows.text(3)), 2)
    assert not without_gpu_kernel(graphs)
    assert "Tiled" in tf_accum.explain(model)


def test_recomputation_with_masks_as_bits():
    model = twins(lambda _: long_rows.convolutions(length=8192), memory_limit="6MiB")[0]
    with graphs_that_run() as graphs:
        fit(model, tuple(long_rows.signals(2, 8192)), 1)
    assert not without_gpu_kernel(graphs)
    assert "LeftShift" in {op.type for each in graphs for op in ops_in(each)}


def test_sweeps():
    def make():
        model = large_images.unet(layers.BatchNormalization)
        resized = layers.UpSampling2D(interpolation="bilinear")(layers.MaxPooling2D()(model.output))
        return keras.Model(model.input, resized)

    model = large_images.segmenters(make)[0]
    with graphs_that_run() as graphs:
        fit(model, large_images.scans(2, *large_images.SIZE), 2)
    assert not without_gpu_kernel(graphs)
    assert "InplaceUpdate" in {op.type for each in graphs for op in ops_in(each)}
