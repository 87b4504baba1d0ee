"""Real processes on loopback. Those that inject faults run under `make faults`."""

import json
import signal
import subprocess
import time

import pytest
import tensorflow as tf

import tf_accum
from tests.distributed import jobs
from tests.support import ROOT, assert_same_weights
from tf_accum.cli.local_cluster import LocalCluster

JOBS = "tests.distributed.jobs"
WHOLE_WINDOWS = [range(0, 16), range(16, 32), range(32, 46)]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def finished(process, folder, task):
    assert process.wait(240) == 0
    return json.loads((folder / f"{task}.json").read_text())


def run_workers(folder, name, *arguments):
    with LocalCluster(worker=2) as cluster:
        workers = cluster.start_all(JOBS, name, str(folder), *arguments)
        return [finished(worker, folder, f"worker-{i}") for i, worker in enumerate(workers)]


def start_servers(cluster):
    for role in ("worker", "ps"):
        for index in range(len(cluster.addresses[role])):
            cluster.start(role, index)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.05)


def test_workers_whose_shards_end_at_different_times(tmp_path):
    groups = [
        [*range(0, 8), *range(36, 44)],
        [*range(8, 16), 44, 45],
        range(16, 24),
        range(24, 32),
        range(32, 36),
    ]
    reference = jobs.large_batches(groups)
    for found in run_workers(tmp_path, "uneven_shards"):
        assert_same_weights(found["weights"], reference)
        assert {"val_accuracy", "gradient_norm"} <= set(found["logs"])
        assert "tf_accum.Trainer" in found["refusal"]
        assert found["value"] == -3
        # Only the running weight, which sizes this window, is reduced in every micro-batch.
        assert len(found["outside"]) == 1


@pytest.mark.slow
def test_a_killed_worker_and_a_restart_on_any_number_of_replicas(tmp_path):
    with LocalCluster(worker=2) as cluster:
        first, second = cluster.start_all(JOBS, "killed_worker", str(tmp_path), "8")
        assert second.wait(240) == -signal.SIGKILL
        assert first.wait(240) != 0
    alone = tmp_path / "alone"
    subprocess.run(["cp", "-r", tmp_path / "run", alone], check=True)
    reference = jobs.large_batches(WHOLE_WINDOWS)
    for found in run_workers(tmp_path, "killed_worker", "0"):
        assert found["start"] == 2
        assert_same_weights(found["weights"], reference)
    trainer = jobs.trainer_in(tf.distribute.get_strategy(), jobs.batches(), 4, checkpoint_dir=alone)
    assert int(trainer.optimizer.num_accumulated()) == 2
    trainer.train()
    assert_same_weights(trainer.model, reference)


def test_two_parameter_servers_go_on_from_a_half_filled_window(tmp_path):
    options = {"checkpoint_dir": tmp_path / "run"}
    trainer = jobs.trainer_in(tf.distribute.get_strategy(), jobs.batches(), 4, **options)
    trainer.optimizer.register_micro_batch_hook(lambda: setattr(trainer._runner, "stopping", True))
    with pytest.raises(SystemExit):
        trainer.train()
    assert int(trainer.optimizer.num_accumulated()) > 0
    with LocalCluster(chief=1, worker=2, ps=2) as cluster:
        start_servers(cluster)
        chief = cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path))
        found = finished(chief, tmp_path, "chief-0")
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))
    assert len(found["devices"]) == 2
    assert found["logs"]["dropped"] == 0
    assert {"val_loss", "gradient_norm"} <= set(found["logs"])


@pytest.mark.slow
def test_a_gradient_counts_in_all_shards_or_in_none(tmp_path):
    with LocalCluster(chief=1, worker=1, ps=2) as cluster:
        start_servers(cluster)
        chief = cluster.start("chief", 0, JOBS, "half_delivered", str(tmp_path))
        found = finished(chief, tmp_path, "chief-0")
    assert found["verdicts"] == [0, 2] + [0] * 14
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
def test_a_dead_worker_costs_nothing_and_one_that_returns_rejoins(tmp_path):
    with LocalCluster(chief=1, worker=2, ps=2) as cluster:
        start_servers(cluster)
        chief = cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path), "0", "1", "1,2")
        wait_for(tmp_path / "paused-1", chief)
        cluster.kill("worker", 1)
        (tmp_path / "go-1").touch()
        wait_for(tmp_path / "paused-2", chief)
        # The last update can now be made only by the worker that comes back.
        cluster.start("worker", 1)
        cluster.kill("worker", 0)
        cluster.start("worker", 0)
        (tmp_path / "go-2").touch()
        found = finished(chief, tmp_path, "chief-0")
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
def test_late_gradients_are_dropped_and_counted_while_a_worker_dies(tmp_path):
    with LocalCluster(chief=1, worker=3, ps=1) as cluster:
        start_servers(cluster)
        chief = cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path), "1", "4", "4")
        wait_for(tmp_path / "paused-4", chief)
        cluster.kill("worker", 0)
        (tmp_path / "go-4").touch()
        logs = finished(chief, tmp_path, "chief-0")["logs"]
    assert logs["dropped"] > 0
    # Of 48 micro-batches, each is in an update or dropped. The last window may have only one, and
    # the last backup may still be running.
    assert 47 <= 2 * logs["update"] + logs["dropped"] <= 49


@pytest.mark.slow
def test_a_lost_parameter_server_is_named_and_a_restart_resumes(tmp_path):
    command = JOBS, "coordinator", str(tmp_path)
    with LocalCluster(chief=1, worker=1, ps=2) as cluster, open(tmp_path / "errors", "w") as errors:
        start_servers(cluster)
        chief = cluster.start("chief", 0, *command, "0", "1", "2", stderr=errors)
        wait_for(tmp_path / "paused-2", chief)
        cluster.kill("ps", 1)
        (tmp_path / "go-2").touch()
        assert chief.wait(240) != 0
        assert "A parameter server was lost" in (tmp_path / "errors").read_text()
        cluster.start("ps", 1)
        found = finished(cluster.start("chief", 0, *command), tmp_path, "chief-0")
    assert found["start"] == 1
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["worker", "ps"])
def test_a_process_without_the_library_is_named(tmp_path, lacking):
    with LocalCluster(chief=1, worker=1, ps=1) as cluster, open(tmp_path / "errors", "w") as errors:
        for role in ("worker", "ps"):
            cluster.start(role, 0, *([JOBS, "without_library"] if role == lacking else []))
        assert cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path), stderr=errors).wait(
            240
        )
    assert "Start each with tf_accum.serve()" in (tmp_path / "errors").read_text()


def test_serve_needs_a_place_in_the_cluster(monkeypatch):
    with pytest.raises(ValueError, match="TF_CONFIG"):
        tf_accum.serve()
    config = {"cluster": {"ps": ["127.0.0.1:1"]}, "task": {"type": "ps", "index": 3}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(ValueError, match="no 3"):
        tf_accum.serve()
