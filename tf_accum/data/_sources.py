"""One worker's share of the records, from files, TFDS or a Dataset."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.data import _patterns, _records, _seeds, _shard_sets, _tfds

# Fixed, not taken from the machine's cores, because it decides the order of the records.
_FILES_AT_ONCE = 8

# With this many files each, one file more or less makes little difference to a worker.
_PLENTY_OF_FILES = 8

# Asking whether files have any record opens many of them, whereas an epoch of empty files is quick.
_EPOCHS_PER_CHECK_OF_FILES = 32


@dataclasses.dataclass(frozen=True)
class Shard:
    """Which of `count` input pipelines this is."""

    index: int
    count: int

    def of_records(self, records: tf.data.Dataset) -> tf.data.Dataset:
        return records if self.count == 1 else records.shard(self.count, self.index)

    def size(self, total: int) -> int:
        return len(range(self.index, total, self.count))


@dataclasses.dataclass(frozen=True)
class Source:
    """The records of one input pipeline.

    Attributes:
        description: Names the source in errors.
        read: Gives one epoch's records from the epoch's number.
        size: The records in an epoch, if known.
        decode: Decodes a record, where the source knows how.
        options: The tf.data options that the user set on the source.
        epochs_per_check: How often an endless read makes sure that there is still a record.
    """

    description: str
    read: Callable[[tf.Tensor], tf.data.Dataset]
    size: int | None = None
    decode: Callable[[tf.Tensor], Any] | None = None
    options: tf.data.Options | None = None
    epochs_per_check: int = 1


def resolve(
    source: Any,
    *,
    split: str | None,
    data_dir: str | os.PathLike[str] | None,
    shard: Shard,
    shuffle_seed: int | None,
    examples: bool,
) -> Source:
    """Interprets the `source` of `read_dataset`.

    Files keep their order if there is no seed. `examples` says that the records of a pattern have
    to be `tf.train.Example`s.
    """
    is_name = isinstance(source, str) and split is not None
    if data_dir is not None and not is_name:
        raise ValueError("`data_dir` is only for a TFDS name, given with a `split`.")
    if is_name or _is_builder(source):
        return _from_tfds(_tfds.prepare(source, split, data_dir), split, shard, shuffle_seed)
    if split is not None:
        raise ValueError(f"`split` is only for a TFDS name or builder, but `source` is {source!r}.")
    if isinstance(source, tf.data.Dataset):
        return _from_dataset("the dataset", source, shard)
    patterns = source if isinstance(source, list | tuple) else [source]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise TypeError(
            "`source` must be a TFDS name or builder, one or more TFRecord patterns or a "
            f"tf.data.Dataset, but is {source!r}."
        )
    paths = _patterns.match(patterns)
    for problem in (*_patterns.repeats(paths), *_shard_sets.gaps(paths)):
        warnings.warn(problem, stacklevel=3)
    return _from_files(repr(source), _records.whole_files(paths), shard, shuffle_seed, examples)


def _is_builder(source: Any) -> bool:
    # TFDS is slow to import, and whoever holds a builder has imported it already.
    tfds = sys.modules.get("tensorflow_datasets")
    return tfds is not None and isinstance(source, tfds.core.DatasetBuilder)


def _from_tfds(builder: Any, split: str | None, shard: Shard, shuffle_seed: int | None) -> Source:
    description = f"split {split!r} of {builder.name}"
    files = _tfds.record_files(builder, split)
    if files is None:
        return _from_dataset(description, _tfds.as_dataset(builder, split), shard)
    # By reading the files ourselves, we shuffle, and so checkpoint, records that are still encoded.
    source = _from_files(description, files, shard, shuffle_seed, examples=False)
    return dataclasses.replace(source, decode=builder.info.features.deserialize_example)


def _from_dataset(description: str, dataset: tf.data.Dataset, shard: Shard) -> Source:
    total = tf.get_static_value(dataset.cardinality())
    size = None if total is None or total < 0 else shard.size(int(total))
    return Source(description, lambda _: shard.of_records(dataset), size, options=dataset.options())


def _from_files(
    description: str,
    files: Sequence[_records.RecordFile],
    shard: Shard,
    shuffle_seed: int | None,
    examples: bool,
) -> Source:
    if len(files) % shard.count == 0 or len(files) >= _PLENTY_OF_FILES * shard.count:
        files, shard = files[shard.index :: shard.count], Shard(0, 1)
    counts = [file.take for file in files]
    size = None if -1 in counts else shard.size(sum(counts))
    whole = all((file.skip, file.take) == (0, -1) for file in files)

    def read(epoch: tf.Tensor) -> tf.data.Dataset:
        table = _records.table(files)
        at_once = 1
        if shuffle_seed is not None:
            # The same order on every worker, or sharding by record would not be a partition.
            key = _seeds.key(shuffle_seed, _seeds.Use.FILE_ORDER)
            table = _seeds.shuffle(table, len(files), key, epoch)
            at_once = min(len(files), _FILES_AT_ONCE)
        records = _records.read(table, at_once=at_once, examples=examples, whole=whole)
        records = shard.of_records(records)
        if size is None:
            return records
        return records.apply(tf.data.experimental.assert_cardinality(size))

    return Source(description, read, size, epochs_per_check=_EPOCHS_PER_CHECK_OF_FILES)
