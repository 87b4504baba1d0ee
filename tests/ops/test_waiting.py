import time
import uuid

import pytest
import tensorflow as tf

from tests.ops.harness import PATIENCE, Accumulator, in_thread


def queue(accumulator, take):
    """Runs `take`, which must need several gradients, and returns once it is waiting.

    A second take gets its one gradient only while nobody is ahead of it. So the window is left
    with one gradient, of value 1.
    """
    future = in_thread(take)
    while not future.done():
        accumulator.apply([1.0])
        try:
            accumulator.take(timeout=0.0)
        except tf.errors.DeadlineExceededError:
            return future
        time.sleep(0.001)
    raise AssertionError(f"The take did not wait, and gave {future.result()}.")


def test_a_take_gets_all_that_is_there():
    accumulator = Accumulator([[]], reduction="SUM")
    for _ in range(5):
        accumulator.apply([1.0])
    taken = accumulator.take(2, timeout=0.0)
    assert (taken.count, taken.values[0]) == (5, 5)


def test_takes_are_served_in_order():
    accumulator = Accumulator([[]], reduction="SUM")
    first = queue(accumulator, lambda: accumulator.take(3))
    second = in_thread(accumulator.take, 1)
    with accumulator.refuses("timed out", tf.errors.DeadlineExceededError):
        accumulator.take(1, timeout=0.05)
    for value in [2.0, 4.0, 8.0]:
        accumulator.apply([value])
    assert [take.result(PATIENCE).values[0] for take in (first, second)] == [7, 8]


@pytest.mark.parametrize("timeout", [0.0, 1e-300, 0.01])
def test_a_take_times_out(timeout):
    accumulator = Accumulator([[]])
    accumulator.apply([1.0])
    message = "The take of 2 gradients timed out after .* Nothing was taken"
    with accumulator.refuses(message, tf.errors.DeadlineExceededError):
        accumulator.take(2, timeout=timeout)
    assert accumulator.take().count == 1


@pytest.mark.parametrize("timeout", [1e3, 9.9e8, 1e300])
def test_a_long_timeout_delays_neither_its_take_nor_a_shorter_one(timeout):
    accumulator = Accumulator([[]])
    waiting = queue(accumulator, lambda: accumulator.take(2, timeout=timeout))
    short = in_thread(Accumulator([[]]).take, timeout=0.01)
    assert isinstance(short.exception(PATIENCE), tf.errors.DeadlineExceededError)
    accumulator.apply([3.0])
    assert waiting.result(PATIENCE).values[0] == 2


def test_an_update_and_an_import_serve_a_take():
    accumulator, full = Accumulator([[]]), Accumulator([[]])
    waiting = queue(accumulator, lambda: accumulator.take(2))
    accumulator.update([3.0], [tf.Variable(0.0)], steps=9)
    assert waiting.result(PATIENCE).values[0] == 2
    full.apply([4.0])
    full.apply([6.0])
    waiting = queue(accumulator, lambda: accumulator.take(2))
    accumulator.call("Import", **full.export())
    assert waiting.result(PATIENCE).values[0] == 5


def test_close_gives_the_first_take_what_is_left():
    accumulator = Accumulator([[]])
    first = queue(accumulator, lambda: accumulator.take(3))
    second = in_thread(accumulator.take)
    accumulator.call("Close")
    assert first.result(PATIENCE).count == 1
    assert isinstance(second.exception(PATIENCE), tf.errors.OutOfRangeError)


def test_a_closed_accumulator():
    accumulator = Accumulator([[]])
    accumulator.apply([2.0])
    accumulator.call("Close")
    accumulator.call("Close")
    with accumulator.refuses("is closed. Nothing was accumulated", tf.errors.CancelledError):
        accumulator.apply([1.0])
    assert accumulator.take(5).values[0] == 2
    with accumulator.refuses("closed and empty", tf.errors.OutOfRangeError):
        accumulator.take()


def test_destroying_an_accumulator_ends_its_takes():
    accumulator = Accumulator([[]], shared_name=uuid.uuid4().hex)
    waiting = queue(accumulator, lambda: accumulator.take(2))
    tf.raw_ops.DestroyResourceOp(resource=accumulator.handle, ignore_lookup_error=False)
    assert waiting.result(PATIENCE).count == 1


class InSession:
    """An accumulator in a session that has one thread."""

    def __init__(self):
        with tf.Graph().as_default():
            accumulator = Accumulator([[]], owner="node")
            self.required = tf.compat.v1.placeholder(tf.int64)
            self.timeout = tf.compat.v1.placeholder(tf.float64)
            self.value = tf.compat.v1.placeholder(tf.float32)
            self.applied = accumulator.apply([self.value])
            self.taken = accumulator.take(self.required, timeout=self.timeout)
            self.many = [accumulator.take().values[0] for _ in range(50)]
            config = tf.compat.v1.ConfigProto(
                inter_op_parallelism_threads=1, use_per_session_threads=True
            )
            self.session = tf.compat.v1.Session(config=config)

    def apply(self, gradients):
        self.session.run(self.applied, {self.value: gradients[0]})

    def take(self, num_required=1, timeout=float("inf"), options=None):
        feed = {self.required: num_required, self.timeout: timeout}
        return self.session.run(self.taken, feed, options)


def test_waiting_takes_hold_no_thread():
    accumulator = InSession()
    first = queue(accumulator, lambda: accumulator.take(2))
    others = in_thread(accumulator.session.run, accumulator.many)
    accumulator.apply([3.0])
    assert first.result(PATIENCE).values[0] == 2
    while not others.done():
        accumulator.apply([5.0])
    assert others.result() == [5] * 50


def test_closing_a_session_cancels_its_take():
    accumulator = InSession()
    waiting = queue(accumulator, lambda: accumulator.take(2))
    accumulator.session.close()
    assert isinstance(waiting.exception(PATIENCE), tf.errors.CancelledError)


def test_a_cancelled_take_takes_nothing_and_leaves_the_queue():
    accumulator = InSession()
    accumulator.apply([4.0])
    with pytest.raises(tf.errors.DeadlineExceededError):
        accumulator.take(2, options=tf.compat.v1.RunOptions(timeout_in_ms=50))
    assert accumulator.take(timeout=0.0).values[0] == 4


def test_a_failure_elsewhere_in_a_function_cancels_its_take():
    accumulator, other = Accumulator([[]]), Accumulator([[]])
    accumulator.apply([4.0])
    both = tf.function(lambda: (accumulator.take(2), other.take(timeout=0.05)))
    failure = in_thread(both).exception(PATIENCE)
    assert isinstance(failure, tf.errors.DeadlineExceededError)
    assert accumulator.take(timeout=0.0).values[0] == 4
