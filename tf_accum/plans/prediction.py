"""Predicts for a batch, one micro-batch after another."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_accum.plans.pieces import Pieces
from tf_accum.sources.divisors import Share
from tf_accum.sources.source import GradientSource


class _HasNoRows(Exception):
    """An output cannot be joined."""


def predict(source: GradientSource, pieces: Pieces) -> Any:
    if pieces.fits:
        return source.run_plainly(pieces.data)
    share = Share(batch_rows=tf.cast(pieces.rows, tf.float64))

    def micro_batch(piece: Any, _: Any) -> Any:
        outputs = source.run(piece, share).logs.logs
        sizes = [part.shape[0] for part in tf.nest.flatten(piece) if _rank(part)]
        for path, output in keras.tree.flatten_with_path(outputs):
            rank = _rank(output)
            if tf.is_tensor(output) and (
                rank == 0 or (rank and output.shape[0] not in (None, *sizes))
            ):
                raise _HasNoRows("".join(f"[{key!r}]" for key in path), output.shape)
        return outputs

    try:
        return pieces.map(micro_batch)
    except _HasNoRows as error:
        place, shape = error.args
    warnings.warn(
        f"predict runs each batch whole, because the model's output{place}, of shape {shape}, does "
        "not have one entry for each row. If that does not fit, give it a smaller batch_size.",
        stacklevel=2,
    )
    return source.run_plainly(pieces.data)


def _rank(part: Any) -> int | None:
    return part.shape.rank if tf.is_tensor(part) else None
