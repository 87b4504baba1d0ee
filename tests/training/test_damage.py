"""A Trainer's folder as disks, copies and kills leave it."""

import contextlib
import itertools
import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import ROOT
from tests.training import test_stored_run
from tests.training.runs import batches, bits, checkpoints_in, contents, network, start, undisturbed
from tf_accum.resuming import choice
from tf_accum.resuming.bundle import Bundle, Damaged
from tf_accum.resuming.files import Files
from tf_accum.resuming.optimizer_kind import guess_kind, kind_of

pytestmark = [pytest.mark.autotuned, pytest.mark.filterwarnings("error::UserWarning")]
O = keras.optimizers  # noqa: E741
DATA = ".data-00000-of-00001"
FILES = [".index", DATA, ".input-0.index", f".input-0{DATA}"]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :]


HARMS = {
    "missing": None,
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "flipped": lambda data: flipped(data, len(data) // 2),
    "footer": lambda data: flipped(data, len(data) - 44),
    "zeroed": lambda data: bytes(len(data)),
}
PRODUCT = list(itertools.product(FILES, HARMS))


def harm(path, how):
    path.write_bytes(HARMS[how](path.read_bytes())) if HARMS[how] else path.unlink()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    start(folder).train(updates=2)
    assert checkpoints_in(folder) == [1, 2, 3]  # After 0, 3 and 4 batches.
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The first release's run, with a copy of its checkpoint as a later one."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1/runs", tmp_path / "runs"))
    folder = tmp_path / "runs/finite"
    for suffix in FILES:
        shutil.copy(folder / f"ckpt-2{suffix}", folder / f"ckpt-3{suffix}")
    (folder / "checkpoint").write_text('model_checkpoint_path: "ckpt-3"')
    return folder


@pytest.mark.parametrize(("suffix", "how"), PRODUCT)
def test_each_harm_to_each_file_is_found(run, released, suffix, how):
    for folder in run, released:
        harm(folder / f"ckpt-3{suffix}", how)
        stored, warning = choice.choose(Files(folder), 1)
        assert stored.number == 2
        assert "ckpt-3 is damaged" in warning


@pytest.mark.parametrize(
    ("suffix", "how"),
    [
        pytest.param(*case, marks=() if case == (FILES[3], "flipped") else pytest.mark.slow)
        for case in PRODUCT
    ],
)
def test_the_run_falls_back_and_ends_as_an_undisturbed_one(run, suffix, how):
    harm(run / f"ckpt-3{suffix}", how)
    before = contents(run)
    with pytest.warns(UserWarning, match="ckpt-3 is damaged.*resumes from ckpt-2"):
        trainer = start(run)
    assert contents(run) == before
    trainer.train(updates=2)
    assert checkpoints_in(run) == [1, 2, 3]
    assert contents(run / "set-aside") == {k: v for k, v in before.items() if "ckpt-3" in k}
    assert start(run).updates == 2
    trainer.train()
    assert bits(trainer) == undisturbed()


def test_it_falls_back_past_several_and_refuses_if_none_is_whole(run):
    for path in run.glob("ckpt-3.*"):
        path.unlink()
    harm(run / f"ckpt-2{DATA}", "flipped")
    with pytest.warns(UserWarning, match="ckpt-3 is damaged.*ckpt-2 is damaged.*from ckpt-1"):
        assert start(run).updates == 0
    harm(run / "ckpt-1.input-0.index", "missing")
    for _ in ("with the pointer", "without"):
        before = contents(run)
        with pytest.raises(ValueError, match=r"No checkpoint in .* is whole"):
            start(run)
        assert contents(run) == before
        (run / "checkpoint").unlink(missing_ok=True)


def test_a_damaged_block_of_a_long_index_is_found(tmp_path):
    variables = {f"v{number}" + "x" * 2000: tf.Variable(0) for number in range(300)}
    prefix = tf.train.Checkpoint(**variables).write(tmp_path / "c")
    Bundle(prefix).verify()
    harm(tmp_path / "c.index", "flipped")
    with pytest.raises(Damaged, match="index lacks"):
        Bundle(prefix)


POINTERS = {
    "lost": None,
    "empty": b"",
    "text": b"garbage",
    "binary": b"\xff\xfe\0\x80",
    "stale": b'model_checkpoint_path: "ckpt-1"',
    "moved": b'model_checkpoint_path: "/where/it/was/ckpt-3"',
}


@pytest.mark.parametrize("how", POINTERS)
def test_the_pointer_file_is_not_needed_and_is_mended(run, how):
    pointer = run / "checkpoint"
    pointer.unlink() if POINTERS[how] is None else pointer.write_bytes(POINTERS[how])
    is_behind = pytest.warns(UserWarning, match="names ckpt-1, but .* newer ckpt-3")
    with is_behind if how == "stale" else contextlib.nullcontext():
        trainer = start(run)
    assert trainer.updates == 2
    with trainer._folder.writing():
        assert tf.train.latest_checkpoint(run) == str(run / "ckpt-3")
    assert checkpoints_in(run) == [1, 2, 3]


def test_a_copy_does_not_follow_the_pointer_to_its_original(run, original):
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{original}/ckpt-3"')
    before = contents(original)
    start(run, keep=1).train(updates=2)
    assert (checkpoints_in(run), contents(original)) == ([4], before)


def test_what_a_kill_leaves_is_cleared_by_training_and_nothing_else_is(run):
    part = "part-00000-of-00001.data-00000-of-00001.tempstate123"
    ours = [
        f"ckpt-2_temp/{part}",
        f"ckpt-4_temp/{part}",
        f"ckpt-4.input-1_temp/{part}",
        "ckpt-4.input-0.index",
        "ckpt-4.index",
        "checkpoint.tmp" + "0a" * 16,
    ]
    others = [
        "my_temp/a",
        f"model-4_temp/{part}",
        "ckpt-1_temp/notes",
        "ckpt-4.txt",
        "checkpoint.tmp",
    ]
    before = contents(run)
    for name in ours + others:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).touch()
    trainer = start(run)
    assert all((run / name).exists() for name in ours)
    with trainer._folder.writing():
        assert contents(run).keys() == {*before, *others}
    assert {path.name for path in run.glob("*_temp")} == {"my_temp", "model-4_temp", "ckpt-1_temp"}


def test_a_kill_in_the_first_save_starts_again(run):
    for path in run.iterdir():
        if not path.name.startswith("ckpt-1.input"):
            path.unlink()
    (run / "ckpt-1_temp").mkdir()
    assert start(run).updates == 0


@pytest.mark.parametrize("name", ["run[1]", "a*b?\\c", "~", "~run"])
def test_a_folders_name_is_no_pattern(run, name, monkeypatch):
    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("HOME", str(run.parent / "home"))
    shutil.copytree(run, f"{name}/a", ignore=shutil.ignore_patterns("ckpt-3*", "checkpoint"))
    shutil.copytree(run, "run1/a")
    assert start(f"{name}/a").updates == 1


@pytest.mark.parametrize("path", ["~/run[1]", "ram://damage/run"])
def test_a_run_is_written_and_resumed_at_home_and_on_a_remote_file_system(
    path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    start(path, keep=1).train(updates=2)
    assert start(path).updates == 2
    names = set(tf.io.gfile.listdir(os.path.expanduser(path))) - {".lock"}
    assert names == {"checkpoint", *(f"ckpt-3{suffix}" for suffix in FILES)}
    assert os.listdir() == ["home"] * path.startswith("~")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: {"optimizer": "adamw"}, "optimizer, Adam, and this Trainer has AdamW"),
        (lambda: {"optimizer": "sgd"}, "optimizer, Adam, and this Trainer has SGD"),
        (lambda: {"optimizer": O.Adamax(name="adam")}, "Adam, and this Trainer has Adamax"),
        (lambda: {"optimizer": O.LossScaleOptimizer(O.Adam())}, r"has LossScaleOptimizer\(Adam\)"),
        (lambda: {"dataset": batches().take(5)}, "built differently"),
    ],
)
def test_a_refusal_changes_nothing(run, changed, message):
    model, generator = network(), tf.random.get_global_generator()
    generator.reset_from_seed(7)
    before = model.get_weights(), generator.state.numpy(), contents(run)
    with pytest.raises(ValueError, match=message):
        start(run, model=model, **changed())
    np.testing.assert_equal((model.get_weights(), generator.state.numpy(), contents(run)), before)


def test_extra_state_that_does_not_fit_is_refused_before_anything_is_restored(tmp_path):
    with (trainer := start(tmp_path, extra_state={"v": [tf.Variable([1.0])]}))._folder.writing():
        trainer.model.set_weights([weights + 1 for weights in trainer.model.get_weights()])
        trainer._save()
    for other in tf.Variable([1.0, 2.0]), keras.Variable([1], dtype="int32"):
        model = network()
        with pytest.raises(ValueError, match=r"extra/v/0 as float32 \[1\], but it is now"):
            start(tmp_path, model=model, extra_state={"v": [other]})
        np.testing.assert_equal(model.get_weights(), network().get_weights())


def test_the_first_releases_optimizer_is_known_by_its_variables(released):
    def start_with(optimizer):
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        start(released, optimizer, model, batches((np.ones([4, 1]), np.ones([4, 1]))))

    for other in O.AdamW(), O.Adadelta(), O.SGD():
        with pytest.raises(ValueError, match=f"Adam, and this Trainer has {kind_of(other)}"):
            start_with(other)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(O, "MultiOptimizer"), reason="this Keras has none")
def test_the_optimizers_within_a_multi_optimizer_are_stored_and_named(tmp_path):
    def several(kind=O.Adam):
        return O.MultiOptimizer(O.OptimizerMap(O.SGD(), {".*kernel": kind()}))

    (first := start(tmp_path, several())).train(updates=2)
    assert bits(start(tmp_path, several())) == bits(first)
    with pytest.raises(ValueError, match=r"\(Adam, SGD\), and this Trainer has .*\(Lamb, SGD\)"):
        start(tmp_path, several(O.Lamb))


class Own(O.Adam):
    pass


@pytest.mark.parametrize(
    ("stored", "live", "kind"),
    [
        (lambda: O.AdamW(name="adamw"), O.AdamW, "AdamW"),
        (lambda: O.AdamW(name="adam_w_12"), O.Adam, "AdamW"),
        (O.Adam, lambda: O.Adam(name="mine"), "Adam"),
        (lambda: O.Adam(name="mine"), O.Adam, "Adam"),
        (lambda: O.Adam(name="mine"), O.Adamax, "one named 'mine'"),
        (lambda: Own(name="adam"), lambda: Own(name="adam"), "Own"),
        (Own, Own, "Own"),
        (
            lambda: O.LossScaleOptimizer(O.Lamb()),
            lambda: O.LossScaleOptimizer(O.Adam()),
            "LossScaleOptimizer(Lamb)",
        ),
        (lambda: O.LossScaleOptimizer(O.Adam()), O.Adam, "LossScaleOptimizer(Adam)"),
        (O.Adam, lambda: O.LossScaleOptimizer(O.Adam()), "Adam"),
    ],
)
def test_kinds_that_only_names_tell(stored, live, kind, tmp_path):
    stored, live, weights = stored(), live(), [keras.Variable([1.0])]
    stored.build(weights), live.build(weights)
    prefix = tf.train.Checkpoint(optimizer=stored, v=weights).write(tmp_path / "c")
    assert guess_kind(Bundle(prefix).variable_names("optimizer"), live) == kind


def test_a_checkpoint_that_the_first_release_wrote_with_nan_is_passed_over(released):
    def spoil(number):
        prefix = str(released / f"ckpt-{number}")
        reader = tf.train.load_checkpoint(prefix)
        values = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
        values["variables/0/.ATTRIBUTES/VARIABLE_VALUE"] *= np.nan
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(map(tf.constant, values.values())),
        )

    spoil(3)
    with pytest.warns(UserWarning, match="ckpt-3 holds NaN.*resumes from ckpt-2"):
        assert np.isfinite(test_stored_run.make("finite", 2).model.get_weights()[0])
    spoil(2)
    assert choice.choose(Files(released), 1)[0].number == 3
