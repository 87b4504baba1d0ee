"""Gives each replica of this worker its rows of the next batch."""

import warnings
import zlib
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.devices import HOST
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.shares import any_rows, share_of
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import graphs, structures
from tf_accum.training.repeatable import Batches

SAME_DATA = (
    "Give all workers the same data, in the same order: seed it, as keras.utils.set_random_seed "
    "does. To give each its own, use strategy.distribute_datasets_from_function."
)


def spec_of(data: Any) -> Any:
    """That of one replica's rows, for a dataset or its iterator, distributed or not."""

    def spec(part: Any) -> Any:
        return any_rows(part) if hasattr(part, "shape") else None

    return tf.nest.map_structure(spec, graphs.replica_spec(data.element_spec))


def as_tensors(batch: Any) -> Any:
    return models.with_nones(rows.as_tensors(batch))


def take(iterator: Any, model: keras.Model, peers: Peers, activity: str) -> list[Any] | None:
    """One share for each replica, which may be empty; or None on all workers, at the end."""
    own = _read(iterator, model, peers, activity)
    if own is None or _is_shared_out(iterator):
        return own
    count = model.distribute_strategy.num_replicas_in_sync
    local = range(peers.index * count // peers.count, (peers.index + 1) * count // peers.count)
    return [share_of(own[0], replica, replica + 1, count) for replica in local]


def take_whole(iterator: Any, model: keras.Model, peers: Peers, activity: str) -> list[Any] | None:
    """Likewise, with the batch itself or the shares of all workers. It serves one process too."""
    if peers.count == 1:
        for batch in models.batches_from(iterator, 1):
            parts = tf.nest.flatten(batch)
            if all(isinstance(part, tf.Tensor) for part in parts):
                return [batch]
            if any(isinstance(part, tf.distribute.DistributedValues) for part in parts):
                return models.local_batches(model, batch)
            return [as_tensors(batch)]
        return None
    own = _read(iterator, model, peers, activity)
    return of_all_workers(own, peers) if own is not None and _is_shared_out(iterator) else own


def of_all_workers(shares: list[Any], peers: Peers) -> list[Any]:
    """Given this worker's."""
    if peers.count == 1:
        return shares
    with tf.device(HOST):
        texts = peers.from_each(structures.to_bytes(shares))
        return [share for text in texts for share in structures.from_bytes(text)]


def _is_shared_out(iterator: Any) -> bool:
    is_shared_out = isinstance(iterator, Batches) and iterator.is_shared_out
    return is_shared_out or isinstance(iterator, tf.distribute.DistributedIterator)


def _read(iterator: Any, model: keras.Model, peers: Peers, activity: str) -> list[Any] | None:
    if _is_shared_out(iterator):
        peers.meet(activity)
        batch = next(iterator, None)
        return None if batch is None else models.local_batches(model, batch)
    if (batch := next(iterator, None)) is None:
        peers.meet("at the end of its data")
        return None
    return [_agreed(as_tensors(batch), peers, activity)]


def _agreed(batch: Any, peers: Peers, activity: str) -> Any:
    """Shares of batches that differ would have some rows twice in an epoch, and others never."""
    parts = tf.nest.flatten(batch, expand_composites=True)
    with tf.device("/device:CPU:0"):
        prints = [tf.fingerprint(part[None]).numpy() for part in parts if part is not None]
    least, most = peers.meet(activity, zlib.crc32(b"".join(prints)))
    if least == most:
        return batch
    warnings.warn(
        "The workers' batches differ, so the chief's are sent to all, which takes time, and the "
        f"others' are not used. {SAME_DATA}",
        stacklevel=1,
    )
    return tf.nest.pack_sequence_as(batch, peers.from_chief(parts), expand_composites=True)
