"""Real processes, killed at seeded random moments, end as one that never stopped."""

import json
import random
import signal

import pytest

from tests.backup.fits import KINDS
from tests.backup.jobs import IN_SAVES
from tests.forks import ForkedCluster, run_forked
from tests.support import run_python

JOBS = "tests.backup.jobs"
IN_VALIDATION = "on_test_begin", "on_test_batch_end"
ELSEWHERE = "on_train_begin", "on_epoch_begin", "on_train_batch_begin", "on_epoch_end"


def deaths(seed):
    """In two parts of a save, in validation, and elsewhere: a method, its call, and a delay."""
    draw = random.Random(seed)
    moments = [*draw.sample(sorted(IN_SAVES), 2), *map(draw.choice, (IN_VALIDATION, ELSEWHERE))]
    draw.shuffle(moments)
    for moment in moments:
        number = 1 if moment == "on_train_begin" or "test" in moment else draw.randint(1, 2)
        yield moment, number, draw.choice([0, draw.uniform(0, 0.01)])


@pytest.mark.parametrize(
    ("kind", "replicas"),
    [
        ("arrays", 1),
        *(pytest.param(kind, 1, marks=pytest.mark.slow) for kind in list(KINDS)[1:]),
        *(pytest.param(kind, 2, marks=pytest.mark.slow) for kind in ("arrays", "generator")),
    ],
)
def test_sigkill(tmp_path, kind, replicas):
    whole = run_forked("-m", JOBS, "alone", tmp_path / "whole", kind, replicas)
    command = "-m", JOBS, "alone", tmp_path / "killed", kind, replicas
    for death in deaths(f"{kind} {replicas}"):
        run_forked(*command, *death, status=-signal.SIGKILL)
    # A real restart has another hash seed.
    found = run_python(*command).stdout if kind == "arrays" else run_forked(*command)
    assert json.loads(found) == json.loads(whole)


@pytest.mark.slow
def test_a_py_dataset_with_processes(tmp_path):
    run_forked("-m", JOBS, "forking", tmp_path)


def on_workers(*arguments, victim=None):
    """Returns their exit statuses. If there is a victim, the other is then killed too."""
    with ForkedCluster(worker=2) as cluster:
        workers = cluster.start_all(JOBS, *map(str, arguments))
        return [each.wait(280) for each in (workers if victim is None else [workers[victim]])]


def reports(folder):
    return [json.loads((folder / f"{i}.json").read_text()) for i in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "shards", "generator"])
def test_workers(tmp_path, kind):
    assert on_workers("worker", tmp_path / "whole", kind) == [0, 0]
    job = "worker", tmp_path / "killed", kind
    # Only one worker gets the signal, and in mid-window.
    assert on_workers(*job, 1, int(signal.SIGTERM), "on_train_batch_begin", 2, 0) == [143, 143]
    for victim, moment in enumerate(["_write", "on_test_begin"]):
        death = victim, int(signal.SIGKILL), moment, 2, 0
        assert on_workers(*job, *death, victim=victim) == [-signal.SIGKILL]
    assert on_workers(*job) == [0, 0]
    assert reports(tmp_path / "killed") == reports(tmp_path / "whole")
    assert not (tmp_path / "killed/backup").exists()


@pytest.mark.slow
def test_a_trainers_callbacks_on_workers(tmp_path):
    assert on_workers("trainer", tmp_path / "whole") == [0, 0]
    job = "trainer", tmp_path / "killed"
    assert on_workers(*job, "on_epoch_end", 2, 0, victim=1) == [-signal.SIGKILL]
    assert on_workers(*job) == [0, 0]
    assert reports(tmp_path / "killed") == reports(tmp_path / "whole")
