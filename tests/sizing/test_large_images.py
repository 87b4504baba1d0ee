"""Whole models whose images or volumes do not fit even one at a time, beside plain Keras."""

import gc
import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.sizing.rigs import MIB, assert_fit_alike, sizer_of, twins
from tests.split.comparing import assert_same_logs, slow
from tests.support import assert_same_weights, mirrored
from tf_accum import spool
from tf_accum.training.plans.compiled import CompiledStep
from tf_accum.training.sizing import decisions
from tf_accum.training.sizing.monitor import Monitor

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, LIMIT, SIZE = keras.layers, "1MiB", (160, 128)


@pytest.fixture(autouse=True)
def no_corrections(monkeypatch):
    """A process's own noise is more than these limits."""
    monkeypatch.setattr(Monitor, "is_watching", lambda *_: False)


def scans(rows, *size):
    x = np.random.default_rng(size).normal(size=[rows, *size, 1]).astype("float32")
    return x, (x > 0.3).astype("float32")


def unet(norm=layers.Identity, size=SIZE, classes=1, **options):
    """Each of its wide tensors has 640 KiB."""
    rank = len(size)
    names = "Conv{}D", "AveragePooling{}D", "Conv{}DTranspose"
    conv, pool, transposed = (getattr(layers, name.format(rank)) for name in names)

    def block(x):
        x = conv(8, 3, padding="same", use_bias=False, **options)(x)
        return layers.Activation("tanh", **options)(norm(**options)(x))

    skip = block(images := keras.Input([*size, 1]))
    below = transposed(8, 2, 2, **options)(block(pool(2, **options)(skip)))
    x = layers.Dropout(0.1, **options)(block(layers.Concatenate(**options)([skip, below])))
    return keras.Model(
        images, conv(classes, 1, activation="softmax" if classes > 1 else "sigmoid")(x)
    )


def group_norm():
    return layers.GroupNormalization(2)


def segmenters(make=unet, loss="dice", **options):
    options = {"memory_limit": LIMIT, "optimizer": lambda: keras.optimizers.SGD(0.5)} | options
    return twins(lambda _: make(), loss, **options)


def is_swept(model, name="train_step"):
    room = sizer_of(model, name).latest[1].way.room
    return bool(room and room.is_for_one_size)


@pytest.mark.parametrize(
    ("mode", "rows", "batch"),
    [("graph", 2, 1), slow("graph", 3, 2), slow("xla", 2, 2), slow("eager", 1, 1)],
)
def test_fit_gives_plain_keras_with_batch_norms_dropout_and_dice(mode, rows, batch):
    limit = "3MiB" if mode == "eager" else LIMIT
    pair = segmenters(lambda: unet(layers.BatchNormalization), mode=mode, memory_limit=limit)
    assert_fit_alike(pair, *scans(rows, *SIZE), batch_size=batch)
    assert re.search(r"Tiled with halos: 160 x 128, in \d+ sweeps", tf_accum.explain(pair[0]))
    assert re.search(r"Shelved: up to \d+ tensors \(", tf_accum.explain(pair[0]))


@pytest.mark.slow
def test_a_volume_with_group_norms_and_classes():
    def compiling(_):
        return {"metrics": ["accuracy", keras.metrics.MeanIoU(3, "iou", sparse_y_pred=False)]}

    size, loss = (32, 28, 30), "sparse_categorical_crossentropy"
    pair = segmenters(
        lambda: unet(group_norm, size, 3), loss, compiling=compiling, memory_limit="3MiB"
    )
    x, y = scans(2, *size)
    assert_fit_alike(pair, x, y[..., 0], batch_size=1, tolerance=1e-4)
    assert is_swept(pair[0])


@pytest.mark.parametrize("norm", [layers.Identity, slow(group_norm)])
def test_predict_and_evaluate_have_no_seams(norm):
    pair, (x, y) = segmenters(lambda: unet(norm)), scans(1, *SIZE)
    np.testing.assert_allclose(*(model.predict(x, verbose=0) for model in pair), atol=1e-5)
    assert_same_logs(*(model.evaluate(x, y, verbose=0) for model in pair))
    assert is_swept(pair[0], "predict_step") and is_swept(pair[0], "test_step")


@pytest.mark.slow
def test_each_size_of_image_gets_its_own_tiles_and_few_graphs_stay(monkeypatch):
    monkeypatch.setattr(decisions, "_MOST_SIZES_KEPT", 2)
    pair = segmenters(lambda: unet(size=(None, None)))
    for size in (160, 128), (128, 160), (150, 126), (160, 128), (200, 190), (10, 12):
        x, _ = scans(1, *size)
        np.testing.assert_allclose(*(model.predict(x, verbose=0) for model in pair), atol=1e-5)
        assert is_swept(pair[0], "predict_step") == (size != (10, 12))


@pytest.mark.slow
def test_training_frees_the_graphs_of_earlier_sizes(monkeypatch):
    monkeypatch.setattr(decisions, "_MOST_SIZES_KEPT", 1)
    graphs, emit = [], CompiledStep.emit

    def noting(*arguments, **options):
        graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))
        return emit(*arguments, **options)

    monkeypatch.setattr(CompiledStep, "emit", noting)
    model = segmenters(lambda: unet(size=(None, None)))[0]
    for height in 160, 156, 152, 148:
        model.train_on_batch(*scans(1, height, 128))
    gc.collect()
    assert len(graphs) == 4 and [each() for each in graphs[:2]] == [None] * 2


@pytest.mark.slow
def test_labels_of_varying_length_share_an_images_graph():
    def make():
        model = unet()
        return keras.Model(model.input, layers.GlobalAveragePooling2D()(model.output))

    def loss(boxes, y):
        return tf.reduce_mean(tf.square(boxes - y[:, None]), [1, 2])

    pair, (x, _), rooms = segmenters(make, loss, compiling=lambda _: {}), scans(1, *SIZE), set()
    for count in 12, 11, 10, 9, 8, 7:
        for model in pair:
            model.train_on_batch(x, np.ones([1, count, 4], "float32"))
        rooms.add(sizer_of(pair[0]).latest[1].way.room)
    assert_same_weights(*pair)
    assert is_swept(pair[0]) and len(rooms) <= 2


@pytest.mark.slow
def test_a_graph_for_one_size_refuses_another():
    model = segmenters(lambda: unet(size=(None, None)))[0]
    model.predict(scans(1, *SIZE)[0], verbose=0)
    own = tf.function(model.predict_step, [tf.TensorSpec([1, None, None, 1])], autograph=False)
    assert own(scans(1, *SIZE)[0]).shape == [1, *SIZE, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have one size"):
        own(scans(1, 162, 128)[0])


def test_only_the_latest_sizes_keep_their_graphs():
    def way(size):
        return decisions.Way(1, None, decisions.Room(9, ((1, size),), 1).with_images())

    kept, made = decisions.ByWay(), []
    for each in [decisions.Way(), *map(way, [1, 2, 3, 4, 1, 5, 1, 2]), decisions.Way()]:
        kept.get(each, None, lambda own=each: made.append(own))
    assert made == [decisions.Way(), *map(way, [1, 2, 3, 4, 5, 2])]


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_dataset_whose_images_vary_in_size(steps_per_execution):
    def batches():
        spec = (tf.TensorSpec([None, None, None, 1]),) * 2
        own = [scans(1, 160, 128), scans(1, 128, 160), scans(1, 160, 128)]
        return [tf.data.Dataset.from_generator(lambda: own, output_signature=spec)]

    pair = segmenters(
        lambda: unet(group_norm, (None, None)),
        compiling=lambda _: {"steps_per_execution": steps_per_execution},
    )
    assert_fit_alike(pair, batches, steps_per_epoch=3)
    assert is_swept(pair[0])


@pytest.mark.slow
@pytest.mark.parametrize("global_batch", [False, True])
def test_replicas(global_batch):
    def make():
        images = keras.Input([*SIZE, 1])
        x = layers.Conv2D(8, 3, padding="same", activation="tanh")(images)
        x = (layers.BatchNormalization() if global_batch else group_norm())(x)
        return keras.Model(images, layers.Conv2D(1, 3, padding="same")(x))

    pair = segmenters(make, "mse", strategy=mirrored(), global_batch=global_batch, optimizer=None)
    for model in pair:
        model.fit(*scans(3, *SIZE), batch_size=2, shuffle=False, verbose=0)
    assert_same_weights(*pair, 1e-4)
    assert is_swept(pair[0])


@pytest.mark.slow
def test_the_limit_holds():
    ours, plain = segmenters(lambda: unet(group_norm, (512, 512)), memory_limit="12MiB")
    ours.train_on_batch(*(batch := scans(1, 512, 512)))
    peaks = [peak_bytes(model.train_on_batch, *batch) for model in (ours, plain)]
    assert peaks[0] < 12 * MIB < peaks[1] / 6


@pytest.mark.slow
def test_mixed_precision():
    pair = segmenters(lambda: unet(layers.BatchNormalization, dtype="mixed_bfloat16"))
    assert_fit_alike(pair, *scans(1, *SIZE), batch_size=1, tolerance=2e-2)
    assert is_swept(pair[0])


def test_explain_names_an_op_that_needs_the_whole_image():
    images = keras.Input([*SIZE, 1])
    x = layers.Conv2D(8, 3, padding="same")(images)
    x = layers.Lambda(lambda x: tf.roll(x, [1, 1, 1], [1, 2, 3]), name="odd")(x)
    model = keras.Model(images, layers.Conv2D(1, 3, padding="same")(x))
    model.compile("sgd", "mse")
    explained = tf_accum.explain(tf_accum.accumulate(model, memory_limit=LIMIT), *scans(1, *SIZE))
    assert "are refused" in explained
    assert "Given a whole image, for lack of a rule: Roll in layer 'odd'" in explained


@pytest.mark.slow
def test_a_full_disk_moves_nothing(monkeypatch):
    pair, batch = segmenters(lambda: unet(layers.BatchNormalization)), scans(1, *SIZE)
    with monkeypatch.context() as patch:
        patch.setattr(spool.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
        with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
            pair[0].train_on_batch(*batch)
    assert_same_weights(*pair, 0)
    assert_fit_alike(pair, *batch)
