from pathlib import Path

import pytest
import tensorflow as tf

from tf_accum import native
from tf_accum.native import library


@pytest.fixture(scope="module")
def content():
    return Path(native.library_path()).read_bytes()


@pytest.fixture
def refusal(content, tmp_path, monkeypatch):
    """The error for a TF_ACCUM_LIBRARY with these bytes, which must never reach the loader."""

    def refusal(data):
        path = tmp_path / "library.so"
        if data is not None:
            path.write_bytes(data)
        monkeypatch.setenv("TF_ACCUM_LIBRARY", str(path))
        monkeypatch.setattr(tf, "load_op_library", lambda _: pytest.fail("It was loaded."))
        monkeypatch.setattr(library, "raw_ops", library._RawOps())
        with pytest.raises(native.BuildError, match="unset TF_ACCUM_LIBRARY") as caught:
            library.raw_ops.AccumulatorClose  # noqa: B018
        assert native.unavailable_because() == str(caught.value)
        assert str(path) in str(caught.value)
        return str(caught.value)

    return refusal


def test_a_library_for_another_release_is_refused(content, refusal):
    start = content.index(b"tf_accum stamp: ")
    stamp = content[start : content.index(b"\0", start)]
    other = stamp.replace(f"={tf.__version__} ".encode(), b"=1.2.3 ")
    message = refusal(content.replace(stamp, other) + bytes(len(stamp)))
    assert "built for TensorFlow 1.2.3" in message and f"is TensorFlow {tf.__version__}" in message


def test_a_library_from_other_headers_is_refused(content, refusal):
    ours = f"graph_def={tf.version.GRAPH_DEF_VERSION}".encode()
    assert "GraphDef version 1000" in refusal(content.replace(ours, b"graph_def=1000"))


def test_a_library_from_another_tf_accum_is_refused(content, refusal):
    assert "it has interface 0" in refusal(content.replace(b" interface=2\0", b" interface=0\0"))


@pytest.mark.parametrize("size", [20, 100_000, -1])
def test_a_truncated_library_is_refused(content, refusal, size):
    assert "is cut short" in refusal(content[:size])


def test_other_files_are_refused(refusal):
    assert "is not a file" in refusal(None)
    assert "is not a tf_accum op library" in refusal(b"")


def test_a_failure_of_the_loader_names_the_fix(tmp_path, monkeypatch):
    path = tmp_path / "library.so"
    graph_def = tf.version.GRAPH_DEF_VERSION
    path.write_text(f"tf_accum stamp: tensorflow= graph_def={graph_def} interface=2\0")
    monkeypatch.setenv("TF_ACCUM_LIBRARY", str(path))
    with pytest.raises(native.BuildError, match=r"cannot load .*Build it again"):
        dir(library._RawOps())


def test_the_path_stays_that_of_the_loaded_library(monkeypatch):
    assert native.unavailable_because() is None
    loaded = native.library_path()
    monkeypatch.setenv("TF_ACCUM_LIBRARY", "/another/library.so")
    assert native.library_path() == loaded


def test_a_wrong_instruction_set_lists_the_right_ones(monkeypatch):
    monkeypatch.setenv("TF_ACCUM_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"\(baseline.*but is 'mmx'"):
        dir(library._RawOps())
