"""Rebuilds a cache after a restore, so that it is neither stored nor stale."""

import tempfile

import tensorflow as tf

import tf_accum


class NearestRow(tf_accum.SaveableHook):
    """Searches a table by cosine similarity, through a cache of its rows at unit length."""

    def __init__(self, table: list[list[float]]) -> None:
        super().__init__("nearest_row")
        self.table = tf.Variable(table)
        self.rebuild()

    def rebuild(self) -> None:
        # A tensor, unlike a variable, does not go into a checkpoint.
        self.unit_rows = tf.math.l2_normalize(self.table, axis=1)

    def after_restore(self) -> None:
        self.rebuild()

    def __call__(self, query: list[float]) -> int:
        return int(tf.argmax(tf.linalg.matvec(self.unit_rows, query)))


with tempfile.TemporaryDirectory() as directory:
    trained = NearestRow([[0.0, 3.0], [2.0, 0.0]])
    path = tf.train.Checkpoint(search=trained).save(f"{directory}/search")

    search = NearestRow([[1.0, 0.0], [0.0, 1.0]])
    assert search([1.0, 0.1]) == 0
    tf.train.Checkpoint(search=search).restore(path).assert_consumed()

assert search([1.0, 0.1]) == trained([1.0, 0.1]) == 1
print("The cache follows the restored table.")
