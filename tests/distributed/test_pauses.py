"""A worker is paused at each place where that could hold up the rest. All share one cluster."""

import signal
import time

import pytest

from tests.distributed import pauses
from tests.distributed.pause_jobs import STEPS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pauses")]


@pytest.fixture
def cluster(lend):
    return lend()


def test_reading_and_saving_go_on_beside_idle_paused_workers(cluster, tmp_path):
    """At least one of the two has a tensor of the last window, which is about to be freed.

    This comes first, so that the chief also meets ops that it has never run.
    """
    cluster.leave("updated")
    cluster.begin(backup_workers=1, calls_of=2, checkpoint_dir=str(tmp_path), keep=100)
    chief, (first, second, _) = cluster.stopped_at("updated"), cluster.workers
    with cluster.pausing(first), cluster.pausing(second):
        chief.send_signal(signal.SIGCONT)
        cluster.advance(5)
        assert len(list(tmp_path.glob("ckpt-?.index"))) >= 3
    cluster.hear_from_all()
    cluster.end()


def test_a_gradient_that_is_paused_on_its_way_counts_once_and_whole(cluster):
    cluster.begin(backup_workers=1, trips=True)
    # The servers that have yet to get the gradient, and must then refuse it.
    for place, refusals in [("admitted", [1, 1]), ("between servers", [0, 1]), ("pushed", [0, 0])]:
        cluster.advance(5)
        with cluster.pausing_at(place):
            before = cluster.advance(3)["stale"]
        cluster.hear_from_all()
        after = cluster.advance(1)["stale"]
        assert [now - then for now, then in zip(after, before, strict=True)] == refusals, place
    cluster.end()


def test_a_late_gradient_is_dropped_and_stays_out_of_an_evaluation(cluster):
    cluster.begin(backup_workers=1, trips=True, evaluate_every=2, calls_of=10)
    cluster.advance(3)
    with cluster.pausing_at("computing") as worker:
        cluster.advance(3)
        with cluster.pausing_at("evaluating"):
            cluster.catch_up()
            dropped = cluster.latest["dropped"]
            worker.send_signal(signal.SIGCONT)
            time.sleep(1)  # It needs only the servers to add its loss to the metrics.
    for logs in cluster.until(lambda event: "logs" in event)["logs"]:
        entries = [each for i in "01" if (each := cluster.counted.get(i, 0)) <= logs["update"]]
        assert logs["val_loss"] == -sum(entries) * (logs["update"] + 1)
    assert cluster.hear_from_all()["dropped"] > dropped
    cluster.end()


def test_without_a_backup_training_waits_and_warns(cluster):
    cluster.begin(trips=True, patience=1)
    cluster.advance(1)
    with cluster.pausing_at("admitted"):
        cluster.catch_up()
        update = cluster.latest["update"]
        for _ in range(3):
            cluster.until(lambda event: "Still waiting" in event.get("warning", ""))
        # The one before the pause may not have been told of yet.
        assert cluster.latest["update"] <= update + 1
    assert cluster.advance(2)["dropped"] == 0
    cluster.end()


def test_after_an_error_the_next_call_begins_a_clean_window(cluster):
    cluster.begin(trips=True, goes_on=True)
    cluster.advance(2)
    cluster.leave("between servers", "A step has failed.")
    cluster.until(lambda event: "failed within a step" in event.get("warning", ""))
    cluster.advance(3)
    cluster.leave("end")
    assert cluster.until(lambda event: "read" in event)["read"] == len(cluster.counted) + STEPS


def test_an_error_is_raised_while_a_worker_is_paused(cluster):
    cluster.begin(backup_workers=1, trips=True)
    cluster.advance(3)
    with cluster.pausing_at("updated"):
        cluster.workers[0].send_signal(signal.SIGSTOP)
    with cluster.pausing(cluster.workers[0]):
        cluster.advance(3)
        cluster.leave("admitted", "A step has failed.")
        assert "A step has failed." in cluster.until(lambda event: "error" in event)["error"]


def test_the_last_batch_is_paused_and_training_ends(cluster):
    cluster.leave("made")
    cluster.begin(backup_workers=1, trips=True, batches=2)
    with cluster.pausing(cluster.stopped_at("made")):
        cluster.leave("computing")
    with cluster.pausing(cluster.stopped_at("computing")):
        assert cluster.until(lambda event: "read" in event) == {"read": 2, "dropped": 0}
        assert cluster.counted == {"0": 1, "1": 1}
    # The program frees its functions as it ends, and that waits for all workers.
    cluster.leave("options", "null")
    assert cluster.chief.wait(pauses.STALL_SECONDS) == 0
