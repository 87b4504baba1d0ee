"""Tells whether a call's data runs Python on tf.data's threads."""

import contextlib
import types
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_accum.frameworks import kinds
from tf_accum.frameworks.calls import attributes
from tf_accum.internals import datasets
from tf_accum.overrides import override


def watch(model: Any) -> None:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        with while_reading([*args, *kwargs.values()]):
            return original(*args, **kwargs)

    for name in "fit", "evaluate", "predict":
        override(model, name, call)


def while_reading(arguments: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Such data may draw from Python's or NumPy's generator while a step is being traced."""
    is_shared = any(map(_runs_python, arguments))
    return attributes.sharing_generators() if is_shared else contextlib.nullcontext()


def _runs_python(data: Any) -> bool:
    if isinstance(data, tf.distribute.DistributedDataset):
        data = datasets.parts_of_distributed(data)[0]
    if isinstance(data, tf.data.Dataset):
        return datasets.runs_python(data)
    return isinstance(data, types.GeneratorType) or kinds.is_a(data, "utils.Sequence")
