"""The private names of Keras models, layers and losses."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import masking
from keras.src.losses import loss as reductions
from keras.src.random import seed_generator

from tf_accum.internals.optimizers import overriding

mask_of = masking.get_keras_mask
apply_mask = reductions.apply_mask
to_same_rank = reductions.squeeze_or_expand_to_same_rank
global_seed_generator = seed_generator.global_seed_generator

# The method through which `compute_loss` passes each regulariser and `add_loss` term.
EXTRA_LOSS_METHOD = "_aggregate_additional_loss"
# The method with which `fit` and `evaluate` build a model under a strategy.
BUILD_METHOD = "_maybe_symbolic_build"


def layers_of(model: keras.Model) -> list[keras.layers.Layer]:
    """The model and all layers in it."""
    return model._flatten_layers()


def added_losses(layer: keras.layers.Layer) -> list[Any]:
    return list(layer._losses)


def compiled_loss(model: keras.Model) -> Any:
    return model._compile_loss


@contextlib.contextmanager
def calling_losses_through(compiled: Any, wrap: Callable[[Any, str], Any]) -> Iterator[None]:
    """Has a compiled loss call `wrap(loss, output_name)` in place of each output's loss."""
    originals: list[Any] = []
    build = compiled.build

    def swap() -> None:
        originals[:] = compiled._flat_losses
        compiled._flat_losses[:] = [
            entry._replace(loss=wrap(entry.loss, entry.name)) for entry in originals
        ]

    def build_and_swap(*args: Any) -> None:
        build(*args)
        swap()

    if compiled.built:
        swap()
    try:
        with overriding(compiled, build=build_and_swap):
            yield
    finally:
        if originals:
            compiled._flat_losses[:] = originals


def store_optimizer(model: keras.Model, optimizer: Any) -> None:
    """Makes `optimizer` the model's, also in the files that it saves."""
    model.optimizer = optimizer
    if hasattr(model, "_compile_config"):
        # It already holds any LossScaleOptimizer, which loading must not add again.
        model._compile_config.config.update(optimizer=optimizer, auto_scale_loss=False)


def build_symbolically(model: keras.Model, batch_spec: Any) -> None:
    model._symbolic_build(data_batch=batch_spec)


def build_from_first_replica(model: keras.Model, original: Any, **source: Any) -> None:
    """Stands in for `BUILD_METHOD`, which averages replicas' batches and so needs equal shares."""
    strategy, epoch = model.distribute_strategy, source.get("iterator")
    if epoch is None or strategy.num_replicas_in_sync == 1:
        original(**source)
        return
    for *_, batches in epoch:
        original(data_batch=strategy.experimental_local_results(next(batches))[0])
        return


def called_by_keras() -> tuple[bool, bool]:
    """Whether Keras's own `train_step` is among the callers, and whether a loss scaler is."""
    wanted = (
        inspect.unwrap(keras.Model.train_step).__code__,
        inspect.unwrap(keras.optimizers.LossScaleOptimizer.apply).__code__,
    )
    codes, frame = set(), sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        codes.add(frame.f_code)
    return wanted[0] in codes, wanted[1] in codes


def activity_is_averaged() -> bool:
    """Whether this Keras divides an activity regulariser by the number of rows."""
    with tf.init_scope():
        layer = keras.layers.ActivityRegularization(l1=1.0, name="probe", dtype="float32")
        layer(tf.ones([2, 1]))
        return float(layer.losses[0]) == 1.0
