import signal

import numpy as np

from tests.forks import run_forked
from tests.support import run_python

SCRIPT = ["-m", "tests.training.killable"]


def test_sigkill_at_any_moment_gives_the_same_bits(tmp_path):
    whole, killed, starts = tmp_path / "whole", tmp_path / "killed", []
    whole.mkdir()
    killed.mkdir()
    run_forked(*SCRIPT, whole, "never", 0)
    for moment, number in [("micro-batch", 8), ("between files", 2), ("before the pointer", 3)]:
        starts.append(run_forked(*SCRIPT, killed, moment, number, status=-signal.SIGKILL).strip())
    # The last has another hash seed, as a real restart has.
    starts.append(run_python(*SCRIPT, killed, "never", 0).stdout.strip())
    # Each restart is in mid-window: the updates made, and the micro-batches held.
    assert starts == ["0 0", "1 2", "2 1", "3 3"]
    with np.load(whole / "final.npz") as expected, np.load(killed / "final.npz") as found:
        assert [a.tobytes() for a in found.values()] == [a.tobytes() for a in expected.values()]
