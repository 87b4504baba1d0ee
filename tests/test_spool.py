"""Where temporary arrays go."""

import itertools
import os
import tempfile
import types

import numpy as np
import psutil
import pytest

from tf_accum import host, spool
from tf_accum.runtime.shelf import Shelf


@pytest.fixture
def mount(monkeypatch):
    def mount(kinds):
        table = [types.SimpleNamespace(mountpoint=str(k), fstype=v) for k, v in kinds.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)

    return mount


def test_the_usual_folder_serves_if_it_is_on_disk(mount, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mount({"/": "tmpfs", tmp_path.parent: "ext4"})
    assert spool.folder_on_disk() == str(tmp_path)


def test_a_link_to_a_folder_in_memory_is_passed_over(mount, monkeypatch, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "memory")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "link"))
    mount({"/": "ext4", tmp_path / "memory": "tmpfs"})
    assert spool.folder_on_disk() == "/var/tmp"


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_a_real_tmpfs_gets_no_file(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    file = spool.Spool()
    assert file.read(file.write(np.arange(3))).tolist() == [0, 1, 2]
    assert os.fstat(file._file.fileno()).st_dev != os.stat("/dev/shm").st_dev


def test_with_no_disk_the_shelf_says_what_to_do(mount):
    mount({"/": "tmpfs"})
    shelf = Shelf()
    with pytest.raises(OSError, match=r"/var/tmp.* is in memory .* set TMPDIR"):
        shelf.put(shelf.open(0, is_on_host=True), 0, np.zeros(2))


def test_the_shelf_takes_half_of_what_the_container_has_free(monkeypatch):
    monkeypatch.setattr(host, "free", lambda: (2000, "the container"))
    shelf = Shelf()
    number = shelf.open(0, is_on_host=False)
    for turn in range(4):
        shelf.put(number, turn, np.full(50, turn, np.int64))
    assert shelf._series[number].spool.count == 2
    assert [shelf.get(number, turn)[0] for turn in range(4)] == [0, 1, 2, 3]


def test_later_arrays_take_the_place_of_those_that_were_freed():
    file = spool.Spool()
    written = [file.write(np.full(10, i, np.uint8)) for i in range(5)]
    for i in 1, 3, 2:
        file.free(written[i])
    again = [file.write(np.full(size, 9, np.uint8)) for size in (31, 25, 5, 1)]
    assert [each.offset for each in again] == [50, 10, 35, 81]
    assert [file.read(written[i]).tolist() for i in (0, 4)] == [[0] * 10, [4] * 10]


@pytest.mark.parametrize("is_on_host", [True, False], ids=["on disk", "beside a GPU"])
def test_a_tensor_in_pieces_is_read_in_any_boxes(is_on_host):
    whole, shelf, random = np.arange(660.0).reshape(1, 11, 12, 5), Shelf(), np.random.default_rng(0)
    number = shelf.open(0, is_on_host)
    for top, left in itertools.product(range(0, 11, 4), range(0, 12, 5)):
        shelf.put_box(number, np.array([0, top, left, 0]), whole[:, top : top + 4, left : left + 5])
    starts = random.integers(0, whole.shape, [40, 4])
    boxes = list(zip(starts, random.integers(starts, whole.shape) + 1, strict=True))
    found = [shelf.get_box(whole.dtype, number, start, stop - start) for start, stop in boxes]
    for own, box in zip(found, boxes, strict=True):
        np.testing.assert_array_equal(own, whole[tuple(map(slice, *box))], strict=True)
