"""KerasHub's tasks, against the same task under plain Keras."""

import json
import shutil

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.backup.fits import At, Crash, bits
from tests.ecosystem import tasks
from tests.ecosystem.tasks import (
    language_model,
    large_vit,
    masked_language_model,
    resnet,
    text_classifier,
    vit,
)
from tests.support import ROOT, assert_same_weights, fit, mirrored, run_python

pytestmark = pytest.mark.filterwarnings(
    "error::tf_accum.InexactWarning", "error:Padding is not trimmed"
)


def compiled(model, optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.5, momentum=0.5), **options)
    return model


def adapted(dropout=0.0):
    model = language_model(dropout)
    model.backbone.enable_lora(2)
    return model


def dataset(data, batch_size):
    return tf.data.Dataset.from_tensor_slices(data if data[1:] else data[0]).batch(batch_size)


def trainer_of(model, data, **options):
    optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
    return tf_accum.Trainer(model, optimizer, "auto", data, progress=False, **options)


def preprocessed(data, *models):
    """Takes the models' preprocessors away. A byte-pair tokenizer takes seconds to trace."""
    data = models[0].preprocess_samples(*data)
    for model in models:
        model.preprocessor = None
    x, y, weights = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(np.array, data))
    return {"x": x, "y": y, "sample_weight": weights}


def assert_same_results(model, plain, **data):
    options = {"batch_size": 12, "verbose": 0}
    results = []
    for each in (model, plain):
        logs = each.fit(**data, **options, epochs=2, shuffle=False).history
        scores, predicted = each.evaluate(**data, **options), each.predict(data["x"], **options)
        results.append([*logs.values(), scores, predicted])
    assert_same_weights(model, plain)
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "plan"),
    [
        (text_classifier, {"micro_batch_size": 5}, "OnePass"),
        (resnet, {"micro_batch_size": 5}, "stages"),
        (large_vit, {"memory_limit": "64MiB"}, "OnePass"),
    ],
)
def test_a_classifier_is_split_after_its_preprocessor(make, options, plan):
    model, (x, y) = tf_accum.accumulate(compiled(make(0.1)), **options), tasks.data_for(make)
    assert_same_results(model, compiled(make(0.1)), x=x, y=y)
    assert plan in tf_accum.explain(model).split("Evaluation")[0]


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (language_model, tasks.data_for(language_model)),
        (masked_language_model, tasks.data_for(language_model)),
        (text_classifier, tasks.data_for(text_classifier)),
    ],
)
def test_a_task_without_a_preprocessor_is_trimmed(make, data):
    model, plain = compiled(make()), compiled(make())
    tf_accum.accumulate(model, micro_batch_size=4, trim_padding=True)
    assert_same_results(model, plain, **preprocessed(data, model, plain))
    assert "Training is trimmed" in tf_accum.explain(model)
    assert "Evaluation is trimmed" in tf_accum.explain(model)


def test_explain_and_verify_take_the_text_that_fit_takes():
    model = tf_accum.accumulate(compiled(adapted(), keras.optimizers.SGD(100.0)))
    assert "Peak: " in tf_accum.explain(model, tasks.texts())
    assert tf_accum.verify(model, tasks.texts())


def test_lora_is_trimmed_at_an_automatic_size_and_then_generates():
    model, plain = tf_accum.accumulate(adapted(), trim_padding=True), adapted()
    for each in (plain, model):
        compiled(each, keras.optimizers.SGD(100.0), sampler="greedy")
        for seed in range(2):
            each.train_on_batch(tasks.texts(seed=seed))
    assert max(np.abs(each).max() for each in plain.trainable_weights[1::2]) > 1e-3
    assert_same_weights(model, plain)
    assert "Training is trimmed" in tf_accum.explain(model)
    found, expected = (each.generate(["a b", "c"], stop_token_ids=None) for each in (model, plain))
    assert found == expected


@pytest.mark.parametrize("make", [text_classifier, vit])
def test_a_trainer_preprocesses_as_fit_does(make):
    data, plain = tasks.data_for(make), compiled(make())
    fit(plain, data, 8)
    batches = dataset(data, 8)
    trainer = trainer_of(make(), batches, micro_batch_size=3, eval_dataset=batches)
    found = trainer.train()[-1]["val_loss"]
    assert found == pytest.approx(plain.evaluate(batches, verbose=0)[0], rel=1e-5)
    assert_same_weights(trainer.model, plain)


def test_a_trainer_takes_text_that_is_already_tokenized():
    data, plain = tasks.data_for(text_classifier), compiled(text_classifier())
    fit(plain, data, 12)
    model = text_classifier()
    trainer_of(model, dataset(data, 6).map(model.preprocessor), steps=2).train()
    assert_same_weights(model, plain)


def augmented():
    model = vit()
    model.preprocessor = keras.layers.Pipeline(
        [keras.layers.RandomCrop(8, 8, seed=1), keras.layers.Rescaling(1 / 255)]
    )
    return model


@pytest.mark.parametrize(
    ("make", "data", "size"),
    [
        (lambda: adapted(0.1), tasks.data_for(language_model, 24), {"weight_per_update": 30}),
        (augmented, tasks.data_for(vit, 24), {"steps": 2}),
    ],
    ids=["byte pairs", "random crops"],
)
def test_a_trainer_resumes_exactly(make, data, size, tmp_path):
    def start():
        batches = dataset(data, 3)
        return trainer_of(
            make(), batches, **size, checkpoint_dir=tmp_path, checkpoint_every=1, keep=20
        )

    whole = start()
    whole.train()
    # As if it had been killed after three batches.
    for path in tmp_path.glob("ckpt-*"):
        if not path.name.startswith("ckpt-4."):
            path.unlink()
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "ckpt-4"')
    resumed = start()
    assert resumed.optimizer.num_accumulated() == 1
    resumed.train()
    assert resumed.updates == whole.updates
    assert_same_weights(resumed.model, whole.model, tolerance=0)


def test_a_fit_on_text_resumes_exactly(tmp_path):
    def run(folder, *extra):
        model = tf_accum.accumulate(compiled(adapted(0.1)), weight_per_update=30, leftover="carry")
        callbacks = [tf_accum.BackupAndRestore(tmp_path / folder, 1), *extra]
        data = tasks.data_for(language_model, 9)
        options = dict(epochs=2, validation_data=dataset(data, 9), callbacks=callbacks)
        return fit(model, data, 3, **options).history, bits(model)

    with pytest.raises(Crash):
        run("crashed", At("on_train_batch_end", 5))
    assert run("crashed") == run("whole")


def test_a_trainer_warns_of_a_preprocessor_that_cannot_resume(tmp_path):
    model = vit()
    model.preprocessor = lambda images: tf.random.uniform([]) * images[:, :8, :8]
    trainer = trainer_of(model, dataset(tasks.data_for(vit), 4), steps=1, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="RandomUniform, whose state no checkpoint holds"):
        trainer.train(updates=0)


@pytest.mark.parametrize("how", ["fit", "split", "replicas"])
def test_weight_per_update_counts_tokens_and_not_padding(how):
    # With the end token, the batches have 16, 4, 4, 6, 10, 6 and 4 targets among their 32.
    texts = [" ".join("abcdefg"[:words]) for words in np.repeat([7, 1, 1, 2, 4, 2, 1], 2)]
    plain = compiled(language_model())
    for rows in (slice(0, 2), slice(2, 10), slice(10, 14)):
        plain.train_on_batch(texts[rows])
    if how == "replicas":
        with mirrored().scope():
            model = language_model()
            trainer = trainer_of(model, dataset((texts,), 2), weight_per_update=16)
        trainer.train()
    else:
        model = compiled(language_model())
        tf_accum.accumulate(
            model, weight_per_update=16, micro_batch_size=1 if how == "split" else None
        )
        model.fit(**preprocessed((texts,), model), batch_size=2, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 3
    assert_same_weights(model, plain)


def test_a_stored_task_of_version_1_goes_on():
    """It has a frozen layer, and one batch of two. Its release wrote `expected.npz` after both."""
    stored = ROOT / "tests/stored/task-v1"
    model = keras.models.load_model(stored / "task.keras")
    tf_accum.accumulate(model, steps=2, merge_rows=True)
    assert (model.optimizer.iterations.numpy(), model.optimizer.num_accumulated()) == (1, 1)
    batch = np.load(stored / "batch.npz")
    model.train_on_batch(batch["x"].tolist(), batch["y"])
    assert_same_weights(model, list(np.load(stored / "expected.npz").values()))


class TestAHalfFilledWindow:
    data = tasks.data_for(text_classifier)

    @staticmethod
    def prepared(model):
        return tf_accum.accumulate(compiled(model), steps=2)

    @pytest.fixture(scope="class")
    def saved(self, tmp_path_factory):
        """The folder, and the weights after one more batch."""
        model, folder = self.prepared(text_classifier()), tmp_path_factory.mktemp("task")
        for _ in range(3):
            model.train_on_batch(*self.data)
        model.save_weights(folder / "all.weights.h5")
        model.save_task_weights(folder / "task.weights.h5")
        model.save(folder / "task.keras")
        model.save(folder / "unzipped", zipped=False)
        with pytest.warns(tf_accum.InexactWarning, match="then call load_weights"):
            keras.saving.save_model(model, folder / "bare.keras")
        with pytest.warns(tf_accum.InexactWarning, match="then call load_weights"):
            model.save_to_preset(folder / "preset")
        model.train_on_batch(*self.data)
        model.save(folder / "empty.keras")
        return folder, model.get_weights()

    @pytest.mark.filterwarnings("error:`compile..` was not called", "error:Skipping variable")
    @pytest.mark.parametrize("name", ["task.keras", "unzipped"])
    def test_comes_back_with_load_model(self, name, saved):
        folder, expected = saved
        model = tf_accum.accumulate(keras.models.load_model(folder / name), steps=2)
        assert type(model) is type(text_classifier())
        model.train_on_batch(*self.data)
        assert_same_weights(model, expected, tolerance=0)

    def test_comes_back_from_a_callback_with_frozen_parts(self, tmp_path):
        model, texts = language_model(), tasks.texts(seed=0)
        model.backbone.transformer_layers[0].trainable = False
        model.backbone.layer_norm.beta.trainable = False
        each_batch = keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{batch}}.keras", save_freq=1)
        self.prepared(model).fit(dataset((texts,), 1).take(4), callbacks=[each_batch], verbose=0)
        resumed = tf_accum.accumulate(keras.models.load_model(tmp_path / "3.keras"), steps=2)
        resumed.fit(dataset((texts,), 1).skip(3).take(1), verbose=0)
        assert_same_weights(resumed, model, tolerance=0)

    @pytest.mark.filterwarnings("ignore:Skipping variable")
    def test_may_be_left_out(self, saved, tmp_path):
        model = keras.models.load_model(saved[0] / "task.keras", compile=False)
        assert not isinstance(model.optimizer, tf_accum.AccumulatingOptimizer)
        expected = text_classifier()
        expected.load_weights(saved[0] / "all.weights.h5")
        assert_same_weights(model, expected, tolerance=0)
        self.prepared(model).train_on_batch(*self.data)
        model.save(tmp_path / "again.keras")
        assert keras.models.load_model(tmp_path / "again.keras").optimizer.num_accumulated() == 1

    def test_alone_makes_the_file_need_this_package(self, saved):
        program = (
            "import sys, keras, keras_hub\n"
            "keras.models.load_model(sys.argv[1])\n"
            "assert 'tf_accum' not in sys.modules\n"
            "import tf_accum\n"
            "assert keras.models.load_model(sys.argv[2]).optimizer.num_accumulated() == 1"
        )
        run_python("-c", program, saved[0] / "empty.keras", saved[0] / "task.keras")

    @pytest.mark.parametrize(
        ("change", "message"),
        [({"format_version": 2}, "Upgrade tf-accum"), ({"trainable": [True]}, "compile=False")],
    )
    def test_that_cannot_be_read_is_refused(self, change, message, saved, tmp_path):
        file = shutil.copytree(saved[0] / "unzipped", tmp_path / "task") / "config.json"
        stored = json.loads(file.read_text())
        file.write_text(json.dumps({**stored, "config": stored["config"] | change}))
        with pytest.raises(ValueError, match=message):
            keras.models.load_model(file.parent)

    def test_of_a_task_with_its_own_compile_is_warned_of(self, tmp_path):
        class Tempered(type(text_classifier())):
            def compile(self, *args, temperature=1.0, **kwargs):
                self.temperature = temperature
                super().compile(*args, **kwargs)

        stock = text_classifier()
        model = self.prepared(Tempered(stock.backbone, stock.num_classes, stock.preprocessor))
        model.train_on_batch(*self.data)
        with pytest.warns(tf_accum.InexactWarning, match="then call load_weights"):
            model.save(tmp_path / "task.keras")

    @pytest.mark.filterwarnings("ignore:`compile..` was not called", "ignore:Skipping variable")
    @pytest.mark.parametrize("way", ["weights", "task.keras", "bare.keras", "preset"])
    def test_comes_back_with_the_weights(self, way, saved):
        folder, expected = saved
        if way == "weights":
            model = self.prepared(text_classifier())
            model.load_weights(folder / "all.weights.h5")
        elif way.endswith(".keras"):
            model = self.prepared(keras.models.load_model(folder / way))
            model.load_weights(folder / way)
        else:
            model = self.prepared(keras_hub.models.TextClassifier.from_preset(f"{folder}/preset"))
            model.load_task_weights(folder / "task.weights.h5")
        model.train_on_batch(*self.data)
        assert_same_weights(model, expected, tolerance=0)

    def test_of_lora_needs_a_checkpoint(self, tmp_path):
        model, resumed = self.prepared(adapted()), self.prepared(adapted())
        for seed in range(3):
            model.train_on_batch(tasks.texts(seed=seed))
        for save, name in ((model.save, "a.keras"), (model.save_weights, "a.weights.h5")):
            with pytest.warns(tf_accum.InexactWarning, match="LoRA factors"):
                save(tmp_path / name)
        path = tf.train.Checkpoint(model=model).save(tmp_path / "c")
        tf.train.Checkpoint(model=resumed).restore(path).expect_partial()
        for each in (model, resumed):
            each.train_on_batch(tasks.texts(seed=3))
        assert resumed.optimizer.iterations.numpy() == 2
        assert_same_weights(resumed, model, tolerance=0)


_GROUPS = {"num_query_heads": 4, "num_key_value_heads": 2, "dropout": 0.1}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("GPT2", {"num_heads": 2}),
        ("Llama", _GROUPS),
        ("Gemma", _GROUPS | {"head_dim": 4, "use_sliding_window_attention": True}),
    ],
)
def test_a_row_that_does_not_fit(family, sizes):
    def make():
        keras.utils.set_random_seed(0)
        shared = {"num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
        backbone = getattr(keras_hub.models, f"{family}Backbone")(1000, **shared, **sizes)
        return compiled(getattr(keras_hub.models, f"{family}CausalLM")(backbone, None))

    ids = np.random.default_rng(0).integers(1, 1000, [2, 2, 701], "int32")
    x = {"token_ids": ids[0], "padding_mask": np.arange(701) < np.array([[701], [500]])}
    model, plain = tf_accum.accumulate(make(), memory_limit="3MiB"), make()
    logs = [
        each.train_on_batch(x, ids[1], np.float32(x["padding_mask"])) for each in (model, plain)
    ]
    np.testing.assert_allclose(*logs, 1e-5)
    assert_same_weights(model, plain)
    assert "Tiled" in tf_accum.explain(model)
