"""Predicts for a batch, one micro-batch after another."""

from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.plans.pieces import Pieces
from tf_accum.sources.divisors import Share
from tf_accum.sources.source import GradientSource


def predict(source: GradientSource, pieces: Pieces) -> Any:
    share = Share(batch_rows=tf.cast(pieces.rows, tf.float64))
    outputs = pieces.map(lambda piece, _: source.run(piece, share).logs.logs)
    for output in filter(tf.is_tensor, tf.nest.flatten(outputs)):
        tf.debugging.assert_equal(
            rows.count(output),
            pieces.rows,
            "An output of the model does not have one entry for each row, so predict cannot split "
            "its batch. Call the model itself, or use one without micro_batch_size.",
        )
    return outputs
