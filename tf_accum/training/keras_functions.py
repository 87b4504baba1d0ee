"""Keras's step functions, with a sizer between the data and each step."""

from collections.abc import Callable
from typing import Any

from tf_accum.frameworks.keras3 import models
from tf_accum.training.sizing.decisions import ByWay, Way
from tf_accum.training.sizing.shapes import size_of
from tf_accum.training.step import TrainStep
from tf_accum.training.step_graphs import StepGraphs


def make(owner: TrainStep, kind: str, make_plain: Callable[[], Any]) -> Any:
    """Sets the model's function for "train", "test" or "predict", as `make_plain` would."""
    model, name = owner.model, f"{kind}_function"

    made = ByWay()

    def function_for(way: Way) -> Any:
        return made.get(way, None, make_another)

    def make_another() -> Any:
        """Keras traces it only when it is first called."""
        ours = getattr(model, name)
        with models.outside_xla(model):
            make_plain()
        plain = getattr(model, name)
        setattr(model, name, ours)
        return plain

    function_for(Way())
    own = StepGraphs(owner, kind, lambda batch: getattr(model, f"{kind}_step")(batch))
    sizer = own.sizer
    assert sizer is not None

    def run(batch: Any) -> Any:
        local = models.local_batches(model, batch)
        return sizer.run(local, lambda way: function_for(way)(iter([batch])))

    def on_iterator(iterator: Any) -> Any:
        most = model.steps_per_execution
        if own.takes_from(iterator):
            return own.run_many(iterator, most) if most > 1 else own.run_one(iterator)
        batches = models.batches_from(iterator, most)
        if not (logs := list(map(run, batches))):
            raise StopIteration
        return logs[-1]

    def on_list(batches: list[Any]) -> Any:
        largest = max((models.local_batches(model, batch) for batch in batches), key=size_of)
        return sizer.run(largest, lambda way: function_for(way)(batches))

    setattr(model, name, on_list if kind == "predict" else on_iterator)
    return getattr(model, name)
