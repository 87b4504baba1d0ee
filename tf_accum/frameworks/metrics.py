"""The metrics of either Keras."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tf_accum.frameworks import models
from tf_accum.frameworks.keras3 import metrics
from tf_accum.frameworks.kinds import for_either
from tf_accum.overrides import overriding

compiled_metrics = for_either(metrics.compiled_metrics)
wraps_function = for_either(metrics.wraps_function)


def metrics_of(model: Any) -> list[Any]:
    """All that the model has made so far, with those inside its compiled metrics."""
    return list({id(each): each for each in [*model.metrics, *_compiled(model)]}.values())


def is_of_losses_or_metrics(model: Any, metric: Any) -> bool:
    """For Keras 3: whether it only repeats what the losses or other metrics say."""
    return metric is compiled_metrics(model) or metrics.tracks_a_loss(model, metric)


def update_compiled(model: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
    if (compiled := compiled_metrics(model)) is not None:
        compiled.update_state(y_true, y_pred, sample_weight)


@contextlib.contextmanager
def overriding_each(model: Any, methods: Callable[[Any], dict[str, Any]]) -> Iterator[None]:
    """Overrides `methods(metric)` on each metric, also those that the compiled parts now make."""
    seen: set[int] = set()
    with contextlib.ExitStack() as stack:

        def override_new() -> None:
            for metric in metrics_of(model):
                if id(metric) not in seen:
                    seen.add(id(metric))
                    stack.enter_context(overriding(metric, **methods(metric)))

        def build(original: Any, *args: Any) -> None:
            original(*args)
            override_new()

        for part in (models.compiled_loss(model), compiled_metrics(model)):
            if part is not None and not part.built:
                stack.enter_context(overriding(part, build=functools.partial(build, part.build)))
        override_new()
        yield


def _compiled(model: Any) -> list[Any]:
    compiled = compiled_metrics(model)
    return [] if compiled is None else compiled.metrics
