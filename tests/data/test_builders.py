import gzip
import pathlib
import pickle
import struct

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.support import run_python
from tf_accum.data import read_dataset
from tf_accum.data.builders import IdxFolder, UciDigits

IMAGES = np.arange(36, dtype=np.uint8).reshape(6, 2, 3)
LABELS = np.array([0, 1, 2, 3, 4, 4], np.uint8)


@pytest.fixture(autouse=True)
def no_bucket(monkeypatch):
    for name in ("gcs_dataset_info_files", "is_dataset_on_gcs"):
        monkeypatch.setattr(
            f"tensorflow_datasets.core.utils.gcs_utils.{name}",
            lambda *_: pytest.fail("TFDS was about to look in its bucket."),
        )


@pytest.fixture(scope="module")
def digits_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("tfds")


def examples(source, split, **kwargs):
    batches = read_dataset(source, split=split, batch_size=500, **{"is_training": False, **kwargs})
    return [
        (image.tobytes(), int(label))
        for batch in batches.as_numpy_iterator()
        for image, label in zip(batch["image"], batch["label"], strict=True)
    ]


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


def folder(path, changes=()):
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES)),
        "train-labels-idx1-ubyte": idx(LABELS),
        **dict(changes),
    }
    path.mkdir(exist_ok=True)
    for name, contents in files.items():
        if contents is not None:
            (path / name).write_bytes(contents)
    return path


def test_importing_the_package_imports_no_tfds():
    code = "import sys, tf_accum.data; sys.exit('tensorflow_datasets' in sys.modules)"
    run_python("-c", code)


def test_digits_are_split_without_loss(digits_dir):
    from sklearn.datasets import load_digits

    train, test = (examples("uci_digits", s, data_dir=digits_dir) for s in ("train", "test"))
    assert (len(train), len(test)) == (1442, 355)
    original = load_digits()
    restored = [
        (np.rint(np.frombuffer(image, np.uint8) / 255 * 16).tolist(), label)
        for image, label in train + test
    ]
    assert sorted(restored) == sorted(zip(original.data.tolist(), original.target, strict=True))
    assert UciDigits(data_dir=digits_dir).info.supervised_keys == ("image", "label")


def test_slices_and_shards_match_tfds(digits_dir):
    builder, split = UciDigits(data_dir=digits_dir), "train[10:50]+test[-5:]"
    ours = examples(builder, split)
    theirs = builder.as_dataset(split, as_supervised=True).as_numpy_iterator()
    assert sorted(ours) == sorted((image.tobytes(), label) for image, label in theirs)
    contexts = [tf.distribute.InputContext(3, index) for index in range(3)]
    shares = [examples(builder, split, is_training=True, input_context=c) for c in contexts]
    assert sorted(example for share in shares for example in share) == sorted(ours)
    assert len(read_dataset(builder, split=split, batch_size=10, is_training=True)) == 5


@pytest.mark.parametrize("split", [None, "validation", "train[:0]", "train["])
def test_bad_split(split, digits_dir):
    with pytest.raises(ValueError, match="uci_digits"):
        examples(UciDigits(data_dir=digits_dir), split)


def test_builder_without_record_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda self: None)
    (tmp_path / "train" / "cat").mkdir(parents=True)
    image = np.full([2, 2, 3], 9, np.uint8)
    (tmp_path / "train" / "cat" / "a.png").write_bytes(tf.io.encode_png(image).numpy())
    assert examples(tfds.ImageFolder(str(tmp_path)), "train") == [(image.tobytes(), 0)]


def test_idx_folder(tmp_path):
    others = {
        "train-images.idx3-ubyte": idx(IMAGES),  # Unpacked beside its archive.
        "set-t10k-images-idx3-ubyte.gz": idx(IMAGES[:1]),  # Unpacked, but not renamed.
        "set-t10k-labels-idx1-ubyte": idx(LABELS[:1] + 6),
        "._set-t10k-labels-idx1-ubyte": b"macOS metadata",
    }
    builder = IdxFolder(folder(tmp_path / "a", others), data_dir=tmp_path / "tfds")
    builder.download_and_prepare()
    expected = list(zip(map(np.ndarray.tobytes, IMAGES), LABELS, strict=True))
    assert sorted(examples(builder, "train")) == expected
    assert examples(pickle.loads(pickle.dumps(builder)), "test") == [(IMAGES[0].tobytes(), 6)]
    features = builder.info.features
    assert (features["image"].shape, features["label"].num_classes) == ((2, 3, 1), 7)


def test_different_data_is_prepared_separately(tmp_path):
    def labels(path):
        builder = IdxFolder(path, data_dir=tmp_path / "tfds")
        return sorted(label for _, label in examples(builder, "train"))

    ones = {"train-labels-idx1-ubyte": idx(np.ones(6, np.uint8))}
    assert labels(folder(tmp_path / "a")) == LABELS.tolist()
    assert labels(folder(tmp_path / "b", ones)) == [1] * 6
    assert labels(folder(tmp_path / "a", ones)) == [1] * 6


def test_data_that_another_worker_prepared_meanwhile(tmp_path):
    first, second = (IdxFolder(folder(tmp_path / "a"), data_dir=tmp_path / "t") for _ in range(2))
    assert examples(first, "train") == examples(second, "train")


@pytest.mark.parametrize(
    ("name", "contents", "error", "message"),
    [
        ("train-labels-idx1-ubyte", None, FileNotFoundError, "no file of labels"),
        ("train-labels-idx1-ubyte", idx(LABELS)[:-1], ValueError, "13 bytes.*calls for 14"),
        ("train-labels-idx1-ubyte", idx(LABELS[:5]), ValueError, r"6 images.*\(5,\)"),
        ("train-labels-idx1-ubyte", b"<html>", ValueError, "not an IDX file"),
        ("train-labels-idx1-ubyte", b"", ValueError, "not an IDX file"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES))[:-9], ValueError, "damaged"),
        ("train-images-idx3-ubyte.gz", idx(LABELS), ValueError, "grey or RGB"),
        ("other-train-labels-idx1-ubyte", idx(LABELS + 1), ValueError, "they differ"),
    ],
    ids=["missing", "short", "count", "html", "empty", "gzip", "swapped", "ambiguous"],
)
def test_bad_idx_file(name, contents, error, message, tmp_path):
    with pytest.raises(error, match=message):
        IdxFolder(folder(tmp_path, {name: contents}), data_dir=tmp_path / "tfds")


def test_bad_idx_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no IDX files"):
        IdxFolder(tmp_path)
    test = {"test-images-idx3-ubyte": idx(IMAGES[:, :1]), "test-labels-idx1-ubyte": idx(LABELS)}
    with pytest.raises(ValueError, match="differ in shape"):
        IdxFolder(folder(tmp_path, test))


def test_folders_may_start_at_home_and_hold_brackets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder(tmp_path / "a[1]"))
    folder(tmp_path / "a1", {"train-labels-idx1-ubyte": idx(LABELS + 1)})
    for data_dir in ("~/t[1]", pathlib.Path("~/t[1]"), tmp_path / "t[1]"):
        found = examples(IdxFolder("~/a[1]", data_dir=data_dir), "train")
        assert sorted(label for _, label in found) == LABELS.tolist()
    assert (tmp_path / "t[1]" / "idx_folder").is_dir() and not pathlib.Path("~").exists()


def test_the_data_of_any_name_may_be_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda self: None)

    class AtHome(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(shape=(2, 3, 1)), "label": np.int64}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"image": IMAGES[0, ..., None], "label": 7}

    for data_dir in ("~/t[1]", pathlib.Path("~/t[1]")):
        assert examples("at_home", "train", data_dir=data_dir) == [(IMAGES[0].tobytes(), 7)]
    assert [path.name for path in tmp_path.iterdir()] == ["t[1]"]
