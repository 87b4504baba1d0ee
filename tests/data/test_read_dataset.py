import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf

from tests.forks import run_forked
from tf_accum.data import ExampleDecoder, Parser, read_dataset

DECODER = ExampleDecoder({"id": tf.io.FixedLenFeature([], tf.int64)})


class Seeded(Parser):
    def _parse_train_data(self, decoded_tensors):
        return {**decoded_tensors, "seeds": tf.stack([self.next_seed(), self.next_seed()])}

    def _parse_eval_data(self, decoded_tensors):
        return decoded_tensors


def read(source, **kwargs):
    decoder = None if isinstance(source, tf.data.Dataset) else DECODER
    defaults = {"batch_size": 7, "is_training": True, "decoder": decoder}
    return read_dataset(source, **{**defaults, **kwargs})


def column(batches, key="id"):
    return [value for batch in batches for value in batch[key].numpy().tolist()]


def in_memory(count):
    return tf.data.Dataset.from_tensor_slices({"id": np.arange(count)})


@pytest.fixture
def shards(write_records, tmp_path):
    """Spreads the ids below 120 over some files, of which every other one is gzipped."""

    def write(count):
        for index, ids in enumerate(np.array_split(range(120), count)):
            write_records(f"part-{index:02}", ids, "GZIP" if index % 2 else "")
        return str(tmp_path / "part-*")

    return write


def test_evaluation_keeps_the_order_and_reads_each_file_once(shards, tmp_path):
    patterns = [shards(3), tmp_path / "part-01"]
    assert column(read(patterns, is_training=False)) == list(range(120))


def test_each_epoch_is_a_new_permutation(shards):
    ids = column(read(shards(3), epochs=3))
    epochs = [tuple(ids[start : start + 120]) for start in (0, 120, 240)]
    assert len(ids) == 360 and len(set(epochs)) == 3
    assert all(sorted(epoch) == list(range(120)) for epoch in epochs)


def test_order_depends_on_the_seed_alone(shards):
    pattern = shards(2)
    dataset = read(pattern)
    first = column(dataset)
    assert column(dataset) == first
    tf.random.set_seed(0)
    try:
        assert column(read(pattern)) == first
    finally:
        tf.random.set_seed(None)
    assert column(read(pattern, seed=1)) != first
    assert column(read(pattern, shuffle_buffer=0)) == list(range(120))


@pytest.mark.parametrize("files", [0, 1, 3, 4, 17])
def test_pipelines_share_out_each_epoch(files, shards):
    source = shards(files) if files else in_memory(120)
    shares = []
    for index in range(2):
        context = tf.distribute.InputContext(2, index, num_replicas_in_sync=4)
        batches = list(read(source, batch_size=20, input_context=context))
        assert len(batches[0]["id"]) == 5
        shares.append(column(batches))
    assert sorted(shares[0] + shares[1]) == list(range(120))
    assert abs(len(shares[0]) - len(shares[1])) <= 8


def test_seeds_differ_by_call_example_epoch_and_pipeline():
    seeds = []
    for index in range(2):
        context = tf.distribute.InputContext(2, index)
        dataset = read(in_memory(10), parser=Seeded(), epochs=2, input_context=context)
        seeds += [tuple(seed) for pair in column(dataset, "seeds") for seed in pair]
    assert len(set(seeds)) == len(seeds) == 40


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("files", [0, 3])
def test_resumes_exactly(files, asynchronous, shards, tmp_path):
    source = shards(files) if files else in_memory(120)

    def start():
        return iter(read(source, parser=Seeded(), epochs=None, batch_size=30, shuffle_buffer=50))

    def take(iterator, count):
        batches = [next(iterator) for _ in range(count)]
        return list(zip(column(batches), column(batches, "seeds"), strict=True))

    expected = take(start(), 12)
    checkpoint = tf.train.Checkpoint(iterator=start())
    options = tf.train.CheckpointOptions(enable_async=asynchronous)
    paths, given = [], []
    for _ in range(6):  # An epoch is four micro-batches.
        paths.append(checkpoint.write(str(tmp_path / f"c{len(paths)}"), options))
        given += take(checkpoint.iterator, 1)
    checkpoint.sync()
    assert given == expected[:180]
    for done in (0, 1, 4, 5):
        resumed = start()
        tf.train.Checkpoint(iterator=resumed).read(paths[done]).expect_partial()
        assert take(resumed, 12 - done) == expected[30 * done :]


def test_checkpoint_does_not_grow_with_the_data(write_records, tmp_path):
    path = write_records("big", [os.urandom(500) for _ in range(20_000)])
    iterator = iter(read(path, decoder=None, shuffle_buffer=100, epochs=None))
    next(iterator)
    tf.train.Checkpoint(iterator=iterator).write(tmp_path / "c")
    assert sum(file.stat().st_size for file in tmp_path.glob("c.*")) < 500_000


@pytest.mark.parametrize(("drop", "sizes"), [(False, [7, 7, 6]), (True, [7, 7])])
def test_length_is_known(drop, sizes):
    dataset = read(in_memory(10), epochs=2, drop_remainder=drop)
    assert len(dataset) == len(sizes)
    assert [len(batch["id"]) for batch in dataset] == sizes
    assert read(in_memory(10), epochs=None).cardinality() == tf.data.INFINITE_CARDINALITY


def test_padding():
    ragged = tf.data.Dataset.range(1, 3).map(tf.range)
    (batch,) = read(ragged, is_training=False, pad=True, padding_values=np.int64(-1))
    assert batch.numpy().tolist() == [[0, -1], [0, 1]]


def test_ragged_and_tuple_elements_are_shuffled_together():
    rows = tf.ragged.constant([[[n] * n] for n in range(6)])
    (batch,) = read(tf.data.Dataset.from_tensor_slices((rows, tf.range(6))))
    assert batch[0].to_list() == [[[n] * n] for n in batch[1].numpy()]


def test_options_of_a_dataset_are_kept():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 3
    assert read(in_memory(3).with_options(options)).options().threading.private_threadpool_size == 3


def test_decoder_and_parser_need_not_derive_from_ours(write_records):
    class Foreign:
        def decode(self, serialized_example):
            return tf.strings.length(serialized_example)

        def parse_fn(self, is_training):
            return lambda length: {"id": length + 10 * is_training}

    path = write_records("a", [b"abc"])
    assert column(read(path, decoder=Foreign(), parser=Foreign())) == [13]


def test_under_a_strategy_and_inside_tf_function(shards):
    pattern = shards(2)
    distributed = tf.distribute.MirroredStrategy(["CPU:0"]).distribute_datasets_from_function(
        lambda context: read(pattern, input_context=context)
    )
    assert column(distributed) == column(tf.function(lambda: read(pattern))())
    assert len(column(tf.function(lambda: read(in_memory(9)))())) == 9


def test_plain_file_that_starts_like_gzip(write_records):
    path = write_records("odd[1]", [bytes(0x088B1F)])
    assert pathlib.Path(path).read_bytes().startswith(b"\x1f\x8b\x08")
    (batch,) = read(path, decoder=None)
    assert tf.strings.length(batch).numpy().tolist() == [0x088B1F]


@pytest.mark.parametrize("pattern", ["none-*", "no/folder/*"])
def test_pattern_that_matches_nothing(pattern, shards, tmp_path):
    with pytest.raises(FileNotFoundError, match=pattern[:-1]):
        read([shards(1), tmp_path / pattern])


def test_folder_instead_of_a_pattern(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        read(tmp_path)


def test_missing_feature(shards):
    decoder = ExampleDecoder({"colour": tf.io.FixedLenFeature([], tf.int64)})
    with pytest.raises(tf.errors.InvalidArgumentError, match="colour"):
        list(read(shards(1), decoder=decoder))


def test_record_that_is_not_an_example(write_records):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not a tf.train.Example.*/a\]"):
        list(read(write_records("a", [1, b"\xff\xfe rubbish"])))


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2 + 17],
        lambda data: data[:300] + bytes([data[300] ^ 255]) + data[301:],
        lambda data: b"These are not records at all.",
    ],
    ids=["truncated", "flipped", "foreign"],
)
def test_damaged_file_is_named(damage, compression, write_records, tmp_path):
    write_records("good", range(100))
    bad = pathlib.Path(write_records("bad", range(100), compression))
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Corrupt or truncated.*/bad\]"):
        list(read(tmp_path / "*", epochs=None).take(100))


def test_file_that_disappears(write_records):
    path = write_records("gone", range(3))
    dataset = read(path)
    os.remove(path)
    with pytest.raises(tf.errors.NotFoundError, match="gone"):
        list(dataset)


def read_a_file_that_opens_only_once(path):
    """As if it disappeared just after the check that it is there."""
    stock = tf.data.TFRecordDataset
    tf.data.TFRecordDataset = lambda name, compression: stock(name + "-gone", compression)
    for is_training in (True, False):
        iterator = iter(read(path, is_training=is_training, epochs=None))
        for _ in range(3):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"cannot be read.*/fleeting"):
                next(iterator)
        del iterator  # This waits for the threads that read ahead.


def test_file_that_disappears_while_it_is_opened(write_records):
    code = f"import sys, {__name__} as module; module.read_a_file_that_opens_only_once(sys.argv[1])"
    run_forked("-c", code, write_records("fleeting", range(3)), timeout=120)


@pytest.mark.parametrize("good", [0, 991, 992, 1024, 3000])
def test_damage_is_located_in_a_long_file(good, write_records):
    path = write_records("long", [*range(good), b"\xff", *range(50)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"record\] \[{good // 32 * 32}\]"):
        list(read(path, is_training=False, batch_size=500))


def test_no_records_end_a_finite_read_and_fail_an_endless_one(write_records):
    path = write_records("empty", [])
    assert column(read(path, epochs=2)) == []
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"no records from.*empty"):
        next(iter(read(path, epochs=None)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no records"):
        next(iter(read(in_memory(3).filter(lambda _: False), epochs=None)))
    with pytest.raises(ValueError, match="pipeline 1 of 2 gets no records"):
        read(in_memory(1), epochs=None, input_context=tf.distribute.InputContext(2, 1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "`batch_size` must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "`batch_size` must be an integer"),
        ({"epochs": -1}, ValueError, "`epochs`"),
        ({"shuffle_buffer": -1}, ValueError, "`shuffle_buffer`"),
        ({"seed": None}, TypeError, "`seed`"),
        ({"padding_values": 1}, ValueError, "pad=True"),
        ({"parser": Seeded}, TypeError, "`parser` must be an instance"),
        ({"decoder": len}, TypeError, "`decoder`"),
        ({"split": "train"}, ValueError, "`split` is only for"),
        ({"data_dir": "data"}, ValueError, "`data_dir` is only for"),
        ({"input_context": 1}, TypeError, "`input_context`"),
        ({"input_context": tf.distribute.InputContext(2, 2)}, ValueError, "pipeline 2"),
        ({"input_context": tf.distribute.InputContext(1, 0, 2)}, ValueError, "divisible"),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        read(in_memory(3), **arguments)


@pytest.mark.parametrize("source", [None, [], [1, 2], np.zeros(3)])
def test_bad_source(source):
    with pytest.raises(TypeError, match="`source` must be"):
        read(source)


def test_long_files_are_read_whole_and_resume(write_records, tmp_path):
    write_records("long-a", range(2100))
    write_records("long-b", range(2100, 3200), "GZIP")
    dataset = read(tmp_path / "long-*", batch_size=330, shuffle_buffer=8)
    expected = column(dataset)
    assert sorted(expected) == list(range(3200))
    iterator, resumed = iter(dataset), iter(dataset)
    for done in range(330, 3200, 330):
        next(iterator)
        path = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "saved"))
        tf.train.Checkpoint(iterator=resumed).read(path)
        assert column(resumed) == expected[done:]
