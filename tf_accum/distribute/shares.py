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


def no_rows(spec: Any) -> Any:
    """A batch of that spec with no rows, for a replica that must keep step with the others."""

    def empty(part: Any) -> Any:
        if not hasattr(part, "shape"):
            return None
        sizes = [1 if size is None else size for size in part.shape[1:]]
        dense = tf.zeros([0, *sizes], part.dtype)
        if isinstance(part, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                dense, ragged_rank=part.ragged_rank, row_splits_dtype=part.row_splits_dtype
            )
        return tf.sparse.from_dense(dense) if isinstance(part, tf.SparseTensorSpec) else dense

    return tf.nest.map_structure(empty, spec)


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
