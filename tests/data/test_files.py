"""Finding record files, telling their compression, and how often they are opened."""

import collections
import contextlib
import ctypes
import os
import pathlib
import random
import struct
import warnings

import pytest
import tensorflow as tf

from tf_accum.data import read_dataset

COMPRESSIONS = ["", "GZIP", "ZLIB"]


def dataset(source, **options):
    return read_dataset(source, **{"is_training": False, "batch_size": 50, **options})


def records(batches):
    return [record for batch in batches for record in batch.numpy()]


def numbers(start, stop):
    return [b"%d" % number for number in range(start, stop)]


@contextlib.contextmanager
def counting_opens(folder):
    """Gives a counter that, after the block, has how often each file of `folder` was opened."""
    libc, opens = ctypes.CDLL(None), collections.Counter()
    opened, closed = 0x20, 0x10  # Two like events in a row would be merged into one.
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as watcher:
        assert libc.inotify_add_watch(watcher.fileno(), bytes(folder), opened | closed) > 0
        yield opens
        events = watcher.read(1 << 20) or b""
    while events:
        _, kind, _, size = struct.unpack_from("iIII", events)
        name, events = events[16 : 16 + size].rstrip(b"\0"), events[16 + size :]
        if name and kind & opened:
            opens[name.decode()] += 1


class TestCompression:
    @pytest.mark.parametrize("first", ["", "ZLIB"])
    def test_any_mixture_is_read_and_resumes(self, first, write_records, tmp_path):
        for index, compression in enumerate([first, *COMPRESSIONS]):
            write_records(f"part-{index}", numbers(70 * index, 70 * index + 70), compression)
            write_records(f"part-{index}-empty", [], compression)
        batches = dataset(tmp_path / "part-*")
        iterator, resumed = iter(batches), iter(batches)
        for done in (100, 200):
            assert records([next(iterator), next(iterator)]) == numbers(done - 100, done)
            path = tf.train.Checkpoint(it=iterator).write(tmp_path / "saved")
            tf.train.Checkpoint(it=resumed).read(path)
            assert records(resumed) == numbers(done, 280)

    @pytest.mark.parametrize("first", COMPRESSIONS[1:])
    def test_plain_files_that_start_like_compressed_ones(self, first, write_records, tmp_path):
        """A plain file starts with the length of its first record."""
        lengths = [0x0178, 0x9C78, 0x039C78, 0x088B1F]
        write_records("a", [b""], first)
        for index, length in enumerate(lengths):
            write_records(f"b{index}", [bytes(length)])
        assert list(map(len, records(dataset(tmp_path / "*")))) == [0, *lengths]

    @pytest.mark.parametrize(("first", "at"), [("", 100), ("ZLIB", 50_000)])
    def test_a_cut_file_is_named(self, first, at, write_records, tmp_path):
        write_records("a", [b""], first)
        noise = random.Random(0)
        os.truncate(write_records("cut", [noise.randbytes(999) for _ in range(99)], "ZLIB"), at)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"truncated.*/cut\]"):
            records(dataset(tmp_path / "*"))


def test_an_iterator_of_version_1_resumes_in_the_middle_of_its_files(
    write_records, tmp_path, monkeypatch
):
    """It was stored after three batches. Its files were read by other steps than today's."""
    for index in range(4):
        ids = numbers(500 * index, 500 * index + 500)
        write_records(f"part-{index}", ids, COMPRESSIONS[index % 2])
    monkeypatch.chdir(tmp_path)
    batches = dataset("part-*", is_training=True, shuffle_buffer=8, epochs=2)
    resumed = iter(batches)
    tf.train.Checkpoint(it=resumed).read(pathlib.Path(__file__).with_name("iterator_v1"))
    assert records(resumed) == records(batches)[150:]


class TestOpens:
    def test_each_file_is_opened_once_in_an_epoch(self, write_records, tmp_path):
        names = [f"{index}{ending}" for index in range(10) for ending in ("", ".gz", ".zz")]
        for index, name in enumerate(names):
            write_records(name, numbers(0, 40), COMPRESSIONS[index % 3])
        with counting_opens(tmp_path) as opens:
            batches = dataset(tmp_path / "*", is_training=True, epochs=2)
        assert opens == {"0": 1, "0.gz": 1, "0.zz": 1}
        with counting_opens(tmp_path) as opens:
            assert len(records(batches)) == 2 * 30 * 40
        assert opens == dict.fromkeys(names, 2)

    def test_an_endless_read_opens_no_more(self, write_records, tmp_path):
        batches = dataset(write_records("only", numbers(0, 5000)), epochs=None)
        with counting_opens(tmp_path) as opens:
            assert len(records(batches.take(201))) == 2 * 5000 + 50
        assert opens == {"only": 3}


class TestPatterns:
    @pytest.fixture
    def write(self, write_records, tmp_path, monkeypatch):
        """Writes files whose one record is their name, in the current folder."""
        monkeypatch.chdir(tmp_path)

        def write(*names):
            for name in names:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                write_records(name, [name.encode()])

        return write

    @staticmethod
    def names(source):
        return [record.decode() for record in records(dataset(source))]

    def test_a_name_that_exists_stands_for_itself(self, write, tmp_path):
        folders = ["run[1]", "run[", "run]", "run?", "run*", "run\\1", "[a]/[b]/c", "é [1]"]
        meant = [f"{folder}/t-0" for folder in folders]
        write(*meant, "run1/t-0", "a/b/c/t-0", "top/x/[1]/t[0]", "top/x/1/t0")
        assert self.names([f"{folder}/t-*" for folder in folders]) == meant
        assert self.names([tmp_path / folder / "t-[0-9]" for folder in folders]) == meant
        assert self.names("top/*/[1]/t[0]") == ["top/x/[1]/t[0]"]

    def test_other_parts_are_patterns(self, write):
        write("run1/t", "run2/t", "run3/t", "run4", "x[1]/t")
        patterns = ["run[24]/t", "r*[1]/?", "x\\[1\\]/*", "run[[3]/t"]
        assert self.names(patterns) == ["run2/t", "run1/t", "x[1]/t", "run3/t"]

    def test_a_folder_without_a_match_is_not_swapped_for_another(self, write):
        write("run[1]/other", "run1/t-0")
        with pytest.raises(FileNotFoundError, match=r"run\[1]"):
            dataset("run[1]/t-*")

    def test_a_file_under_two_spellings_is_announced(self, write, tmp_path):
        write("a", "b")
        with pytest.warns(UserWarning, match="'./a' and '/.*/a' are one file"):
            assert self.names(["./*", tmp_path / "a"]) == ["a", "b", "a"]

    def test_home(self, write, tmp_path, monkeypatch):
        write("me[1]/a", "me[1]/b", "me1/b", "~/c")
        monkeypatch.setenv("HOME", str(tmp_path / "me[1]"))
        assert self.names(["~/a", pathlib.Path("~/?"), "~/c"]) == ["me[1]/a", "me[1]/b", "~/c"]

    @pytest.mark.parametrize(
        ("files", "pattern", "message"),
        [
            ("t-00-of-03 t-02-of-03", "t*", r"t-\*-of-03\*' lacks 1 of its 3 files: 01-of-03\."),
            ("t-0-of-2.rec t-1-of-2.rec.part", "*.rec", "1-of-2"),
            ("t-1-of-3 t-3-of-3", "t*", "files: 2-of-3"),
            ("t-0-of-2.a t-1-of-2.a t-0-of-2.b", "t*", "1-of-2"),
            ("a/t-0-of-2 a/t-1-of-2 b/t-0-of-2", "*/t*", "b/t-.*1-of-2"),
            ("t-0-of-99999999999", "t*", "5-of-99999999999 and 99999999993 more"),
        ],
    )
    def test_a_missing_shard_is_announced(self, files, pattern, message, write):
        write(*files.split())
        with pytest.warns(UserWarning, match=message) as seen:
            dataset(pattern)
        assert [warning.filename for warning in seen] == [__file__]

    def test_whole_sets_and_chosen_shards_are_not(self, write):
        write("chosen-0-of-2", "chosen-1-of-2", "one-1-of-2", "one-2-of-2")
        write("gz-0-of-2.gz", "gz-1-of-2", "hash-0-of-2-0123abcd.r", "hash-1-of-2-4567cdef.r")
        write("a/t-0-of-2", "b/t-1-of-2")
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert len(self.names(["chosen-0*", "one*", "gz*", "hash*", "?/t*"])) == 9
