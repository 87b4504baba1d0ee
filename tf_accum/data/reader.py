"""Builds an input pipeline whose iterator resumes exactly."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum import flags
from tf_accum.data import _checks, _seeds, _sources
from tf_accum.data.decoder import Decoder, ExampleDecoder
from tf_accum.data.parser import Parser


def read_dataset(
    source: Any,
    *,
    batch_size: int,
    is_training: bool,
    parser: Parser | None = None,
    decoder: Decoder | None = None,
    split: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    epochs: int | None = 1,
    shuffle_buffer: int = 4096,
    seed: int = 0,
    pad: bool = False,
    padding_values: Any = None,
    drop_remainder: bool = False,
    input_context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """Reads, shards, shuffles, repeats, decodes, parses, batches and prefetches.

    The arguments alone decide the result: every iterator gives the same batches, and one
    restored from a checkpoint goes on with exactly those that the saved one had left.

    Args:
        source: A TFDS builder, a TFDS name (told from a pattern by `split`), one or more patterns
            of TFRecord files (plain, GZIP or ZLIB), or a `tf.data.Dataset` of single examples.
        batch_size: Examples in a batch, over all the replicas of `input_context`.
        is_training: Whether to shuffle, and which of the parser's two methods to use.
        parser: A `Parser`, or anything with its `parse_fn`.
        decoder: A `Decoder`, or anything with its `decode`. TFDS decodes its own records.
        split: The TFDS split, such as `"train"` or `"train[:90%]"`.
        data_dir: Where TFDS keeps the data of a name. Missing data is prepared first.
        epochs: Passes over the data, or None for no end. A batch may span two epochs.
        shuffle_buffer: Records to shuffle among in training, or 0 to keep the stored order. They
            go into a checkpoint of the iterator, still encoded.
        seed: Decides the order of each epoch and `Parser.next_seed`.
        pad: Pad each dimension of unknown size to its largest in the batch.
        padding_values: What to pad with, as for `Dataset.padded_batch`. The default is zero, or
            the `pad_id` of a `TokenSequenceParser`.
        drop_remainder: Drop the very last batch if it is short.
        input_context: Gives each input pipeline its own share of the records.

    Returns:
        A dataset of batches.

    Raises:
        FileNotFoundError: If a pattern matches nothing.
        TypeError: If an argument has the wrong type.
        ValueError: If an argument has a bad value or does not apply to this source.

    Example:
        >>> examples = tf.data.Dataset.range(5)
        >>> batches = tf_accum.read_dataset(examples, batch_size=4, is_training=False, epochs=2)
        >>> [batch.numpy().tolist() for batch in batches]
        [[0, 1, 2, 3], [4, 0, 1, 2], [3, 4]]
    """
    flags.check(is_training=is_training, pad=pad, drop_remainder=drop_remainder)
    batch_size = _checks.integer("batch_size", batch_size, minimum=1)
    shuffle_buffer = _checks.integer("shuffle_buffer", shuffle_buffer, minimum=0)
    seed = _checks.integer("seed", seed, minimum=0)
    if epochs is not None:
        epochs = _checks.integer("epochs", epochs, minimum=1)
    if padding_values is not None and not pad:
        raise ValueError("`padding_values` has no effect without `pad=True`.")
    parse = None if parser is None else _method("parser", parser, "parse_fn")(is_training)
    decode = None if decoder is None else _method("decoder", decoder, "decode")
    shard = _sources.Shard(0, 1)
    if input_context is not None:
        shard = _shard(input_context)
        batch_size = input_context.get_per_replica_batch_size(batch_size)
    if not is_training:
        shuffle_buffer = 0

    records = _sources.resolve(
        source,
        split=split,
        data_dir=data_dir,
        shard=shard,
        shuffle_seed=seed if shuffle_buffer else None,
        examples=type(decoder) is ExampleDecoder,  # A subclass may unwrap its records first.
    )
    dataset = _repeat(records, epochs, shuffle_buffer, seed, shard)
    dataset = _transform(dataset, decode or records.decode, parse, seed, shard)
    if pad:
        if padding_values is None and hasattr(parser, "_padding_values"):
            padding_values = _parser_padding(parser, dataset.element_spec)
        dataset = dataset.padded_batch(batch_size, None, padding_values, drop_remainder)
    else:
        dataset = dataset.batch(batch_size, drop_remainder)

    if epochs is None:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        )

    if records.options is not None:
        dataset = dataset.with_options(records.options)
    # Sharding by file, which a strategy would try first, would deal out whole epochs instead.
    options = tf.data.Options()
    policy = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policy.OFF if input_context else policy.DATA
    return dataset.prefetch(2).with_options(options)


def _method(argument: str, value: Any, name: str) -> Callable[..., Any]:
    if isinstance(value, type) or not callable(getattr(value, name, None)):
        raise TypeError(f"`{argument}` must be an instance with a `{name}` method, not {value!r}.")
    return getattr(value, name)


def _shard(context: tf.distribute.InputContext) -> _sources.Shard:
    if not isinstance(context, tf.distribute.InputContext):
        raise TypeError(f"`input_context` must be a tf.distribute.InputContext, not {context!r}.")
    index, count = context.input_pipeline_id, context.num_input_pipelines
    if not 0 <= index < count:
        raise ValueError(f"`input_context` names input pipeline {index}, but there are {count}.")
    return _sources.Shard(index, count)


def _repeat(
    records: _sources.Source,
    epochs: int | None,
    shuffle_buffer: int,
    seed: int,
    shard: _sources.Shard,
) -> tf.data.Dataset:
    """Chains the epochs, each shuffled by its own number."""
    nothing_to_repeat = (
        f"Cannot repeat without end: input pipeline {shard.index} of {shard.count} gets no records "
        f"from {records.description}."
    )
    if epochs is None and records.size == 0:
        raise ValueError(nothing_to_repeat)

    def one_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        dataset = stored = records.read(epoch)
        if shuffle_buffer:
            key = _seeds.key(seed, _seeds.Use.RECORD_ORDER, shard.index)
            dataset = _seeds.shuffle(dataset, shuffle_buffer, key, epoch)
        if epochs is None and records.size is None:
            # Otherwise the search for an epoch with a record in it would never end.
            is_due = (epoch + 1) % records.epochs_per_check == 0
            dataset = dataset.concatenate(_fail_if_empty(stored, is_due, nothing_to_repeat))
        return dataset

    dataset = tf.data.Dataset.range(tf.int64.max if epochs is None else epochs).flat_map(one_epoch)
    if epochs is None or records.size is None:
        return dataset
    # tf.data cannot see a length through `flat_map`, and progress bars and Keras ask for it. It is
    # counted in records, so that a run can resume with another `batch_size`.
    return dataset.apply(tf.data.experimental.assert_cardinality(records.size * epochs))


def _fail_if_empty(dataset: tf.data.Dataset, is_due: tf.Tensor, message: str) -> tf.data.Dataset:
    """Returns a dataset like `dataset` with no elements, which raises if `dataset` has none.

    Unless the check `is_due`, it reads nothing and passes.
    """

    def check(found: tf.Tensor) -> tf.data.Dataset:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=found, data=[message])]):
            return dataset.take(tf.identity(tf.constant(0, tf.int64)))

    found = dataset.take(tf.cast(is_due, tf.int64)).map(lambda *_: True)
    return found.concatenate(tf.data.Dataset.from_tensors(~is_due)).take(1).flat_map(check)


def _transform(
    dataset: tf.data.Dataset,
    decode: Callable[[Any], Any] | None,
    parse: Callable[[Any], Any] | None,
    seed: int,
    shard: _sources.Shard,
) -> tf.data.Dataset:
    """Decodes and parses in one parallel map."""
    if decode is None and parse is None:
        return dataset

    def transform(position: tf.Tensor, example: Any) -> Any:
        with _seeds.example_scope(seed, shard.index, position):
            if decode is not None:
                example = decode(example)
            return example if parse is None else parse(example)

    return dataset.enumerate().map(transform, tf.data.AUTOTUNE, deterministic=True)


def _parser_padding(parser: Any, specs: Any) -> Any:
    """Returns the parser's padding in the types of its outputs."""
    values = parser._padding_values()
    if not any(values):
        return None
    return tuple(
        None if value is None else tf.constant(value, spec.dtype)
        for value, spec in zip(values, specs, strict=True)
    )
