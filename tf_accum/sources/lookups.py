"""Tells which slices of a sparse gradient the whole batch would have had as one.

Keras's optimizers square and clip slice by slice, so the cut into slices is part of the result.
Ids that belong to rows give a slice each. But ids that all rows share, such as positions, give one
slice for the whole batch; and so does each id of a lookup that makes them distinct first.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.sources.flow import Flow, Origin

_SPREADING_OPS = frozenset({"BroadcastTo", "Fill", "OnesLike", "Tile", "ZerosLike"})
_KEYS_OF_A_LOOKUP = 2**48


def keys_of(grad: tf.IndexedSlices, flow: Flow, rows: tf.Tensor) -> tf.Tensor | None:
    """An int64 for each slice: equal for those that are one, and negative for one that is alone.

    Returns None if all are alone.
    """
    lookups = [_ids_of(indices, flow) for indices in _parts(grad.indices, flow)]
    keys = [_keys(ids, flow, rows) for ids in lookups]
    if all(own is None for own in keys):
        return None
    return tf.concat(
        [
            tf.fill([tf.size(ids)], tf.constant(-1, tf.int64))
            if own is None
            else tf.where(own < 0, own, own + i * _KEYS_OF_A_LOOKUP)
            for i, (ids, own) in enumerate(zip(lookups, keys, strict=True))
        ],
        0,
    )


def _parts(indices: tf.Tensor, flow: Flow) -> Iterator[tf.Tensor]:
    """A tape joins the slices of a table that is looked up several times."""
    origin = flow.origin(indices)
    if origin.op != "ConcatV2":
        yield indices
        return
    for part in origin.inputs[:-1]:
        yield from _parts(part, flow)


def _ids_of(indices: tf.Tensor, flow: Flow) -> tf.Tensor:
    """The ids as they were looked up, before the backward pass flattened them."""
    origin = flow.origin(indices)
    return origin.inputs[0] if origin.op == "Reshape" else indices


def _keys(ids: tf.Tensor, flow: Flow, rows: tf.Tensor) -> tf.Tensor | None:
    history = _history(ids, flow)
    if history.keys() & {"Unique", "UniqueV2"}:
        return tf.reshape(tf.cast(ids, tf.int64), [-1])
    if flow.is_from_data(ids):
        return None
    places = tf.range(tf.size(ids, tf.int64))
    if not ids.shape.rank:
        return places
    # Ids that do not come from the data are the rows' own if each row was given a copy of them.
    copied = tf.where(
        rows > 1, tf.reduce_all(ids == ids[:1]), bool(history.keys() & _SPREADING_OPS)
    )
    alone = copied & (tf.cast(tf.shape(ids)[0], rows.dtype) == rows)
    if ids.shape.rank == 1 and "Tile" in history:
        alone |= tf.cast(history["Tile"].inputs[1][0], rows.dtype) == rows
    return tf.where(alone, tf.constant(-1, tf.int64), places)


def _history(ids: Any, flow: Flow) -> dict[str, Origin]:
    """The ops that made the ids, back through each op's data."""
    found: dict[str, Origin] = {}
    while (origin := flow.origin(ids)).op:
        found.setdefault(origin.op, origin)
        if not origin.inputs:
            break
        ids = origin.inputs[-1 if origin.op == "SelectV2" else 0]
    return found
