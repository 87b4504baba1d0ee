"""Several Trainers, or several workers, on one folder."""

import errno
import fcntl
import shutil
import subprocess
import sys

import pytest

from tests.forks import ForkedCluster
from tests.support import ENVIRONMENT
from tests.training.runs import at_call, batches, bits, checkpoints_in, contents, start, undisturbed
from tf_accum.resuming import choice, lock

JOBS = "tests.training.folder_jobs"


def test_a_second_run_is_refused_and_a_reader_is_not(tmp_path):
    first, seen = start(tmp_path), []
    save = first._folder.save

    def meanwhile():
        before, second = contents(tmp_path), start(tmp_path, eval_dataset=batches())
        seen.extend([second.updates, *second.evaluate()])
        with pytest.raises(RuntimeError, match="another run is training"):
            second.train()
        assert contents(tmp_path) == before

    visit = at_call(3, meanwhile)
    first._folder.save = lambda *args: (visit(), save(*args))
    first.train()
    assert (seen, bits(first)) == ([1, "loss"], undisturbed())


@pytest.mark.parametrize("anew", [False, True])
def test_an_idle_trainer_does_not_overwrite_a_later_run(tmp_path, anew):
    def save(trainer):
        with trainer._folder.writing():
            trainer._save()

    save(idle := start(tmp_path))
    if anew:
        shutil.rmtree(tmp_path)
    later = start(tmp_path)
    later.optimizer.learning_rate = 0.5
    save(later)
    before = contents(tmp_path)
    with pytest.raises(RuntimeError, match=f"Another run has written .*ckpt-{2 - anew}"):
        idle.train()
    assert contents(tmp_path) == before


def test_without_locks_nothing_is_cleared_and_the_next_save_notices(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "ckpt-1.input-7_temp").mkdir()
    first, second = start(tmp_path), start(tmp_path)
    with first._folder.writing(), second._folder.writing():
        first._save()
        with pytest.raises(RuntimeError, match="Another run has written"):
            second._save()
    assert (tmp_path / "ckpt-1.input-7_temp").exists()


def test_a_reader_starts_over_if_its_checkpoint_is_deleted(tmp_path, monkeypatch):
    writer, choose = start(tmp_path, keep=1), choice.choose
    writer._save()
    writer.optimizer.iterations.assign(7)
    replace = at_call(1, writer._save)
    monkeypatch.setattr(choice, "choose", lambda *args: (choose(*args), replace())[0])
    assert start(tmp_path).updates == 7


HOLDER = """
import os, runpy, subprocess, sys
with runpy.run_path(sys.argv[1])["locked"](sys.argv[2]):
    subprocess.Popen(["cat"], close_fds=False)
    if os.fork() == 0:
        print("ready", flush=True)
    sys.stdin.read()
"""


def test_a_killed_run_leaves_no_lock_though_its_children_live(tmp_path):
    command = [sys.executable, "-c", HOLDER, lock.__file__, tmp_path]
    # All three processes end when their input does.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        with pytest.raises(RuntimeError, match="in use"), lock.locked(str(tmp_path)):
            pass
        holder.kill()
        holder.wait()
        with lock.locked(str(tmp_path)) as is_held:
            assert is_held


@pytest.mark.slow
def test_a_run_in_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    command = [sys.executable, "-m", JOBS, "waiting", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as other:
        assert other.stdout.readline() == b"ready\n"
        trainer = start(tmp_path)
        with pytest.raises(RuntimeError, match="another run is training"):
            trainer.train()
        other.kill()
    trainer.train()
    assert bits(trainer) == undisturbed()


@pytest.mark.slow
def test_workers_agree_on_the_checkpoint_a_refusal_ctrl_c_and_nan(tmp_path):
    with ForkedCluster(worker=2) as cluster:
        assert [each.wait(280) for each in cluster.start_all(JOBS, "workers", str(tmp_path))] == [
            0,
            0,
        ]
    assert checkpoints_in(tmp_path / "nan") == [1]


@pytest.mark.slow
def test_parameter_servers_go_on_after_ctrl_c_and_resume_from_a_folder_with_brackets(tmp_path):
    with ForkedCluster(chief=1, worker=1, ps=2) as cluster:
        for role, index in ("worker", 0), ("ps", 0), ("ps", 1):
            cluster.start(role, index)
        assert cluster.start("chief", 0, JOBS, "servers", str(tmp_path / "run[1]")).wait(280) == 0
