"""Reads TFRecord files, opening each once, with errors that name the file."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

# Records move in chunks of this many, so that the check for damage runs once a chunk.
_CHUNK = 32

# One chunk in this many is empty, and needs no file.
_PULSE = 32

_COMPRESSIONS = ("", "GZIP", "ZLIB")


class RecordFile(NamedTuple):
    """Some records of one file: all but the first `skip`, and at most `take` unless it is -1.

    `compression` is the one to try first.
    """

    path: str
    compression: str = ""
    skip: int = 0
    take: int = -1


def whole_files(paths: Sequence[str]) -> list[RecordFile]:
    """Expects each file to be compressed like the first one that has its extension.

    A look at every file would be dear: in cloud storage the smallest read fetches 64 MiB.
    """
    compressions: dict[str, str] = {}
    files = []
    for path in paths:
        extension = "".join(re.findall(r"\.[A-Za-z]+$", path))
        if extension not in compressions:
            compressions[extension] = _compression(path)
        files.append(RecordFile(path, compressions[extension]))
    return files


def _compression(path: str) -> str:
    with tf.io.gfile.GFile(path, "rb") as file:
        head = file.read(4096)
    try:
        unpacked = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(head, 1)  # Either header.
    except zlib.error:
        return ""
    if not unpacked:
        return ""
    return "GZIP" if head.startswith(b"\x1f\x8b") else "ZLIB"


def table(files: Sequence[RecordFile]) -> tf.data.Dataset:
    """Returns a dataset with one element for each file, for `read`."""
    paths, likeliest, skips, takes = zip(*files, strict=True)
    return tf.data.Dataset.from_tensor_slices(
        (
            list(paths),
            [",".join(dict.fromkeys([first, *_COMPRESSIONS])) for first in likeliest],
            tf.constant(skips, tf.int64),
            tf.constant(takes, tf.int64),
        )
    )


def read(files: tf.data.Dataset, *, at_once: int, examples: bool, whole: bool) -> tf.data.Dataset:
    """Returns the records of `files`, taking chunks in turn from `at_once` of them.

    With `examples`, a record that is not a `tf.train.Example` counts as damaged. `whole` says that
    no file has a `skip` or a `take`, which cost time for each record.
    """

    @tf.autograph.experimental.do_not_convert
    def one_file(path: tf.Tensor, to_try: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> Any:
        file = _Chunks(path, skip, None if whole else take, examples)
        compressions = tf.strings.split([to_try], ",").values
        # A stored iterator mirrors the steps that read each file, and holds that file's row of the
        # table. So the row tells the format: in version 1 it has a single compression.
        return tf.cond(
            tf.size(compressions) > 1,
            lambda: file.read(compressions),
            lambda: file.read_as_version_1(to_try),
        )

    return files.interleave(
        one_file, cycle_length=at_once, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    ).unbatch()


class _Chunks:
    """The checked records of one file.

    TensorFlow's error for a damaged record does not say which file it is in, and a dataset cannot
    catch an error. But it can drop one, and a dropped error leaves a gap in a numbering. So number
    the chunks before and after dropping errors, and raise our own where the two disagree. An empty
    chunk at the end makes sure that something follows the gap. So do empty chunks along the way:
    a file that cannot be opened fails for ever, and dropping errors cannot be cancelled.
    """

    def __init__(
        self, path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor | None, examples: bool
    ) -> None:
        self._path, self._skip, self._take, self._examples = path, skip, take, examples

    def read(self, compressions: tf.Tensor) -> tf.data.Dataset:
        """Uses the first of `compressions` under which the first chunk is sound."""

        def attempt(compression: tf.Tensor) -> tf.data.Dataset:
            numbered = self._numbered(compression)
            return numbered.take_while(lambda expected, found: (expected > 0) | (found[0] == 0))

        def is_before_the_end(expected: tf.Tensor, found: tuple[tf.Tensor, ...]) -> tf.Tensor:
            number, chunk = found[:2]
            return (tf.size(chunk) > 0) | (number % _PULSE == _PULSE - 1) | (number != expected)

        attempts = tf.data.Dataset.from_tensor_slices(compressions).flat_map(attempt)
        # If all fail, TensorFlow says that the file is missing or forbidden, or else this is a gap.
        zero, one = tf.constant(0, tf.int64), tf.constant(1, tf.int64)
        parsed = [tf.constant([], tf.int64)] if self._examples else []
        gap = (zero, (one, tf.constant([], tf.string), *parsed))
        failure = self._first_byte().map(lambda _: gap)
        # Stopping at the file's last chunk keeps the later attempts from opening it.
        return attempts.concatenate(failure).take_while(is_before_the_end).map(self._check)

    def read_as_version_1(self, compression: tf.Tensor) -> tf.data.Dataset:
        checked = self._numbered(compression).map(self._check)
        return self._first_byte().flat_map(lambda _: checked)

    def _first_byte(self) -> tf.data.Dataset:
        return tf.data.FixedLengthRecordDataset(self._path, 1, buffer_size=1).take(1)

    def _numbered(self, compression: tf.Tensor) -> tf.data.Dataset:
        """Gives `(expected, (number, chunk, ...))` for each sound chunk."""
        records = tf.data.TFRecordDataset(self._path, compression)
        if self._take is not None:
            records = records.skip(self._skip).take(self._take)
        empty = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
        turns = tf.data.Dataset.from_tensor_slices(tf.one_hot(_PULSE - 1, _PULSE, dtype=tf.int64))
        numbered = tf.data.Dataset.choose_from_datasets(
            [records.batch(_CHUNK).concatenate(empty), empty.repeat()], turns.repeat()
        ).enumerate()
        if self._examples:
            numbered = numbered.map(lambda number, chunk: (number, chunk, _try_parsing(chunk)))
        return numbered.ignore_errors(log_warning=True).enumerate()

    def _check(self, expected: tf.Tensor, found: tuple[tf.Tensor, ...]) -> tf.Tensor:
        number, chunk = found[:2]
        problem = "Corrupt or truncated record, or one that cannot be read"
        if self._examples:
            problem += " or is not a tf.train.Example"
        record = self._skip + (expected - expected // _PULSE) * _CHUNK
        message = [f"{problem}, in file", self._path, "at or soon after record", record]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=number == expected, data=message)]
        ):
            return tf.identity(chunk)


def _try_parsing(chunk: tf.Tensor) -> tf.Tensor:
    """Fails unless each record has the outline of an Example; it decodes no feature.

    Left to the decoder, such a record gives an error that quotes its bytes, which Python then
    usually fails to read as UTF-8.
    """
    absent = {"tf_accum/absent": tf.io.FixedLenFeature([], tf.int64, default_value=0)}
    return tf.io.parse_example(chunk, absent)["tf_accum/absent"]
