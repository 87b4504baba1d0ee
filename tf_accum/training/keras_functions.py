"""Keras's step functions, with a sizer between the data and each step."""

from collections.abc import Callable
from typing import Any

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.training.sizing.fits import VARIANTS
from tf_accum.training.sizing.shapes import size_of
from tf_accum.training.sizing.sizer import Sizer


def make(model: keras.Model, kind: str, sizer: Sizer, make_plain: Callable[[], Any]) -> Any:
    """Sets the model's function for "train", "test" or "predict", as `make_plain` would."""
    functions = {}
    for variant in VARIANTS:
        make_plain()  # Keras traces it only when it is first called.
        functions[variant] = getattr(model, f"{kind}_function")
    sizer.trials.forget_graphs()

    def run(batch: Any) -> Any:
        local = models.local_batches(model, batch)
        return sizer.run(local, lambda way: functions[way.variant](iter([batch])))

    def on_iterator(iterator: Any) -> Any:
        batches = models.batches_from(iterator, model.steps_per_execution)
        if not (logs := list(map(run, batches))):
            raise StopIteration
        return logs[-1]

    def on_list(batches: list[Any]) -> Any:
        largest = max((models.local_batches(model, batch) for batch in batches), key=size_of)
        return sizer.run(largest, lambda way: functions[way.variant](batches))

    setattr(model, f"{kind}_function", on_list if kind == "predict" else on_iterator)
    return getattr(model, f"{kind}_function")
