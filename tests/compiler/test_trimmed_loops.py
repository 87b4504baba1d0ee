"""A trimmed loop gives the whole batch's result wherever the padding adds nothing."""

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.compiling import assert_close, floats, weight, with_gradients
from tf_accum.compiler.emit.program import EmitOptions, emit
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.schedule.trimming import trim
from tf_accum.compiler.trace.markers import with_tensors
from tf_accum.compiler.trace.recording import Recording

WORDS, POSITIONS, W = weight(9, 3), weight(16, 3), weight(3, 3)
LENGTHS = np.array([3, 8, 1, 4, 2, 2, 6])
IDS = tf.constant((1 + np.arange(56).reshape(7, 8) % 8) * (np.arange(8) < LENGTHS[:, None]))
BANDS = Bands(tf.argsort(LENGTHS), tf.constant([0, 3, 5, 7]), {0: tf.constant([2, 4, 8])})


def trimmed(step, *parts, rows=7):
    """Returns the step's result, or why it cannot be trimmed."""
    causes = []

    def run(*given):
        recording = Recording().record(lambda own: step(*own), given, [0])
        schedule = make_schedule(recording.graph, recording.parts, 1)
        causes.append(trim(schedule, recording.parts))
        settings = EmitOptions(3, tf.shape(given[0])[0], None, bands=lambda: BANDS)
        outputs = iter(emit(schedule, recording.arguments, settings))
        return with_tensors(recording.result, lambda _: next(outputs))

    specs = [tf.TensorSpec([rows, *each.shape[1:]], each.dtype) for each in parts]
    result = tf.function(run, autograph=False).get_concrete_function(*specs)(*parts)
    return causes[0] or result


def hidden(ids, positions=lambda width: 0.0):
    h = tf.tanh((tf.gather(WORDS, ids) + positions(tf.shape(ids)[1])) @ W)
    return h * tf.cast(ids > 0, tf.float32)[..., None]


def pooled(ids, **options):
    return tf.reduce_sum(hidden(ids, **options), 1)


LOSSES = {
    "a mean over all positions": lambda ids, y: tf.reduce_mean(hidden(ids) ** 2),
    "a mean in each row": lambda ids, y: tf.reduce_sum((tf.reduce_mean(hidden(ids), 1) - y) ** 2),
    "a mean over tokens": lambda ids, y: (
        tf.reduce_sum(hidden(ids)) / tf.math.count_nonzero(ids, dtype=tf.float32)
    ),
    "looked-up positions": lambda ids, y: tf.reduce_sum(
        y * pooled(ids, positions=lambda width: tf.gather(POSITIONS, tf.range(width)))
    ),
    "sliced positions": lambda ids, y: tf.reduce_sum(
        y * pooled(ids, positions=lambda width: POSITIONS[:width])
    ),
    "a gather within each row": lambda ids, y: tf.reduce_sum(
        y[:, None] * tf.gather(hidden(ids), tf.stack([ids[:, 0] * 0] * 2, 1), batch_dims=1)
    ),
    "a range of floats": lambda ids, y: tf.reduce_sum(
        y * pooled(ids, positions=lambda width: tf.range(tf.cast(width, tf.float32))[:, None] / 9)
    ),
    "flattened tokens": lambda ids, y: tf.reduce_mean(tf.reshape(hidden(ids), [-1, 3]) @ W),
    "a size that each tile works out": lambda ids, y: tf.reduce_sum(
        tf.pad(hidden(ids), [[0, 0], [1, 0], [0, 0]])
        * tf.cast(tf.range(tf.shape(ids)[1] + 1), tf.float32)[:, None]
    ),
}


@pytest.mark.parametrize("rows", [7, None])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_gradients_and_slices_are_the_whole_batchs(name, rows):
    weights = [WORDS, W, *[POSITIONS] * name.endswith("ed positions")]
    step, y = with_gradients(LOSSES[name], weights), floats(7, 3)
    assert_close(trimmed(step, IDS, y, rows=rows), step(IDS, y))


def test_the_padding_is_really_left_out_and_rows_come_back_in_order():
    widths = trimmed(lambda ids: tf.reduce_sum(tf.gather(WORDS, ids) @ W * 0 + 1, 1)[:, 0], IDS)
    assert widths.numpy().tolist() == [4, 8, 2, 4, 2, 2, 8]


def test_an_empty_batch_is_one_tile():
    step, batch = with_gradients(LOSSES["a mean in each row"], [W]), (IDS[:0], floats(0, 3))
    assert_close(trimmed(step, *batch, rows=None), step(*batch))


def test_a_result_of_an_unknown_width_is_refused():
    cause = trimmed(lambda ids: hidden(ids)[:, 1:] * 2, IDS)
    assert "has a size that does not follow from the number of tokens" in str(cause)
