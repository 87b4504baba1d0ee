"""The predicted peak of bare graphs, against what can be counted by hand."""

import pytest
import tensorflow as tf

from tests.compiler.compiling import floats, specs_of, weight, with_gradients
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.liveness import BATCH, profile_of
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.recording import Recording

ROWS, WIDTH = 64, 1000
WIDE = 4 * ROWS * WIDTH
X, KERNEL = floats(ROWS, 2), weight(2, WIDTH)


class Predicted:
    """For `fn` on `parts`, traced with their first `unknown` sizes left open."""

    def __init__(self, fn, *parts, unknown=0, **options):
        recording = Recording()

        def record(*given):
            recording.record(lambda own: fn(*own), given)

        tf.function(record, autograph=False).get_concrete_function(*specs_of(parts, unknown))
        self.extents = Extents(recording.read(recording.outputs), [x.shape for x in parts])
        setting = Setting(len(parts[0]), **options)
        self.whole = profile_of(self.extents.graph, self.extents, setting)
        schedule = make_schedule(recording.graph, recording.parts, 1)
        self.extents.bind(schedule.graph)
        self.cut = profile_of(schedule, self.extents, setting)


def about(count):
    return pytest.approx(count, 0.05)


def test_views_and_ops_in_place_take_nothing():
    def chain(x):
        return tf.reduce_sum(tf.tanh(tf.reshape(tf.exp(x @ KERNEL + 1), [ROWS, 10, -1])))

    assert Predicted(chain, X).whole.peak().total == about(WIDE)


def test_a_tensor_that_is_needed_later_is_not_overwritten():
    def twice(x):
        wide = x @ KERNEL
        return tf.reduce_sum(tf.tanh(wide) * wide)

    assert Predicted(twice, X).whole.peak().total == about(2 * WIDE)


@pytest.mark.parametrize("unknown", [0, 1])
def test_tiles_shrink_with_the_size_and_sums_do_not(unknown):
    step = with_gradients(lambda x: tf.reduce_sum(tf.tanh(x @ KERNEL)), [KERNEL])
    found = Predicted(step, X, unknown=unknown)
    assert found.whole.peak().total == about(2 * WIDE)
    for size in (4, 16):
        tiles, sums, _ = found.cut.peak(size)
        assert (tiles, sums) == (about(2 * WIDE * size / ROWS), about(4 * 2 * WIDTH))


def test_an_op_with_no_rule_holds_the_whole_batch_and_its_tiles():
    found = Predicted(lambda x: tf.reduce_sum(tf.cumsum(tf.tanh(x @ KERNEL))), X)
    assert found.cut.peak(1).held == about(2 * WIDE)


def test_what_stages_keep_can_go_to_the_shelf():
    kernels = [KERNEL, *(weight(WIDTH, WIDTH) for _ in range(3))]

    def normed(x):
        for kernel in kernels:
            x = x @ kernel
            x = tf.tanh(x - tf.reduce_mean(x, 0))
        return tf.reduce_sum(x)

    found = Predicted(with_gradients(normed, [KERNEL]), X).cut
    assert found.kept and found.peak(1).held >= 2 * WIDE > 4 * found.peak(1, shelves=True).held


@pytest.mark.parametrize("unknown", [0, 2])
@pytest.mark.parametrize("length", [20, 200])
def test_a_loops_lists_grow_with_its_turns(length, unknown):
    def recurrent(x):
        def turn(state, row):
            return tf.tanh(state + row @ KERNEL)

        start = tf.zeros([tf.shape(x)[0], WIDTH])
        return tf.reduce_sum(tf.foldl(turn, tf.transpose(x, [1, 0, 2]), start))

    found = Predicted(with_gradients(recurrent, [KERNEL]), floats(ROWS, length, 2), unknown=unknown)
    assert length * WIDE <= found.whole.peak().total <= (length + 6) * WIDE
    assert found.cut.peak(8).total == pytest.approx(found.whole.peak().total / 8, 0.1)
    assert not found.extents.is_guessed
    assert found.cut.typical_row == pytest.approx(4 * WIDTH, 0.1)


def test_sizes_that_no_rule_gives_come_from_tensorflows_shape_functions():
    kernel = weight(3, 3, 1, 100)

    def strided(x):
        return tf.reduce_sum(tf.nn.conv2d(tf.concat([x, x[:, 1:]], 1), kernel, 2, "VALID"))

    known, unknown = (Predicted(strided, floats(8, 41, 33, 1), unknown=n) for n in (0, 3))
    assert known.whole.peak().total == about(2 * 4 * 8 * 40 * 16 * 100)  # With its scratch.
    assert unknown.cut.peak(2).total == about(known.cut.peak(2).total)
    assert not unknown.extents.is_guessed


def test_a_selection_is_guessed_to_select_everything():
    found = Predicted(lambda x: tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 9) @ KERNEL), X)
    assert found.extents.is_guessed and found.whole.peak().total == about(WIDE)


def test_a_batch_on_the_host_is_copied_a_tile_at_a_time():
    kernel = weight(WIDTH, 1)
    found = Predicted(lambda x: tf.reduce_sum(x @ kernel), floats(ROWS, WIDTH), copied_parts=1)
    assert (found.whole.by_owner()[BATCH], found.cut.by_owner(8)[BATCH]) == about((WIDE, WIDE / 8))


def test_a_table_that_is_also_read_whole_is_copied():
    table = weight(WIDTH, ROWS)

    def tied(ids):
        return tf.reduce_sum(tf.matmul(tf.gather(table, ids), table, transpose_b=True))

    assert Predicted(tied, tf.zeros([2], tf.int32)).whole.peak().total == about(WIDE)
