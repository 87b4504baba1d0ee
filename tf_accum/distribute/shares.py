"""Shares out a batch's rows among replicas."""

from typing import Any

import tensorflow as tf

from tf_accum import rows


def share_of(batch: Any, start: int, stop: int, replicas: int) -> Any:
    """The rows of the replicas from `start` up to `stop`. The first always has some."""

    def share(part: Any) -> Any:
        if part is None:
            return None
        begin, end = (-(-part.shape[0] * edge // replicas) for edge in (start, stop))
        return rows.between(part, begin, end)

    return tf.nest.map_structure(share, batch)


def any_rows(spec: Any) -> Any:
    if not hasattr(spec, "shape") or spec.shape.rank is None:
        return spec
    if spec.shape.rank == 0:
        raise ValueError(
            f"Replicas share out rows, but the dataset's elements hold a scalar {spec}."
        )
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
