"""The object through which `fit` and `evaluate` read their data: Keras's `EpochIterator`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

from tf_accum.overrides import overriding

_FIRST_ROWS = 256


def data_of(epoch: Any) -> Any:
    """A dataset, which may be a distributed one."""
    return epoch._distributed_dataset


def py_dataset_of(epoch: Any) -> Any:
    """None unless it reads one."""
    return getattr(epoch.data_adapter, "py_dataset", None)


def is_of_generator(epoch: Any) -> bool:
    return isinstance(epoch.data_adapter, GeneratorDataAdapter)


def is_of_arrays(epoch: Any) -> bool:
    return isinstance(epoch.data_adapter, array_data_adapter.ArrayDataAdapter)


def shuffles_within_batches(epoch: Any) -> bool:
    return is_of_arrays(epoch) and epoch.data_adapter._shuffle == "batch"


def first_rows_of_arrays(epoch: Any) -> Any:
    """As tensors, in the order in which they were given."""
    parts = array_slicing.convert_to_sliceable(epoch.data_adapter._inputs)
    first = keras.tree.map_structure(lambda x: None if x is None else x[:_FIRST_ROWS], parts)
    adapter = array_data_adapter.ArrayDataAdapter(first, batch_size=_FIRST_ROWS)
    return next(iter(adapter.get_tf_dataset()))


def is_validation(model: keras.Model, epoch: Any) -> bool:
    return epoch is getattr(model, "_eval_epoch_iterator", None)


def has_workers(epoch: Any) -> bool:
    """Whether threads or processes load a PyDataset's batches."""
    return getattr(epoch.data_adapter, "enqueuer", None) is not None


def without_workers(epoch: Any) -> contextlib.AbstractContextManager[None]:
    return overriding(epoch.data_adapter, enqueuer=None)


@contextlib.contextmanager
def intercepting(
    epoch: Any,
    *,
    open_pass: Callable[[], Any],
    run_epoch: Callable[[Any], Any],
    begin: Callable[[], None],
    end: Callable[[], None],
) -> Iterator[None]:
    """`open_pass` gives each new iterator. `run_epoch` gets the method that yields the steps."""
    steps = functools.partial(run_epoch, epoch._enumerate_iterator)
    with (
        overriding(epoch, _get_iterator=open_pass, _enumerate_iterator=steps),
        overriding(epoch.data_adapter, on_epoch_begin=begin, on_epoch_end=end),
    ):
        yield


def opens_a_pass(epoch: Any) -> bool:
    """Whether its next run would. With `steps_per_epoch`, one goes on from the last."""
    return epoch._current_iterator is None or epoch.steps_per_epoch is None


def counters_of(epoch: Any) -> dict[str, Any]:
    is_open = epoch._current_iterator is not None
    return {"seen": epoch._steps_seen, "length": epoch._num_batches, "is_open": is_open}


def set_counters(epoch: Any, counters: dict[str, Any], iterator: Any, steps_ago: int) -> None:
    """To what they were that many steps before they were read."""
    epoch._steps_seen = counters["seen"] - steps_ago * epoch.steps_per_execution
    epoch._num_batches = counters["length"]
    epoch._current_iterator = iterator if counters["is_open"] else None


def starting_at(model: keras.Model, epoch: int) -> contextlib.AbstractContextManager[None]:
    """`fit` reads this after `on_train_begin`, and prefers it to its `initial_epoch`."""
    return overriding(model, _initial_epoch=epoch)
