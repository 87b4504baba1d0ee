"""Keras's `fit` on two workers, in real processes on loopback, against plain Keras."""

import csv
import pickle
import re
import signal

import keras
import numpy as np
import pytest

from tests.distributed import fit_jobs
from tests.distributed.fit_jobs import Rig, X
from tests.support import ROOT, assert_same_weights, mirrored, mlp
from tf_accum.cli.local_cluster import LocalCluster

JOBS = "tests.distributed.fit_jobs"
OTHERS = ["two_passes", "norm_without_rows", "saving", "alone", "refusals"]
OTHERS += ["collectives", "ungated"]
ON_FOUR_REPLICAS = ["arrays", "automatic", "shards", "global_shards", "resumable"]
# Only so that a hang ends.
PATIENCE = 900
pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE), pytest.mark.xdist_group("fit")]


@pytest.fixture(scope="module", autouse=True)
def importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


def run_cases(folder, replicas, names):
    with LocalCluster(worker=2) as cluster:
        for worker in cluster.start_all(JOBS, "cases", str(folder), str(replicas), *names):
            assert worker.wait(PATIENCE) == 0
    reports = [pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in range(2)]
    return {name: [report[name] for report in reports] for name in names}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def found(folder):
    """What each of the two workers found, by case."""
    return run_cases(folder, 1, [case.__name__ for case in fit_jobs.EXACT] + OTHERS)


def assert_close(found, expected, tolerance=1e-5):
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, 0, tolerance, equal_nan=False),
        found,
        expected,
    )


def assert_both_find(expected, reports):
    assert_close(reports[0], expected)
    assert_close(reports[1], reports[0], tolerance=0)


@pytest.mark.parametrize("case", fit_jobs.EXACT, ids=lambda case: case.__name__)
def test_both_workers_get_what_one_device_gets(found, case, tmp_path):
    assert_both_find(case(Rig(tmp_path)), found[case.__name__])


def test_two_passes_give_what_two_replicas_of_plain_keras_do(found, tmp_path):
    assert_both_find(fit_jobs.two_passes(Rig(tmp_path, plain=mirrored())), found["two_passes"])


def test_a_worker_with_no_rows_takes_the_moving_averages_of_the_chief(found):
    chief, other = found["norm_without_rows"]
    assert_close(other, chief, tolerance=0)


def test_gradients_are_reduced_once_for_each_update(found):
    for places in found["collectives"]:
        assert places["split"] == [[]]
        assert places["both"] == [["If"]]


def test_nothing_is_exchanged_before_a_gate_on_the_host(found):
    """The gates are for the rows, the loss's divisor, any gradients, and the logs."""
    for steps in found["ungated"]:
        assert steps["fit"] == {"gates": 4, "before": []}
        assert steps["evaluate"] == {"gates": 3, "before": []}


def test_shared_files_are_written_once_and_whole(found, folder):
    chief, other = found["saving"]
    assert_close(other, chief, tolerance=0)
    assert_same_weights(chief["loaded"], chief["weights"], 0)
    assert_same_weights(keras.saving.load_model(folder / "chief.keras"), chief["weights"], 0)
    with open(folder / "log.csv") as log:
        losses = [float(row["loss"]) for row in csv.DictReader(log)]
    assert losses == chief["history"]["loss"]
    assert chief["best"] == min(losses)
    assert (folder / "1.weights.h5").exists()
    assert not [*folder.glob("backup"), *folder.rglob(".saving-*")]
    # The file's window has both workers' sums, so its update is the one with which `fit` ended.
    best = keras.saving.load_model(folder / "new/best.keras")
    assert int(best.optimizer.num_accumulated()) == 2
    best.optimizer.flush()
    assert_same_weights(best, chief["weights"])


def test_a_worker_predicts_by_itself(found):
    expected = mlp()(X).numpy()
    assert_close(found["alone"], [[expected[::2]], [expected[1::2], expected]])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lengths", "has 4 batches, and another's 2"),
        ("unknown lengths", "at the end of its data"),
        ("predict", "takes no distributed dataset"),
        ("backup", "restored 2 epochs, and another 0"),
        ("save", "saving a window that is not empty"),
        ("own function", "has its own make_train_function"),
        ("failed step", "Another worker's step has failed|a bad row"),
    ],
)
def test_all_workers_name_what_would_have_left_one_waiting(found, name, message):
    for said in found["refusals"]:
        assert re.search(message, said[name])


def assert_a_kill_is_named(folder, victim):
    with LocalCluster(worker=2) as cluster, open(folder / "errors", "w") as errors:
        workers = cluster.start_all(JOBS, "killed", str(folder), str(victim), stderr=errors)
        assert workers[victim].wait(PATIENCE) == -signal.SIGKILL
        assert workers[1 - victim].wait(120) == 1
    assert "Another worker has ended or cannot be reached" in (folder / "errors").read_text()


def test_a_killed_worker_is_named_and_a_restart_with_two_replicas_on_each_resumes(tmp_path):
    assert_a_kill_is_named(tmp_path, 1)
    reports = run_cases(tmp_path, 2, ON_FOUR_REPLICAS)
    for name in ON_FOUR_REPLICAS:
        expected = getattr(fit_jobs, name)(Rig(tmp_path / "alone"))
        if name == "resumable":  # The first epoch, of three batches, is not run again.
            del expected["history"]["loss"][0], expected["batches"][:3]
        assert_both_find(expected, reports[name])


def test_a_killed_chief_is_named(tmp_path):
    assert_a_kill_is_named(tmp_path, 0)
