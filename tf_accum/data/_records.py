"""Finds TFRecord files and reads them, with errors that name the file."""

import concurrent.futures
import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

# Records move in chunks of this many, so that the check for damage runs once a chunk.
_CHUNK = 32

# One chunk in this many is empty, and needs no file.
_PULSE = 32


class RecordFile(NamedTuple):
    """Some records of one file: all but the first `skip`, and at most `take` unless it is -1."""

    path: str
    compression: str = ""
    skip: int = 0
    take: int = -1


def match(patterns: Sequence[str | os.PathLike[str]]) -> list[RecordFile]:
    """Returns each matching file once, in an order that is the same on every worker."""
    paths: dict[str, None] = {}
    for pattern in patterns:
        paths.update(dict.fromkeys(_glob(os.fspath(pattern))))
    # On a remote file system each look at a file is a round trip.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(map(RecordFile, paths, pool.map(_compression, paths)))


def _glob(pattern: str) -> list[str]:
    try:
        # A file's own name may hold characters that mean something in a pattern.
        paths = [pattern] if tf.io.gfile.exists(pattern) else tf.io.gfile.glob(pattern)
    except tf.errors.NotFoundError:
        paths = []
    if not paths:
        raise FileNotFoundError(
            f"No file matches {pattern!r}. If that is a TFDS name, pass `split` as well."
        )
    return sorted(paths)


def _compression(path: str) -> str:
    if tf.io.gfile.isdir(path):
        raise IsADirectoryError(f"{path!r} is a folder. Give a pattern for the files in it.")
    with tf.io.gfile.GFile(path, "rb") as file:
        head = file.read(4096)
    if not head.startswith(b"\x1f\x8b"):
        return ""
    # A plain file starts with its first record's length, which can look like gzip's magic number.
    try:
        zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head)
    except zlib.error:
        return ""
    return "GZIP"


def table(files: Sequence[RecordFile]) -> tf.data.Dataset:
    """Returns a dataset with one element for each file, for `read`."""
    paths, compressions, skips, takes = zip(*files, strict=True)
    return tf.data.Dataset.from_tensor_slices(
        (
            list(paths),
            list(compressions),
            tf.constant(skips, tf.int64),
            tf.constant(takes, tf.int64),
        )
    )


def read(files: tf.data.Dataset, *, at_once: int, examples: bool, whole: bool) -> tf.data.Dataset:
    """Returns the records of `files`, taking chunks in turn from `at_once` of them.

    With `examples`, a record that is not a `tf.train.Example` counts as damaged. `whole` says that
    no file has a `skip` or a `take`, which cost time for each record.
    """

    def one_file(path: tf.Tensor, compression: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> Any:
        records = tf.data.TFRecordDataset(path, compression)
        return _chunks(records if whole else records.skip(skip).take(take), path, skip, examples)

    return files.interleave(
        one_file, cycle_length=at_once, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    ).unbatch()


def _chunks(
    records: tf.data.Dataset, path: tf.Tensor, skip: tf.Tensor, examples: bool
) -> tf.data.Dataset:
    """Checks the records of one file.

    TensorFlow's error for a damaged record does not say which file it is in, and a dataset cannot
    catch an error. But it can drop one, and a dropped error leaves a gap in a numbering. So number
    the chunks before and after dropping errors, and raise our own where the two disagree. An empty
    chunk at the end makes sure that something follows the gap. So do empty chunks along the way:
    a file that cannot be opened fails for ever, and dropping errors cannot be cancelled.
    """
    empty = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
    turns = tf.data.Dataset.from_tensor_slices(tf.one_hot(_PULSE - 1, _PULSE, dtype=tf.int64))
    numbered = tf.data.Dataset.choose_from_datasets(
        [records.batch(_CHUNK).concatenate(empty), empty.repeat()], turns.repeat()
    ).enumerate()
    if examples:
        numbered = numbered.map(lambda number, chunk: (number, chunk, _try_parsing(chunk)))
    problem = "Corrupt or truncated record, or one that cannot be read"
    if examples:
        problem += " or is not a tf.train.Example"

    def check(expected: tf.Tensor, numbered_chunk: tuple[tf.Tensor, ...]) -> tf.Tensor:
        number, chunk = numbered_chunk[:2]
        record = skip + (expected - expected // _PULSE) * _CHUNK
        message = [f"{problem}, in file", path, "at or soon after record", record]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=number == expected, data=message)]
        ):
            return tf.identity(chunk)

    checked = numbered.ignore_errors(log_warning=True).enumerate().map(check)
    # A file that is missing or forbidden gets TensorFlow's own error, which does name it.
    opened = tf.data.FixedLengthRecordDataset(path, 1, buffer_size=1).take(1)
    return opened.flat_map(lambda _: checked)


def _try_parsing(chunk: tf.Tensor) -> tf.Tensor:
    """Fails unless each record has the outline of an Example; it decodes no feature.

    Left to the decoder, such a record gives an error that quotes its bytes, which Python then
    usually fails to read as UTF-8.
    """
    absent = {"tf_accum/absent": tf.io.FixedLenFeature([], tf.int64, default_value=0)}
    return tf.io.parse_example(chunk, absent)["tf_accum/absent"]
