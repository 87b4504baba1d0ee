"""The data of a `fit` or of its validation, as Keras has prepared it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.distribute.peers import Peers
from tf_accum.distribute.shares import no_rows, share_of
from tf_accum.frameworks.keras3 import epochs, models
from tf_accum.internals import datasets, graphs
from tf_accum.resuming.shuffles import CANNOT_BE_SAVED


class Source:
    """A *pass* is what one iterator of it reads.

    Attributes:
        data: What Keras would iterate. It may be distributed.
        given: The dataset before it was distributed.
        iterated: The dataset of this process. If `is_shared_out`, each batch is for one replica.
        py_dataset: The user's, or None.
        is_python: Whether it is a PyDataset or a generator.
        has_hooks: Whether it is a PyDataset that does something as an epoch begins or ends.
        reads_ahead: Whether batches may be loaded before they are asked for.
    """

    def __init__(
        self, epoch: Any, model: keras.Model, stack: contextlib.ExitStack, *, is_validation: bool
    ) -> None:
        self.epoch, self.py_dataset = epoch, epochs.py_dataset_of(epoch)
        self.is_python = self.py_dataset is not None or epochs.is_of_generator(epoch)
        self.has_hooks = self.py_dataset is not None and any(
            getattr(type(self.py_dataset), name) is not getattr(keras.utils.PyDataset, name)
            for name in ("on_epoch_begin", "on_epoch_end")
        )
        self._strategy = model.distribute_strategy
        self.data = epochs.data_of(epoch)
        self.is_shared_out = isinstance(self.data, tf.distribute.DistributedDataset)
        self.reads_ahead = not self._would_race(is_validation)
        if not self.reads_ahead:
            stack.enter_context(epochs.without_workers(epoch))
            self.data = datasets.without_read_ahead(epoch.data_adapter.get_tf_dataset())
            if self.is_shared_out:
                self.data = self._strategy.experimental_distribute_dataset(self.data)
        both = datasets.parts_of_distributed(self.data) if self.is_shared_out else [self.data] * 2
        self.given, self.iterated = both
        if self.is_shared_out and not self.reads_ahead:
            self.iterated = datasets.without_read_ahead(self.iterated)

    def _would_race(self, is_validation: bool) -> bool:
        """Whether timing would decide what is read, because an epoch ends within a pass."""
        steps, length = self.epoch.steps_per_epoch, self.epoch.data_adapter.num_batches
        if not self.is_python or steps in (None, length):
            return False
        # Validation drops what it has read ahead, and a PyDataset's workers start over.
        return is_validation or self.has_hooks or bool(length and epochs.has_workers(self.epoch))

    @property
    def shares(self) -> int:
        """The number of batches of `iterated` that make one of `data`."""
        return len(self._strategy.extended.worker_devices) if self.is_shared_out else 1

    def can_be_saved(self, iterator: Any) -> bool:
        """Given a new iterator of `iterated`."""
        # Its state would hold a whole cache, from which reading again is quick.
        if datasets.has_cache(self.given):
            return False
        # Keras has its iterators saved without the state of an op that shuffles each batch.
        if epochs.shuffles_within_batches(self.epoch) and any(datasets.seeds(self.given)):
            return False
        try:
            datasets.state_of(iterator)
        except CANNOT_BE_SAVED:
            return False
        return True

    def batches_of(self, iterator: Any) -> Iterator[Any]:
        """Those that an iterator of `data` would give. That one could not be saved."""
        if not self.is_shared_out:
            return iterator
        return _SharedOut(iterator, self._strategy, self.shares, self.data.element_spec)


class _SharedOut:
    """As under tf.distribute, a replica whose data has ended gets no rows until all have ended."""

    def __init__(self, iterator: Any, strategy: Any, count: int, spec: Any) -> None:
        self._iterator, self._strategy, self._count = iterator, strategy, count
        self._spec, self._peers = graphs.replica_spec(spec), Peers(strategy)

    def __iter__(self) -> "_SharedOut":
        return self

    def __next__(self) -> Any:
        shares = list(map(models.with_nones, itertools.islice(self._iterator, self._count)))
        if not self._peers.most(len(shares))[0]:
            raise StopIteration
        while len(shares) < self._count:
            shares.append(share_of(shares[0], 0, 0, 1) if shares else no_rows(self._spec))
        return replicas.per_replica(self._strategy, shares)
