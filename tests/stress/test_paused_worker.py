"""Workers of a living cluster are paused at random moments, one at a time."""

import random
import time

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TRIES = 50
# A pause lasts for this many. Some then span a save, and some an evaluation and the end of `train`.
UPDATES = 4
PLACES = "computing", "admitted", "between servers", "pushed"


@pytest.mark.parametrize(("servers", "is_aimed"), [(1, False), (2, False), (2, True)])
def test_no_pause_stalls_training_or_spoils_an_update(lend, tmp_path, servers, is_aimed):
    """The cluster checks each update. A gradient that was stale would leave a wrong number."""
    chance = random.Random(servers)
    cluster = lend(servers)
    cluster.begin(
        backup_workers=1,
        trips=is_aimed,
        calls_of=50,
        evaluate_every=50,
        checkpoint_every=30,
        checkpoint_dir=str(tmp_path / "run"),
    )
    cluster.advance(1)
    for _ in range(TRIES):
        time.sleep(chance.uniform(0, 0.3))
        with (
            cluster.pausing_at(chance.choice(PLACES))
            if is_aimed
            else cluster.pausing(chance.choice(cluster.workers))
        ):
            cluster.advance(UPDATES)
        cluster.hear_from_all()
    cluster.end()
    assert cluster.latest["dropped"] > 0


def test_workers_come_back_after_their_connections_have_timed_out(lend, tmp_path):
    """gRPC gives up a connection whose ping has had no answer for a minute."""
    cluster = lend()
    cluster.begin(backup_workers=1, trips=True, calls_of=40, checkpoint_dir=str(tmp_path / "run"))
    cluster.advance(1)
    with cluster.pausing_at("between servers") as first:
        other = next(each for each in cluster.workers if each is not first)
        with cluster.pausing(other):
            deadline = time.monotonic() + 75
            while time.monotonic() < deadline:
                cluster.advance(UPDATES)
    cluster.hear_from_all()
    (third,) = set(cluster.workers) - {first, other}
    with cluster.pausing(third):
        cluster.advance(UPDATES)
    cluster.hear_from_all()
    cluster.end()
