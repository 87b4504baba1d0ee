"""Keras 2's models, layers and losses. The Keras 3 adapter says what each function is for."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tf_keras import Model
from tf_keras.layers import Layer
from tf_keras.metrics import Metric
from tf_keras.src.engine import training as engine
from tf_keras.utils import unpack_x_y_sample_weight

from tf_accum.frameworks.keras2 import layers
from tf_accum.internals import graphs, tapes
from tf_accum.overrides import overriding

# A layer's first call sets the first two, and a metric's `result` the last.
_SET_LATER = "_called", "_obj_reference_counts_dict", "_call_result"


def layers_of(layer: Layer) -> list[Layer]:
    return [x for x in layer._flatten_layers() if not isinstance(x, Metric)]


def weights_of(model: Model, *, trainable: bool = False) -> list[Any]:
    with contextlib.suppress(ValueError):  # It has yet to be built.
        return model.trainable_weights if trainable else model.weights
    return []


def state_of(model: Model) -> list[Any]:
    # `model.metrics` lacks the compiled ones until their first use.
    parts = filter(None, [model.compiled_loss, model.compiled_metrics])
    held = tf.nest.flatten([list(vars(part).values()) for part in parts])
    of_metrics = [x for each in held if isinstance(each, Metric) for x in each.variables]
    seeds = [seed for layer in layers_of(model) for seed in layers.seeds_of(layer)]
    return [*weights_of(model), *of_metrics, *seeds]


def added_losses(layer: Layer) -> list[Any]:
    return layer._eager_losses


def holder_of_added_losses(layer: Layer) -> tuple[Any, str]:
    added_losses(layer)  # The list is made when it is first read.
    return layer._thread_local, "_eager_losses"


def is_bookkeeping(owner: Any, attribute: str) -> bool:
    return attribute.startswith("_self_") or attribute in _attributes_of_any_layer()


@functools.cache
def _attributes_of_any_layer() -> frozenset[str]:
    return frozenset([*vars(Layer(name="plain")), *_SET_LATER])


def as_called(owner: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """Keras 2 has AutoGraph convert the code of layers, losses and metrics."""

    @tapes.hide_from_autograph
    @functools.wraps(method, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        return graphs.with_autograph(method)(*args, **kwargs)

    return converted


@contextlib.contextmanager
def splittable(layer: Layer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in layers_of(layer):
            stack.enter_context(layers.splittable(each))
        yield


def forward(model: Model, x: Any, *, training: bool) -> Any:
    with graphs.autograph_on():
        return model(x, training=training)


def loss_of(model: Model, *arguments: Any, training: bool) -> Any:
    return model.compute_loss(*arguments)


def stock_model(model: Model) -> type:
    return Model


def train_on(model: Model, batch: Any) -> None:
    model.train_on_batch(*unpack_x_y_sample_weight(batch))


def is_compiled(model: Model) -> bool:
    return bool(model._is_compiled)


def compiled_loss(model: Model) -> Any:
    return model.compiled_loss


def way_to_compiled_loss(model: Model) -> tuple[Any, str]:
    return model, "compute_loss"


def swap_losses(
    compiled: Any, wrap: Callable[[Any, str], Any]
) -> contextlib.AbstractContextManager[None]:
    losses = compiled._losses
    swapped = [
        loss and wrap(loss, output if losses[1:] else loss.name)
        for loss, output in zip(losses, compiled._output_names, strict=True)
    ]
    return overriding(compiled, _losses=swapped)


def replicas_within(loss: Any) -> int:
    return 1  # The compiled loss divides by them afterwards.


def run_step(model: Model, step: Callable[[Any], Any], data: Any) -> Any:
    """With AutoGraph as in Keras's own function: for layers, and under XLA for the step too."""
    with graphs.autograph_on():
        return (graphs.with_autograph(step) if model.jit_compile else step)(data)


def steps_per_execution(model: Model) -> int:
    """`fit` lowers it for the end of an epoch."""
    steps = model._steps_per_execution
    return 1 if steps is None else int(steps.numpy())


def run_on_replicas(model: Model, kind: str, batch: Any) -> Any:
    """What Keras's function for "train", "test" or "predict" does with a batch, but for XLA."""

    def in_replica(data: Any) -> Any:
        result = getattr(model, f"{kind}_step")(data)
        getattr(model, f"_{kind}_counter").assign_add(1)
        return result

    strategy = model.distribute_strategy
    reduction = "concat" if kind == "predict" else model.distribute_reduction_method
    return engine.reduce_per_replica(strategy.run(in_replica, args=(batch,)), strategy, reduction)


def joined_predictions(parts: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *each: engine.concat(each), *parts)
