"""What `read_dataset` needs of TensorFlow Datasets, which is imported only on use."""

import contextlib
import os
from typing import Any

import filelock
import tensorflow as tf

from tf_accum.data._records import RecordFile


def prepare(source: Any, split: str | None, data_dir: str | os.PathLike[str] | None) -> Any:
    """Returns the builder for a name or builder, with its data on disk."""
    import tensorflow_datasets as tfds

    import tf_accum.data.builders  # noqa: F401  (registers their names)

    data_dir = data_dir and os.path.expanduser(data_dir)  # TFDS would make a folder named `~`.
    # A strategy may call `read_dataset` while tracing, and builders run ops to encode examples.
    with tf.init_scope():
        builder = tfds.builder(source, data_dir=data_dir) if isinstance(source, str) else source
        if not builder.info.splits:
            with _lock(builder.data_dir):
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )
            if not builder.info.splits:  # Another process prepared it first.
                builder.info.read_from_directory(builder.data_dir)
    if split is None:
        raise ValueError(f"Pass a `split` of {builder.name}: one of {list(builder.info.splits)}.")
    return builder


def _lock(directory: str) -> contextlib.AbstractContextManager[Any]:
    """Keeps workers that share a local disk from preparing the same data at once."""
    if "://" in directory:
        return contextlib.nullcontext()
    parent, version = os.path.split(directory)
    return filelock.FileLock(os.path.join(parent, f".{version}.lock"))


def record_files(builder: Any, split: str | None) -> list[RecordFile] | None:
    """Returns the TFRecord files of a split, or None if the builder has its own way to read."""
    import tensorflow_datasets as tfds

    if builder.info.file_format != tfds.core.FileFormat.TFRECORD:
        return None
    try:
        instructions = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise ValueError(
            f"Cannot read split {split!r} of {builder.name}, which has "
            f"{list(builder.info.splits)}: {error}"
        ) from error
    if not instructions:
        raise ValueError(f"Split {split!r} of {builder.name} has no examples.")
    return [RecordFile(os.fspath(part.filename), "", part.skip, part.take) for part in instructions]


def as_dataset(builder: Any, split: str | None) -> tf.data.Dataset:
    """Returns a split in a fixed order, with no cache, which would go into checkpoints."""
    import tensorflow_datasets as tfds

    config = tfds.ReadConfig(try_autocache=False, skip_prefetch=True)
    return builder.as_dataset(split=split, shuffle_files=False, read_config=config)
