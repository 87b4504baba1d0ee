"""Real processes on loopback. They run under `make faults`."""

import contextlib
import json
import re
import shutil
import signal
import time

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.distributed import jobs
from tests.forks import ForkedCluster
from tests.support import ROOT, assert_same_weights, fit, mlp
from tf_accum.cli.local_cluster import LocalCluster
from tf_accum.trainer.coordinator import check_options

JOBS = "tests.distributed.jobs"
WHOLE_WINDOWS = [range(0, 16), range(16, 32), range(32, 46)]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def finished(process, folder, task):
    assert process.wait(240) == 0
    return json.loads((folder / f"{task}.json").read_text())


def run_workers(folder, name, *arguments):
    with ForkedCluster(worker=2) as cluster:
        workers = cluster.start_all(JOBS, name, str(folder), *arguments)
        return [finished(worker, folder, f"worker-{i}") for i, worker in enumerate(workers)]


@contextlib.contextmanager
def coordinated(folder, name, *arguments, worker, ps, kind=ForkedCluster, **options):
    """Gives a running cluster of workers and parameter servers, and its chief."""
    with kind(chief=1, worker=worker, ps=ps) as cluster:
        for role, count in (("worker", worker), ("ps", ps)):
            for index in range(count):
                cluster.start(role, index)
        yield cluster, cluster.start("chief", 0, JOBS, name, str(folder), *arguments, **options)


def run_on(kind, folder, name, ps=2):
    """The reports of two workers, or of the chief of two workers and some parameter servers."""
    if kind == "workers":
        return run_workers(folder, name, kind)
    with coordinated(folder, name, kind, worker=2, ps=ps) as (_, chief):
        return [finished(chief, folder, "chief-0")]


@contextlib.contextmanager
def paused(chief, folder, update):
    while not (folder / f"paused-{update}").exists():
        assert chief.poll() is None
        time.sleep(0.05)
    yield
    (folder / f"go-{update}").touch()


@pytest.mark.slow
def test_negative_sample_weights_are_exact_on_workers_and_named_on_servers(tmp_path):
    reference = mlp()
    reference.compile(keras.optimizers.SGD(0.1), jobs.BY_WEIGHT)
    fit(reference, jobs.SIGNED[:2], 8, sample_weight=jobs.SIGNED[2])
    for worker in run_on("workers", tmp_path, "negative_weights"):
        assert_same_weights(worker["weights"], reference)
        assert not worker["told"]
    (chief,) = run_on("servers", tmp_path, "negative_weights", ps=1)
    assert ["0 or less in a batch, and on parameter servers" in each for each in chief["told"]] == [
        True
    ]


@pytest.mark.slow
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
        assert_same_weights(found["with_kept_batches"], jobs.large_batches(groups, merges=False))
        assert {"val_accuracy", "gradient_norm"} <= set(found["logs"])
        assert found["value"] == -3
        # Only the running weight, which sizes this window, is reduced in every micro-batch.
        assert len(found["outside"]) == 1


@pytest.mark.slow
def test_a_killed_worker_and_a_restart_on_any_number_of_replicas(tmp_path):
    with LocalCluster(worker=2) as cluster, open(tmp_path / "errors", "w") as errors:
        first, second = cluster.start_all(JOBS, "killed_worker", str(tmp_path), "8", stderr=errors)
        assert second.wait(240) == -signal.SIGKILL
        assert first.wait(240) != 0
    assert "Another worker has ended" in (tmp_path / "errors").read_text()
    alone = tmp_path / "alone"
    shutil.copytree(tmp_path / "run", alone)
    reference = jobs.large_batches(WHOLE_WINDOWS)
    for found in run_workers(tmp_path, "killed_worker", "0"):
        assert found["start"] == 2
        assert_same_weights(found["weights"], reference)
    trainer = jobs.trainer_in(tf.distribute.get_strategy(), jobs.batches(), 4, checkpoint_dir=alone)
    assert int(trainer.optimizer.num_accumulated()) == 2
    trainer.train()
    assert_same_weights(trainer.model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("merge_rows", [False, True], ids=["batches", "gradients"])
def test_two_parameter_servers_go_on_from_a_half_filled_window(tmp_path, merge_rows):
    options = {"checkpoint_dir": tmp_path / "run", "merge_rows": merge_rows}
    trainer = jobs.trainer_in(tf.distribute.get_strategy(), jobs.batches(), 4, **options)
    read = trainer._feed.read
    trainer._feed.read = lambda: setattr(trainer._runner, "stopping", True) or read()
    with pytest.raises(SystemExit):
        trainer.train()
    assert int(trainer.optimizer.num_accumulated()) > 0
    with coordinated(tmp_path, "coordinator", worker=2, ps=2) as (_, chief):
        found = finished(chief, tmp_path, "chief-0")
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))
    assert len(found["devices"]) == 2
    assert "ParameterServerStrategy, with accumulation or without" in found["refusal"]
    assert found["logs"]["dropped"] == 0
    assert {"val_loss", "gradient_norm"} <= set(found["logs"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["workers", "servers"])
def test_batches_are_split_on_a_cluster(tmp_path, kind):
    found = run_on(kind, tmp_path, "splitting")[0]
    reference = jobs.large_batches(WHOLE_WINDOWS)
    assert_same_weights(found["weights"], reference)
    expected = reference.evaluate(*jobs.DATA, batch_size=16, verbose=0)
    assert found["logs"]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert found["logs"]["gradient_norm"] > 0
    assert found["components"][0] == "NativeAccumulator"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["workers", "servers"])
def test_padding_is_trimmed_on_a_cluster(tmp_path, kind):
    found = run_on(kind, tmp_path, "trimming", ps=1)[0]
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))
    assert re.search(r"Training is trimmed: it has computed [5-8]\d%", found["explanation"])


@pytest.mark.slow
def test_a_limit_beside_a_given_size_tiles_the_rows_on_parameter_servers(tmp_path):
    (found,) = run_on("servers", tmp_path, "long_rows", ps=1)
    reference = jobs.wide_tagger()
    reference.compile(keras.optimizers.SGD(1.0), jobs.LOSS)
    fit(reference, jobs.DATA, 16)
    assert_same_weights(found["weights"], reference)
    assert "Tiled" in found["explanation"]


@pytest.mark.slow
def test_parameter_servers_sweep_an_image_without_a_shelf(tmp_path):
    (found,) = run_on("servers", tmp_path, "large_images", ps=1)
    reference = jobs.convolutions()
    reference.compile(keras.optimizers.SGD(0.1), "mse")
    reference.train_on_batch(*jobs.IMAGES)
    assert_same_weights(found["weights"], reference)
    assert "Tiled with halos" in found["explanation"] and "Shelved" not in found["explanation"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["workers", "servers"])
def test_a_cluster_runs_a_batch_again_when_a_worker_runs_out_of_memory(tmp_path, kind):
    reports = run_on(kind, tmp_path, "running_out")
    reference = jobs.tagger(True)
    reference.compile(jobs.optimizer(), jobs.LOSS, metrics=["accuracy"])
    logs = fit(reference, jobs.DATA, 16, validation_data=jobs.DATA).history
    for found in reports:
        assert_same_weights(found["weights"], reference)
        assert "Why 4: 8 rows ran out of memory" in found["explained"]
        for name in ("loss", "accuracy", "val_loss", "val_accuracy"):
            assert found["logs"][name] == pytest.approx(logs[name][0], rel=1e-5), name


@pytest.mark.slow
def test_a_gradient_counts_in_all_shards_or_in_none(tmp_path):
    with coordinated(tmp_path, "half_delivered", worker=1, ps=2) as (_, chief):
        found = finished(chief, tmp_path, "chief-0")
    assert found["verdicts"] == [0, 2] + [0] * 14
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
def test_a_dead_worker_costs_nothing_and_one_that_returns_rejoins(tmp_path):
    with coordinated(tmp_path, "coordinator", "0", "1", "1,2", worker=2, ps=2) as (cluster, chief):
        with paused(chief, tmp_path, 1):
            cluster.kill("worker", 1)
        with paused(chief, tmp_path, 2):
            # The last update can now be made only by a worker that comes back.
            cluster.start("worker", 1)
            cluster.kill("worker", 0)
            cluster.start("worker", 0)
        found = finished(chief, tmp_path, "chief-0")
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
def test_late_gradients_are_dropped_and_counted_while_a_worker_dies(tmp_path):
    with coordinated(tmp_path, "coordinator", "1", "4", "4", worker=3, ps=1) as (cluster, chief):
        with paused(chief, tmp_path, 4):
            cluster.kill("worker", 0)
        logs = finished(chief, tmp_path, "chief-0")["logs"]
    assert logs["dropped"] > 0
    # Of 48 micro-batches, each is in an update or dropped. The last window may have only one, and
    # the last backup may still be running.
    assert 47 <= 2 * logs["update"] + logs["dropped"] <= 49


@pytest.mark.slow
def test_a_lost_parameter_server_is_named_and_a_restart_resumes(tmp_path):
    job = "coordinator", "0", "1", "2"
    with (
        open(tmp_path / "errors", "w") as errors,
        # They are no forks, because the chief must also get through Python's shutdown.
        coordinated(tmp_path, *job, worker=1, ps=2, kind=LocalCluster, stderr=errors) as running,
    ):
        cluster, chief = running
        with paused(chief, tmp_path, 2):
            cluster.kill("ps", 1)
        assert chief.wait(240) != 0
        assert "A parameter server was lost" in (tmp_path / "errors").read_text()
        cluster.start("ps", 1)
        chief = cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path))
        found = finished(chief, tmp_path, "chief-0")
    assert found["start"] == 1
    assert_same_weights(found["weights"], jobs.large_batches(WHOLE_WINDOWS))


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["worker", "ps"])
def test_a_process_without_the_library_is_named(tmp_path, lacking):
    with (
        ForkedCluster(chief=1, worker=1, ps=1) as cluster,
        open(tmp_path / "errors", "w") as errors,
    ):
        for role in ("worker", "ps"):
            cluster.start(role, 0, *([JOBS, "without_library"] if role == lacking else []))
        chief = cluster.start("chief", 0, JOBS, "coordinator", str(tmp_path), stderr=errors)
        assert chief.wait(240) != 0
    assert "Start each with tf_accum.serve()" in (tmp_path / "errors").read_text()


@pytest.mark.slow
def test_a_worker_with_two_gpus_is_told_to_become_two_workers(tmp_path):
    with coordinated(tmp_path, "two_gpus", worker=1, ps=1) as (_, chief):
        assert "Start one worker for each GPU" in finished(chief, tmp_path, "chief-0")["refusal"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((5, None, "auto", False), "by steps, not weight"),
        ((None, "FusedAdam", "auto", False), "Leave out component"),
        ((None, None, True, False), "Leave out jit_compile"),
        ((None, None, "auto", True), "exchange tensors within a step"),
    ],
)
def test_options_that_parameter_servers_cannot_honour(options, message):
    with pytest.raises(ValueError, match=message):
        check_options(*options)


def test_serve_needs_a_place_in_the_cluster(monkeypatch):
    with pytest.raises(ValueError, match="TF_CONFIG"):
        tf_accum.serve()
    config = {"cluster": {"ps": ["127.0.0.1:1"]}, "task": {"type": "ps", "index": 3}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(ValueError, match="no 3"):
        tf_accum.serve()
